"""Runs a transformers model on a few tokens, and records what each layer passes to its attention function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from kvcompact.attention import dense
from kvcompact.attention.dense import LogitParams
from kvcompact.models.attention_hook import set_text_attention
from kvcompact.models.hf_config import LayerSpec

IMPLEMENTATION_NAME = "kvcompact_probe"
NUM_SEQUENCES = 2
SEQUENCE_LENGTH = 4
# Arguments of an attention call that the engine implements, or that have no effect on the result.
KNOWN_ARGUMENTS = frozenset(
    ("scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids", "cache_position", "use_cache")
)
# Added to the logits of every second synthetic query. A soft cap changes large logits, and a sink small ones.
LOGIT_OFFSET = 30.0
ATTENTION_TOLERANCE = 5e-3


class ProbeError(Exception):
    """The model failed the start-up check. The message is the reason."""


@dataclass(frozen=True)
class AttentionCall:
    """One call of the attention function. `queries`, `keys` and `values` are [sequences, heads, tokens, head_dim]."""

    module: Any
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    arguments: Mapping[str, Any]
    output: Tensor  # [sequences, tokens, query_heads, head_dim]

    @property
    def logit_params(self) -> LogitParams:
        scale = self.arguments.get("scaling") or self.queries.shape[-1] ** -0.5
        return LogitParams(float(scale), self.arguments.get("softcap"), self.arguments.get("s_aux"))


@dataclass(frozen=True)
class ForwardTrace:
    """One forward pass of the unmodified model."""

    token_ids: Tensor  # [sequences, tokens]
    calls: list[AttentionCall]
    logits: Tensor  # [sequences, tokens, vocab_size]


_active_recorder: ContextVar[Callable[..., tuple[Tensor, None]]] = ContextVar("attention_recorder")


@torch.no_grad()
def trace_hf_model(model: Any, first_position: int = 0, reference: ForwardTrace | None = None) -> ForwardTrace:
    """Run `model` with the masks and eager attention of transformers, on tokens that start at `first_position`.

    With `reference`, each attention call returns the output recorded there, so rounding errors do not accumulate.
    """
    calls: list[AttentionCall] = []

    def record_call(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **arguments: Any
    ) -> tuple[Tensor, None]:
        call = AttentionCall(module, query, key, value, attention_mask, arguments, query)
        _check_call(call)
        output = reference.calls[len(calls)].output if reference else _run_eager_attention(call).to(query.dtype)
        calls.append(replace(call, output=output))
        return output.clone(), None

    token_ids = _create_token_ids(model)
    positions = first_position + torch.arange(SEQUENCE_LENGTH, device=model.device).repeat(NUM_SEQUENCES, 1)
    AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_call)
    AttentionMaskInterface.register(IMPLEMENTATION_NAME, _create_mask)
    set_text_attention(model, IMPLEMENTATION_NAME)
    context_token = _active_recorder.set(record_call)
    try:
        logits = model(
            input_ids=token_ids,
            attention_mask=torch.ones_like(token_ids),
            position_ids=positions,
            use_cache=False,
            logits_to_keep=torch.arange(SEQUENCE_LENGTH, device=model.device),
        ).logits
    finally:
        _active_recorder.reset(context_token)
    return ForwardTrace(token_ids, calls, logits)


def index_calls(
    trace: ForwardTrace, layers: nn.ModuleList, expected_indices: Sequence[int]
) -> dict[int, AttentionCall]:
    """Return the calls by decoder layer index. Each layer in `expected_indices` must make exactly one, in order."""
    index_by_module = {child: index for index, layer in enumerate(layers) for child in layer.modules()}
    indices = [index_by_module.get(call.module) for call in trace.calls]
    if indices != list(expected_indices):
        raise ProbeError(f"attention is called by layers {indices}; expected one call from each of {expected_indices}")
    return dict(zip(expected_indices, trace.calls, strict=True))


def measure_layer_specs(calls: Mapping[int, AttentionCall]) -> dict[int, LayerSpec]:
    """Return each layer's shapes and window, after checking that the engine's attention equals the eager function."""
    specs = {}
    source_by_address: dict[tuple[int, int], int] = {}
    for index, call in calls.items():
        source = source_by_address.setdefault((call.keys.data_ptr(), call.values.data_ptr()), index)
        specs[index] = LayerSpec(
            num_query_heads=call.queries.shape[1],
            num_kv_heads=call.keys.shape[1],
            head_dim=call.keys.shape[3],
            window=getattr(call.mask, "window_size", 0),
            kv_source=None if source == index else source,
        )
        _check_attention_function(index, call, specs[index].window)
    return specs


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the median over the first axis, which is the token. A token routed to another expert is an outlier."""
    difference = (actual.float() - expected.float()).flatten(1).norm(dim=1)
    errors = difference / expected.float().flatten(1).norm(dim=1).clamp_min(1e-20)
    return float(errors.nan_to_num(torch.inf).median())


def flatten_tokens(vectors: Tensor) -> Tensor:
    """Convert [sequences, heads, tokens, head_dim] to float32 [sequences * tokens, heads, head_dim]."""
    return vectors.transpose(1, 2).flatten(0, 1).float()


def _create_token_ids(model: Any) -> Tensor:
    # Ids from 300 are past the control tokens, whose embeddings may be untrained.
    token_ids = 300 + 7 * torch.arange(NUM_SEQUENCES * SEQUENCE_LENGTH, device=model.device).view(NUM_SEQUENCES, -1)
    # Any other first token can give activations that overflow in float16.
    if isinstance(bos_token_id := getattr(model.config.get_text_config(), "bos_token_id", None), int):
        token_ids[:, 0] = bos_token_id
    return token_ids % len(model.get_input_embeddings().weight)


def _dispatch_call(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _active_recorder.get()(*args, **kwargs)


def _create_mask(**arguments: Any) -> Any:
    """Return the mask of transformers, tagged with its window size, which is usually longer than the probe."""
    mask = eager_mask(**arguments)
    if mask is not None:
        mask.window_size = arguments.get("local_size") or 0
    return mask


def _check_call(call: AttentionCall) -> None:
    for name, value in call.arguments.items():
        is_unset = value is None or (isinstance(value, int | float) and not value)
        if name not in KNOWN_ARGUMENTS and not name.startswith("output_") and not is_unset:
            raise ProbeError(f"its attention takes the argument {name!r}, which the engine does not implement")
    if not hasattr(call.mask, "window_size"):
        raise ProbeError("its attention mask is not the causal or sliding-window mask of transformers")
    expected_shape = (NUM_SEQUENCES, call.keys.shape[1], SEQUENCE_LENGTH, call.queries.shape[-1])
    if call.keys.shape != expected_shape or call.values.shape != expected_shape:
        shapes = f"{tuple(call.keys.shape)} and {tuple(call.values.shape)}"
        raise ProbeError(f"its keys and values have shapes {shapes}; expected {expected_shape} for both")
    sinks = call.logit_params.sinks
    if sinks is not None and sinks.shape != call.queries.shape[1:2]:
        raise ProbeError(f"its attention sinks have shape {tuple(sinks.shape)}; expected one for each query head")


def _run_eager_attention(call: AttentionCall) -> Tensor:
    """Call the family's eager attention function in float32, because its 16-bit logits can overflow."""
    for module_class in type(call.module).__mro__:
        if eager_attention := getattr(inspect.getmodule(module_class), "eager_attention_forward", None):
            assert call.mask is not None
            inputs = (tensor.float() for tensor in (call.queries, call.keys, call.values, call.mask))
            output: Tensor = eager_attention(call.module, *inputs, **call.arguments)[0]
            return output
    raise ProbeError(f"{type(call.module).__name__} has no eager_attention_forward to compare with")


def _check_attention_function(index: int, call: AttentionCall, window: int) -> None:
    """Compare eager attention with the engine's on synthetic inputs, so that the weights do not matter."""
    logit_params = call.logit_params
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (
        torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu").to(tensor.device)
        for tensor in (call.queries, call.keys, call.values)
    )
    queries /= logit_params.scale * queries.shape[-1] ** 0.5
    keys[..., 0] = 1
    queries[:, :, 1::2, 0] = LOGIT_OFFSET / logit_params.scale
    expected = _run_eager_attention(replace(call, queries=queries, keys=keys, values=values))

    positions = torch.arange(SEQUENCE_LENGTH, device=queries.device)
    mask = dense.build_causal_mask(positions, positions, window).float()
    group_size = queries.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(group_size, 1)
    values = values.repeat_interleave(group_size, 1)
    state = dense.compute_dense_attention(queries[:1], keys[:1], values[:1], mask, logit_params).add_sinks(
        logit_params.sinks
    )
    error = compute_relative_error(state.output.transpose(1, 2), expected[:1])
    if error > ATTENTION_TOLERANCE:
        raise ProbeError(
            f"the attention of layer {index} is not causal softmax attention with scale={logit_params.scale:.3g}, "
            f"softcap={logit_params.softcap} and window={window}: "
            f"relative error {error:.2g} exceeds {ATTENTION_TOLERANCE}"
        )
