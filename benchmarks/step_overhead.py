"""Measures the host's work in a decode step of the CUDA code path, with a stub in place of the device.

The engine has Qwen3-4B's 36 layers of 8 KV heads and the CUDA defaults. Graph replays and Triton kernels do nothing.
Other tensor operations run on the CPU, and each counts for at most LAUNCH_SECONDS, as a launch on a GPU would.
Times are the thread's CPU time.
"""

import argparse
import atexit
import gc
import json
import random
import statistics
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from kvcompact.attention.cuda.backend import DeviceInfo, TritonBackend
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.config.args import EngineArgs
from kvcompact.config.engine import EngineConfig
from kvcompact.config.offload import PAGES_PER_SKETCH_BLOCK, SKETCH_BLOCK_TOKENS
from kvcompact.core.sampling import SamplingParams
from kvcompact.core.scheduler_output import SchedulerOutput
from kvcompact.engine import native
from kvcompact.engine.pool_sizes import PoolSizes
from kvcompact.heap import raise_malloc_thresholds
from kvcompact.kernels.cuda import cache_ops
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.tokenization.prompt import Prompt
from kvcompact.worker import cuda_graph, model_runner, offload_runner

LAUNCH_SECONDS = 10e-6
H200 = DeviceInfo(90, 132)
VOCAB_SIZE = 64
WARM_UP_STEPS = 16
COUNTED_STEPS = 16
# These write pages or sketches, whose values no step reads.
SKIPPED_FUNCTIONS = {"index_fill_", "index_copy_"}
READING_FUNCTIONS = {"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class StubDevice(TorchFunctionMode):
    """Counts transfers, and accumulates the time that a GPU would spend instead of the host."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.device_seconds = 0.0
        self.call_count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.call_count += 1
        name = function.__name__
        if name == "__get__":  # An attribute, such as `shape`.
            return function(*args)
        if name in SKIPPED_FUNCTIONS:
            self.record_launch()
            return args[0]
        if name in READING_FUNCTIONS or (name == "to" and isinstance(args[1], str)):
            self.counts["host_reads"] += 1
        elif name == "to" and kwargs and kwargs.get("non_blocking"):
            self.record_upload(args[0])
        start_time = time.thread_time()
        result = function(*args, **(kwargs or {}))
        self.device_seconds += max(0, time.thread_time() - start_time - LAUNCH_SECONDS)
        return result

    def measure_call_overhead(self) -> float:
        """Return the seconds that this stub adds to each tensor call, at least."""
        tensor = torch.zeros(1)
        plain_seconds = min(timeit.repeat(lambda: tensor.shape, number=100))
        with self:
            return (min(timeit.repeat(lambda: tensor.shape, number=100)) - plain_seconds) / 100

    def record_upload(self, tensor: Tensor) -> Tensor:
        self.counts["uploaded_bytes"] += tensor.nbytes
        self.record_launch()
        return tensor

    def record_launch(self, *_arguments: Any, **_options: Any) -> None:
        self.counts["launches"] += 1
        self.device_seconds -= LAUNCH_SECONDS


class OperatorCounter(TorchDispatchMode):
    """Counts each operator that would launch a kernel."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._counts["launches"] += not (function.is_view or "empty" in function.__name__)
        return function(*args, **(kwargs or {}))


def build_model(num_layers: int) -> TransformersModel:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": VOCAB_SIZE}
    heads = {"num_hidden_layers": num_layers, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = AutoConfig.for_model("qwen3", max_position_embeddings=262_144, **sizes, **heads)
    model = TransformersModel(AutoModelForCausalLM.from_config(config), "stub")
    logits = torch.randn(256, VOCAB_SIZE)
    model.forward = lambda _ids, _positions, _attend, indices, _states: logits[: len(indices)]  # type: ignore[assignment, misc]
    return model


@contextmanager
def create_stub_engine(
    model: TransformersModel, kv: str, num_tokens: int, device: StubDevice
) -> Iterator[native.NativeEngine]:
    """Yield an engine whose pools hold `num_tokens` tokens. Their memory is never touched."""

    def capture_graph(step: Callable[[], object]) -> Callable[[], None]:
        replay_counts = Counter[str]()

        def replay_graph() -> None:
            device.record_launch()
            if not replay_counts["replays"]:  # The first replay is compared with eager execution.
                step()
            replay_counts["replays"] += 1

        return replay_graph

    def create_host_pool(
        _device: torch.device, num_pages: int, head_dim: int, kv_dtype: torch.dtype, *_: bool
    ) -> SimpleNamespace:
        tensors = KVCacheTensors.create_for_host(
            num_pages, head_dim, kv_dtype, False, lambda shape, dtype: torch.empty(shape, dtype=dtype)
        )
        return SimpleNamespace(tensors=tensors, commit_pages=lambda _: None)

    num_blocks = num_tokens // SKETCH_BLOCK_TOKENS
    num_pages = num_blocks * PAGES_PER_SKETCH_BLOCK * model.config.num_global_heads
    from_numpy = torch.from_numpy
    replacements = [
        (native, "resolve_pool_sizes", lambda *_: PoolSizes(num_pages, num_pages, num_blocks)),
        (native, "create_host_pool", create_host_pool),
        (model_runner, "create_attention_backend", lambda tensors, spec: TritonBackend(tensors, spec, H200)),
        (model_runner, "can_capture", lambda _: True),
        (cuda_graph, "GraphRecorder", lambda: SimpleNamespace(capture_graph=capture_graph)),
        (offload_runner, "MAX_KEYS_PER_PASS", {"cpu": offload_runner.MAX_KEYS_PER_PASS["cuda"]}),
        (offload_runner, "measure_channel_magnitudes", lambda *_: torch.ones(2, model.config.num_global_heads, 8)),
        (type(cache_ops.store_kv), "run", device.record_launch),
        (torch, "from_numpy", lambda array: device.record_upload(from_numpy(array))),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        config = EngineConfig.from_args(EngineArgs(kv=kv, compile=False), model.config, None, "cuda")
        yield native.NativeEngine(config, model)


def create_random_logits(output: SchedulerOutput) -> Tensor:
    return torch.randn(sum(request.num_logits for request in output.requests), VOCAB_SIZE)


def measure_steps(
    model: TransformersModel, kv: str, length: int, temperature: float, request_count: int, step_count: int
) -> dict[str, Any]:
    """Decode requests whose lengths are spread over one sketch block, so that each step has a similar load."""
    device = StubDevice()
    call_overhead = device.measure_call_overhead()
    rng = random.Random(0)
    max_tokens = WARM_UP_STEPS + step_count + COUNTED_STEPS + request_count * (length + SKETCH_BLOCK_TOKENS) // 4096
    num_tokens = request_count * (length + max_tokens + 2 * SKETCH_BLOCK_TOKENS)
    with create_stub_engine(model, kv, num_tokens, device) as engine, device:
        params = SamplingParams(max_tokens + 4, temperature, ignore_eos=True)
        prompts = [Prompt(rng.choices(range(VOCAB_SIZE), k=length), 0) for _ in range(request_count)]
        for prompt in prompts:
            prompt.token_ids.extend([0] * rng.randrange(SKETCH_BLOCK_TOKENS))
        requests = [engine.add_prompt(prompt, params) for prompt in prompts]
        with patch.object(engine, "_execute_model", create_random_logits):
            while not all(request.output_token_ids for request in requests):
                engine.step()
        step_seconds = []
        for _ in range(WARM_UP_STEPS + step_count):
            device.device_seconds = device.call_count = 0
            start_time = time.thread_time()
            engine.step()
            stub_seconds = device.device_seconds + device.call_count * call_overhead
            step_seconds.append(time.thread_time() - start_time - stub_seconds)
        device.counts.clear()
        with OperatorCounter(device.counts):
            for _ in range(COUNTED_STEPS):
                event_count = len(engine.step())
        if event_count < request_count or any(request.finish_reason for request in requests):
            raise RuntimeError(f"the last step decoded {event_count} tokens; expected {request_count}")
    step_ms = [1000 * seconds for seconds in step_seconds[WARM_UP_STEPS:]]
    counts = {name: device.counts[name] / COUNTED_STEPS for name in ("launches", "host_reads", "uploaded_bytes")}
    summaries = {"min_ms": min(step_ms), "median_ms": statistics.median(step_ms), "mean_ms": statistics.mean(step_ms)}
    times = {name: round(value, 2) for name, value in summaries.items()}
    return {"kv": kv, "length": length, "temperature": temperature, "requests": request_count, **times, **counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kv", nargs="+", default=["none", "offload"], choices=["none", "offload"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 4096], help="prompt tokens")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0, 1])
    parser.add_argument("--requests", type=int, default=256, choices=range(1, 257), metavar="1..256")
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--layers", type=int, default=36)
    options = parser.parse_args()
    torch.set_num_threads(1)
    raise_malloc_thresholds()
    model = build_model(options.layers)
    gc.freeze()  # As `serve` does.
    atexit.register(gc.unfreeze)
    for kv in options.kv:
        for length in options.lengths:
            for temperature in options.temperatures:
                result = measure_steps(model, kv, length, temperature, options.requests, options.steps)
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
