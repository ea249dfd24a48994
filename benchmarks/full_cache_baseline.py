"""The uncompacted baseline: contiguous memory, no scheduler, and PyTorch's fastest attention kernel.

It runs the same compiled layers as the engine. Prefill is one step, and decoding replays a CUDA graph with no host
synchronization.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvcompact.models.transformers_adapter import LayerInput, TransformersModel
from kvcompact.worker.cuda_graph import GraphRecorder

BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)


def measure_seconds(call: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median duration of `call`, including the device work that it queues."""
    durations = []
    for _ in range(repeat_count):
        _synchronize_device()
        start_time = time.perf_counter()
        call()
        _synchronize_device()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


@torch.inference_mode()
def measure_baseline_ttft(model: TransformersModel, token_ids: list[int], repeat_count: int) -> float:
    config = model.config
    cache = _allocate_cache(model, 1, len(token_ids))

    def attend_causally(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(queries[None], keys[None], values[None], is_causal=True, enable_gqa=True)

    def compute_attention(layer: LayerInput) -> Tensor:
        keys, values = cache[layer.layer_index, :, 0]
        return attend_causally(layer.queries, keys.copy_(layer.keys), values.copy_(layer.values))[0].transpose(0, 1)

    def generate_first_token() -> int:
        positions = torch.arange(len(token_ids), device=model.device)
        inputs = torch.tensor(token_ids, device=model.device)
        return int(model.forward(inputs, positions, compute_attention, positions[-1:]).argmax())

    queries = cache.new_empty(len(token_ids), config.num_query_heads, config.head_dim).normal_().transpose(0, 1)
    durations = _time_backends(lambda: partial(attend_causally, queries, *cache[0, :, 0]), 2)
    with sdpa_kernel(min(durations, key=durations.__getitem__)):
        return measure_seconds(generate_first_token, repeat_count)


@torch.inference_mode()
def measure_baseline_decode(model: TransformersModel, token_count: int, sequence_count: int, step_count: int) -> float:
    """Return tokens per second over `sequence_count` sequences that each attend to `token_count` slots."""
    cache = _allocate_cache(model, sequence_count, token_count)
    token_ids = torch.randint(model.vocab_size, (sequence_count,), device=model.device)
    positions = torch.full_like(token_ids, token_count - 1)
    logit_indices = torch.arange(sequence_count, device=model.device)

    def compute_attention(layer: LayerInput) -> Tensor:
        keys, values = cache[layer.layer_index]
        keys[:, :, -1] = layer.keys.transpose(0, 1)
        values[:, :, -1] = layer.values.transpose(0, 1)
        queries = layer.queries.transpose(0, 1)[:, :, None]
        return scaled_dot_product_attention(queries, keys, values, enable_gqa=True)[:, :, 0]

    def decode_step() -> None:
        token_ids.copy_(model.forward(token_ids, positions, compute_attention, logit_indices).argmax(-1))

    def create_run() -> Callable[[], object]:
        decode_step()
        step = GraphRecorder().capture_graph(decode_step) if model.device.type == "cuda" else decode_step
        return lambda: [step() for _ in range(step_count)]

    return sequence_count * step_count / min(_time_backends(create_run, 1).values())


def _allocate_cache(model: TransformersModel, sequence_count: int, token_count: int) -> Tensor:
    config = model.config
    size = (len(config.global_layers), 2, sequence_count, config.num_kv_heads, token_count, config.head_dim)
    return torch.randn(size, dtype=model.dtype, device=model.device)


def _time_backends(create_call: Callable[[], Callable[[], object]], repeat_count: int) -> dict[SDPBackend, float]:
    """Time a call under each attention backend that supports it, after one run that is not timed."""
    durations = {}
    for backend in BACKENDS:
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            try:
                call = create_call()
                call()
            except RuntimeError as error:
                print(f"The baseline cannot use {backend.name}: {str(error).splitlines()[0]}")
                continue
            durations[backend] = measure_seconds(call, repeat_count)
    return durations


def _synchronize_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
