"""Runs small steps as CUDA graphs that are captured at start-up, so that a step costs one launch.

A graph decodes one token per row. Each layer stores the KV of all rows before it attends, so a request with several new
tokens runs as one row per token, whose raw slots end at that token.
"""

import gc
import logging
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import (
    AttentionMetadata,
    GraphAttentionBackend,
    GraphAttentionMetadata,
    OffloadedSegmentInput,
    RequestAttentionInput,
)
from kvcompact.attention.upload import copy_to_device
from kvcompact.kv_cache.segments import Counts
from kvcompact.worker.input_batch import GraphBatch, fill_pending_tokens

# A batch is padded to the next of these sizes with copies of its last request, which write the same slot again.
BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# The maximum relative error, by norm, of a replay's logits against the eager logits.
REPLAY_TOLERANCE = 0.02

ForwardFunction = Callable[[Sequence[AttentionMetadata], Tensor], Tensor]
"""Maps each layer group's metadata and the model inputs to the logits of every row.

The model inputs have one column per row: its token id, its position, and the page ids of its recurrent state.
"""

log = logging.getLogger(__name__)


class GraphRecorder:
    """Captures graphs on one stream into one memory pool, which lives as long as the graphs do."""

    def __init__(self) -> None:
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture_graph(self, step: Callable[[], object]) -> Callable[[], None]:
        """Run `step` once eagerly, and return a function that replays it."""
        self._warm_up(step)
        graph = torch.cuda.CUDAGraph()
        # Collecting another engine's graphs during the capture would invalidate it.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                step()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay

    def _warm_up(self, step: Callable[[], object]) -> None:
        """Raise if `step` synchronises: a failed capture can leave PyTorch's random generator unusable."""
        self._stream.wait_stream(torch.cuda.current_stream())
        debug_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        for warning in caught:
            if "called a synchronizing CUDA operation" in str(warning.message):
                raise RuntimeError(f"the model reads the device at {warning.filename}:{warning.lineno}")


@dataclass(frozen=True)
class CaptureRequest:
    """The one-token request with which every row is captured."""

    # One for each layer group. With offloading, the first has an empty offloaded segment.
    inputs: Sequence[RequestAttentionInput]
    model_inputs: Counts  # One column.
    clear_pages: Callable[[], None]  # Resets its recurrent state, which each forward pass advances.


@dataclass(frozen=True)
class _CapturedStep:
    metadata: list[GraphAttentionMetadata]
    model_inputs: Tensor
    logits: Tensor
    replay: Callable[[], None]


def _remove_offloaded_segment(request: RequestAttentionInput) -> RequestAttentionInput:
    if isinstance(request.segments[0], OffloadedSegmentInput):
        return replace(request, segments=request.segments[1:])
    return request


class CudaGraphRunner:
    """With offloading, each batch size has a second graph that includes retrieval, so the first pays nothing for it."""

    def __init__(self, backends: Sequence[GraphAttentionBackend], device: torch.device) -> None:
        self._backends = backends
        self._device = device
        self._steps: list[_CapturedStep] = []  # In ascending order of batch size.
        self._retrieval_steps: list[_CapturedStep] = []

    @property
    def batch_sizes(self) -> list[int]:
        return [len(step.logits) for step in self._steps]

    @property
    def max_batch_size(self) -> int:
        return len(self._steps[-1].logits) if self._steps else 0

    def capture_steps(
        self, forward: ForwardFunction, request: CaptureRequest, max_batch_size: int, vocab_size: int
    ) -> None:
        """Capture graphs for up to `max_batch_size` rows. If a capture fails, log the cause and keep no graph."""
        batch_sizes = BATCH_SIZES[: bisect_left(BATCH_SIZES, max_batch_size) + 1]
        logits = torch.empty(batch_sizes[-1], vocab_size, device=self._device)
        recorder = GraphRecorder()

        def capture_all_sizes(group_inputs: Sequence[RequestAttentionInput]) -> list[_CapturedStep]:
            # The largest graph is captured first, so that the others reuse its memory.
            template = replace(request, inputs=group_inputs)
            return [self._capture_step(recorder, forward, template, logits[:size]) for size in batch_sizes[::-1]][::-1]

        inputs = request.inputs
        try:
            if isinstance(inputs[0].segments[0], OffloadedSegmentInput):
                self._retrieval_steps = capture_all_sizes(inputs)
            self._steps = capture_all_sizes(list(map(_remove_offloaded_segment, inputs)))
        except RuntimeError as error:
            log.warning("decoding without CUDA graphs: %s", error)
            self._retrieval_steps = []

    def run_step(self, batch: GraphBatch, sampled_token_ids: Tensor | None) -> Tensor:
        """Return the logits of the at most `max_batch_size` rows of `batch`. The next call overwrites them."""
        num_rows = len(batch.end_offsets)
        steps = self._retrieval_steps if batch.uses_retrieval else self._steps
        step = steps[bisect_left(BATCH_SIZES, num_rows)]
        sources = np.minimum(np.arange(len(step.logits)), num_rows - 1)
        step.model_inputs.copy_(copy_to_device(batch.model_inputs[:, sources], self._device))
        fill_pending_tokens(step.model_inputs[0], sampled_token_ids)
        for metadata, rows in zip(step.metadata, batch.inputs_by_group, strict=True):
            metadata.update_requests(rows + rows[-1:] * (len(sources) - num_rows), batch.end_offsets[sources])
        step.replay()
        return step.logits[:num_rows]

    def _capture_step(
        self, recorder: GraphRecorder, forward: ForwardFunction, request: CaptureRequest, logits: Tensor
    ) -> _CapturedStep:
        batch_size = len(logits)
        metadata = [
            backend.build_metadata([group_input] * batch_size, for_cuda_graph=True)
            for backend, group_input in zip(self._backends, request.inputs, strict=True)
        ]
        model_inputs = copy_to_device(request.model_inputs.repeat(batch_size, 1), self._device)
        request.clear_pages()
        expected = forward(metadata, model_inputs)  # This also compiles and tunes kernels, which synchronises.
        replay = recorder.capture_graph(lambda: logits.copy_(forward(metadata, model_inputs)))
        logits.zero_()
        request.clear_pages()
        replay()
        error = float((logits - expected).norm() / expected.norm().clamp_min(1e-20))
        if not error <= REPLAY_TOLERANCE:
            raise RuntimeError(
                f"replayed logits differ from eager logits at batch_size={batch_size}: "
                f"relative error {error:.3g} exceeds {REPLAY_TOLERANCE}"
            )
        return _CapturedStep(metadata, model_inputs, logits, replay)
