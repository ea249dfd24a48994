"""Fixed-length float32 vectors for Numba, which LLVM maps to the CPU's SIMD registers.

Without them, Numba unrolls a loop over a head or a page and emits scalar instructions for it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from kvcompact.kernels.cpu.intrinsics import JIT_OPTIONS

_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
# Adding this to a float32 rounds it to an integer, which is then in the lowest bits of the sum.
_ROUNDING_OFFSET = 1.5 * 2**23
# The coefficients, from the constant on, of a polynomial that approximates 2**x on [-0.5, 0.5].
_EXP2 = tuple(np.polynomial.Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(kind=np.polynomial.Polynomial).coef)


class SimdVector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.llvm_type = ir.VectorType(_FLOAT, lanes)
        super().__init__(f"SimdVector({lanes})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _call_llvm(builder: Any, name: str, return_type: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{arguments[-1].type.count}f32")
    return builder.call(function, arguments, fastmath=flags)


def _create_constant(value: int, lanes: int) -> Any:
    return ir.VectorType(_INT, lanes)([value] * lanes)


def _shuffle_lanes(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(indices))(list(indices)))


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single_lane = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT(0))
    return _shuffle_lanes(builder, single_lane, single_lane, [0] * lanes)


@intrinsic(prefer_literal=True)
def load_vector(_typing_context: Any, address: Any, lanes: Any, itemsize: Any) -> Any:
    """Load `lanes` elements as float32. An `itemsize` of 1, 2 or 4 selects int8, bfloat16 or float32."""
    vector_type = SimdVector(lanes.literal_value)
    num_bits = 8 * itemsize.literal_value

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        stored_type = ir.VectorType(ir.IntType(num_bits), vector_type.lanes)
        value = builder.load(builder.inttoptr(arguments[0], stored_type.as_pointer()), align=1)
        if num_bits == 8:
            return builder.sitofp(value, vector_type.llvm_type)
        if num_bits == 16:
            shift = _create_constant(16, vector_type.lanes)
            value = builder.shl(builder.zext(value, shift.type), shift)
        return builder.bitcast(value, vector_type.llvm_type)

    return vector_type(types.int64, lanes, itemsize), emit_ir


@intrinsic
def store_vector(_typing_context: Any, address: Any, vector: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], vector.llvm_type.as_pointer()), align=1)

    return types.void(types.int64, vector), emit_ir


@intrinsic
def store_bfloat16(_typing_context: Any, address: Any, vector: Any) -> Any:
    """Store `vector` as bfloat16, rounding to nearest with ties to even."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        stored_type = ir.VectorType(ir.IntType(16), vector.lanes)
        shift = _create_constant(16, vector.lanes)
        bits = builder.bitcast(arguments[1], shift.type)
        biased = builder.add(bits, _create_constant(0x7FFF, vector.lanes))
        rounded = builder.add(biased, builder.and_(builder.lshr(bits, shift), _create_constant(1, vector.lanes)))
        truncated = builder.trunc(builder.lshr(rounded, shift), stored_type)
        builder.store(truncated, builder.inttoptr(arguments[0], stored_type.as_pointer()), align=1)

    return types.void(types.int64, vector), emit_ir


def _define_elementwise(emit_operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Return a binary intrinsic whose second operand is a vector, or a scalar that is broadcast."""

    @intrinsic
    def apply_operation(_typing_context: Any, first: Any, second: Any) -> Any:
        def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            left, right = arguments
            if right.type == _FLOAT:
                right = emit_broadcast(builder, right, first.lanes)
            return emit_operation(builder, left, right)

        return first(first, second if isinstance(second, SimdVector) else types.float32), emit_ir

    return apply_operation


def _overload_operator(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    operation = _define_elementwise(
        lambda builder, left, right: getattr(builder, instruction)(left, right, flags=("contract",))
    )
    overload(symbol)(lambda a, b: (lambda a, b: operation(a, b)) if isinstance(a, SimdVector) else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


def _emit_sign_test(builder: Any, vector: Any) -> Any:
    zeros = _create_constant(0, vector.type.count)
    return builder.icmp_signed("<", builder.bitcast(vector, zeros.type), zeros)


@_define_elementwise
def elementwise_max(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)


@_define_elementwise
def zero_where_negative(builder: Any, values: Any, signs: Any) -> Any:
    """Return `values`, with 0 in each lane in which `signs` has its sign bit set."""
    return builder.select(_emit_sign_test(builder, signs), values.type(None), values)


@_define_elementwise
def pack_bfloat16(builder: Any, low: Any, high: Any) -> Any:
    """Round `low` and `high` to bfloat16, and put them in the low and high halves of each 32-bit lane."""
    lanes = low.type.count
    rounding = _create_constant(0x8000, lanes)
    low_bits = builder.add(builder.bitcast(low, rounding.type), rounding)
    high_bits = builder.add(builder.bitcast(high, rounding.type), rounding)
    low_half = builder.lshr(low_bits, _create_constant(16, lanes))
    high_half = builder.and_(high_bits, _create_constant(-0x10000, lanes))
    return builder.bitcast(builder.or_(low_half, high_half), low.type)


def emit_load(builder: Any, address: Any, byte_offset: int, value_type: Any) -> Any:
    pointer = builder.inttoptr(builder.add(address, address.type(byte_offset)), value_type.as_pointer())
    return builder.load(pointer, align=1)


def emit_store(builder: Any, address: Any, byte_offset: int, value: Any) -> None:
    pointer = builder.inttoptr(builder.add(address, address.type(byte_offset)), value.type.as_pointer())
    builder.store(value, pointer, align=1)


def emit_concatenation(builder: Any, vectors: Sequence[Any]) -> Any:
    """Join `vectors`, whose count is a power of two."""
    while len(vectors) > 1:
        vectors = [
            _shuffle_lanes(builder, low, high, range(2 * low.type.count))
            for low, high in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def emit_multiply_add(builder: Any, addend: Any, factor: Any, scalar: Any, packing: int) -> Any:
    if packing == 1:
        product = builder.fmul(factor, emit_broadcast(builder, scalar, addend.type.count), flags=("contract",))
        return builder.fadd(addend, product, flags=("contract",))
    float_register = ir.VectorType(_FLOAT, 16)
    int_register = ir.VectorType(_INT, 16)
    function_type = ir.FunctionType(float_register, [float_register, int_register, int_register])
    dot_product = get_or_insert_function(builder.module, function_type, "llvm.x86.avx512bf16.dpbf16ps.512")
    scalar_register = builder.bitcast(emit_broadcast(builder, scalar, 16), int_register)
    registers = []
    for first_lane in range(0, addend.type.count, 16):
        indices = range(first_lane, first_lane + 16)
        addend_register = _shuffle_lanes(builder, addend, addend, indices)
        factor_register = builder.bitcast(_shuffle_lanes(builder, factor, factor, indices), int_register)
        registers.append(builder.call(dot_product, [addend_register, factor_register, scalar_register]))
    return emit_concatenation(builder, registers)


def emit_unpack_bfloat16(builder: Any, words: Any) -> Any:
    """Return, as one float32 vector, the bfloat16 in the low halves of the 32-bit `words`, then those in the high."""
    lanes = words.type.count
    bits = builder.bitcast(words, ir.VectorType(_INT, lanes))
    halves = builder.shl(bits, _create_constant(16, lanes)), builder.and_(bits, _create_constant(-0x10000, lanes))
    return emit_concatenation(builder, [builder.bitcast(half, words.type) for half in halves])


@intrinsic(prefer_literal=True)
def multiply_add(_typing_context: Any, accumulator: Any, vector: Any, _scalar: Any, packing: Any) -> Any:
    """Return `accumulator + vector * scalar`.

    With `packing=2`, which requires AVX-512 BF16, both factors hold bfloat16 pairs and both products are added.
    """
    num_packed = packing.literal_value

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        addend, factor, scalar, _ = arguments
        return emit_multiply_add(builder, addend, factor, scalar, num_packed)

    return accumulator(accumulator, vector, types.float32, packing), emit_ir


@intrinsic(prefer_literal=True)
def repeat_lanes(_typing_context: Any, vector: Any, count: Any) -> Any:
    """Return a longer vector, in which each lane of `vector` fills `count` consecutive lanes."""
    indices = [lane // count.literal_value for lane in range(vector.lanes * count.literal_value)]

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _shuffle_lanes(builder, arguments[0], arguments[0], indices)

    return SimdVector(len(indices))(vector, count), emit_ir


@intrinsic(prefer_literal=True)
def spread_group_min(_typing_context: Any, vector: Any, group_lanes: Any) -> Any:
    """Set each lane to the minimum of its group of `group_lanes` consecutive lanes, which is a power of two."""
    num_steps = group_lanes.literal_value.bit_length() - 1

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        minima = arguments[0]
        for step in range(num_steps):
            partners = _shuffle_lanes(builder, minima, minima, [lane ^ 1 << step for lane in range(vector.lanes)])
            minima = builder.select(builder.fcmp_ordered(">", minima, partners), partners, minima)
        return minima

    return vector(vector, group_lanes), emit_ir


@intrinsic
def get_sign_bits(_typing_context: Any, vector: Any) -> Any:
    """Return an integer whose bit i is the sign bit of lane i. `vector` has at most 64 lanes."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(_emit_sign_test(builder, arguments[0]), ir.IntType(vector.lanes))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(vector), emit_ir


@intrinsic
def reduce_sum(_typing_context: Any, vector: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        flags = "reassoc", "contract", "nsz"
        return _call_llvm(builder, "vector.reduce.fadd", _FLOAT, _FLOAT(0), arguments[0], flags=flags)

    return types.float32(vector), emit_ir


@intrinsic
def reduce_max(_typing_context: Any, vector: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call_llvm(builder, "vector.reduce.fmax", _FLOAT, arguments[0], flags=("nnan",))

    return types.float32(vector), emit_ir


@_define_elementwise
def _add_to_exponent(builder: Any, values: Any, shifted_exponents: Any) -> Any:
    """Multiply `values` by 2 to the power of integers, to which _ROUNDING_OFFSET was added."""
    shift = _create_constant(23, values.type.count)
    increments = builder.shl(builder.bitcast(shifted_exponents, shift.type), shift)
    return builder.bitcast(builder.add(builder.bitcast(values, shift.type), increments), values.type)


@register_jitable(forceinline=True, **JIT_OPTIONS)
def compute_exp(vector: Any) -> Any:
    """Return the exponential of a `vector` below 80, with a relative error of 3e-7 near 0.

    The input is clamped at -60, because denormal results would slow later operations.
    """
    exponent = elementwise_max(vector, -60) * (1 / math.log(2))
    shifted = exponent + _ROUNDING_OFFSET
    x = exponent - (shifted - _ROUNDING_OFFSET)
    power = x * (x * (x * (x * (x * _EXP2[5] + _EXP2[4]) + _EXP2[3]) + _EXP2[2]) + _EXP2[1]) + _EXP2[0]
    return _add_to_exponent(power, shifted)


@register_jitable(forceinline=True, **JIT_OPTIONS)
def apply_softcap(logits: Any, softcap: Any) -> Any:
    """Return `softcap * tanh(logits / softcap)`."""
    exponential = compute_exp(elementwise_max(logits * (2 / softcap), -60) * -1)
    return (exponential - 1) / (exponential + 1) * -softcap
