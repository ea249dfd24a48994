"""Asynchronous host-to-device copies. They are staged in pinned memory, so the host does not wait for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. On a CPU the tensor may share memory with `array`."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_arrays(arrays: Sequence[np.ndarray], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Flatten and concatenate `arrays`, and transfer them to `device` with one copy."""
    staging = torch.empty(sum(array.size for array in arrays), dtype=dtype, pin_memory=device.type == "cuda")
    np.concatenate(arrays, axis=None, out=staging.numpy())
    return staging.to(device, non_blocking=True)
