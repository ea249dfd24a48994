"""Puts tensors into the form that the Triton kernels take, so that their layouts cause no recompilation."""

import torch
from torch import Tensor

from kvcompact.attention.kv_tensors import KVCacheTensors

# Triton compiles a separate variant for pointers that are not multiples of this many bytes.
POINTER_ALIGNMENT = 16


def align_pointer(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % POINTER_ALIGNMENT else tensor


def get_strided_arguments(tensor: Tensor) -> tuple[Tensor, int, int]:
    """Return a [heads, tokens, head_dim] tensor with its head and token strides in units of head_dim.

    The kernels then know the alignment of every vector without specialising on strides. Other layouts are copied.
    """
    head_dim = tensor.shape[2]
    head_stride, token_stride, channel_stride = tensor.stride()
    if channel_stride != 1 or head_stride % head_dim or token_stride % head_dim:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    tensor = align_pointer(tensor)
    return tensor, tensor.stride(0) // head_dim, tensor.stride(1) // head_dim


def get_host_arguments(host_tensors: KVCacheTensors) -> tuple[Tensor, Tensor, Tensor]:
    """Return the keys, the values and the int8 parameters. Kernels do not read the last for an unquantized pool."""
    params = host_tensors.keys if host_tensors.slot_params is None else host_tensors.slot_params
    return host_tensors.keys, host_tensors.values, params
