"""Counts what a step costs on a GPU: steps per prompt, and reads of device data by the host."""

import inspect
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvcompact.config.engine import MAX_NUM_BATCHED_TOKENS
from kvcompact.core.sampling import SamplingParams
from tests.support import tiny

READING_FUNCTIONS = {"item", "tolist", "cpu", "numpy", "nonzero", "masked_select", "unique", "equal"}
READING_FUNCTIONS |= {"__bool__", "__int__", "__float__", "__index__"}
# Code that runs only for CPU tensors.
CPU_ONLY_PATHS = ("attention/cpu/", "kernels/cpu/", "models/linear.py")


class HostReadCounter(TorchFunctionMode):
    """Records the source line of each call that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        indices = torch.utils._pytree.tree_leaves(args[1]) if name == "__getitem__" else ()
        if name in READING_FUNCTIONS or any(getattr(index, "dtype", None) == torch.bool for index in indices):
            frame = inspect.currentframe().f_back
            location = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            # `.cpu().numpy()` is one read.
            is_repeated = name == "numpy" and self.reads[-1:] == [location]
            if not (is_repeated or any(path in location for path in CPU_ONLY_PATHS)):
                self.reads.append(location)
        return function(*args, **(kwargs or {}))


@contextmanager
def record_host_reads():
    """On a GPU, PyTorch reports every synchronisation itself, blocking uploads included, except waits for events."""
    if not torch.cuda.is_available():
        with HostReadCounter() as counter:
            yield counter.reads
        return
    reads = []

    def record_event_wait(event):
        reads.append("Event.synchronize")
        while not event.query():
            pass

    with warnings.catch_warnings(record=True) as caught, patch("torch.cuda.Event.synchronize", record_event_wait):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield reads
        finally:
            torch.cuda.set_sync_debug_mode("default")
    reads += [f"{entry.filename}:{entry.lineno}" for entry in caught if "called a synchronizing" in str(entry.message)]


def count_reads_per_step(engine, requests):
    counts = []
    while not all(request.finish_reason for request in requests):
        with record_host_reads() as reads:
            engine.step()
        counts.append(len(reads))
        print(reads)
    assert not any(request.error for request in requests)
    return counts


@pytest.mark.parametrize("options", [{}, {"int8": True}, {"uniform": True}], ids=["plain", "int8", "uniform"])
def test_prefill_reads_the_device_once_per_batch_of_spans(model, options):
    compactor = tiny.build_still_compactor(model)
    compactor.uniform = "uniform" in options
    engine = tiny.create_engine(model, compactor, compaction_interval=128, **options)
    tiny.generate_greedy(engine, tiny.create_prompt(200), 2)
    request = engine.add_prompt(tiny.create_prompt(5 + 16 + 3 * 128 + 50), tiny.create_greedy_params(2))
    # The first chunk; two chunks after four spans each; four spans and the first token; the second token.
    assert count_reads_per_step(engine, [request]) == [0, 1, 1, 2, 1]


def test_decode_reads_the_device_once_for_any_sampling_options(model):
    options = [
        {},
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
        {"temperature": 1, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {5: 2.0}},
        {"top_logprobs": 5, "min_tokens": 3},
    ]
    engine = tiny.create_engine(model, speculation=False)
    tiny.generate_greedy(engine, tiny.create_prompt(30), 2)
    requests = [
        engine.add_prompt(tiny.create_prompt(9), SamplingParams(4, ignore_eos=True, **row_options))
        for row_options in options * 4
    ]
    assert count_reads_per_step(engine, requests) == [1, 1, 1, 1]


def test_read_counter_detects_a_synchronising_compactor(model):
    class SynchronizingCompactor(tiny.StridedCompactor):
        def compact(self, span, budget):
            assert span.keys.isfinite().all()
            return super().compact(span, budget)

    engine = tiny.create_engine(model, SynchronizingCompactor(4), compaction_interval=128)
    tiny.generate_greedy(engine, tiny.create_prompt(30), 2)
    request = engine.add_prompt(tiny.create_prompt(200), tiny.create_greedy_params(1))
    assert count_reads_per_step(engine, [request]) == [0, 4 + 2]


def test_64k_prompt_under_still_takes_at_most_20_steps_with_cuda_settings():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny.wrap_model(tiny.build_hf_model(max_position_embeddings=262_144, **sizes))
    engine = tiny.create_engine(
        model,
        tiny.build_still_compactor(model),
        ratio=16,
        window=None,
        span_size=None,
        max_num_batched_tokens=MAX_NUM_BATCHED_TOKENS["cuda"],
    )
    request = engine.add_prompt(tiny.create_prompt(64_000), tiny.create_greedy_params(2))
    step_count = 0
    while not (request.output_token_ids or request.finish_reason):
        engine.step()
        step_count += 1
    assert step_count <= 20
    num_compacted_tokens, slot_counts = engine.get_compacted_counts(request)
    assert num_compacted_tokens > 64_000 - 8000 - 4096
    assert slot_counts.sum() == num_compacted_tokens / 16
