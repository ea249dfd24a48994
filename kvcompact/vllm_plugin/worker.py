"""Hooks into a worker's model runner, which takes a token's index to be its slot and its position as well.

The hooks change the runner's persistent input tensors in place and outside the model, so a compiled model or a CUDA
graph reads them as it reads any other inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvcompact.attention.upload import copy_to_device
from kvcompact.compactors.base import Compactor
from kvcompact.engine.external.vllm.paged_kv import PagedKV
from kvcompact.errors import ConfigError
from kvcompact.vllm_plugin.compaction import LayoutRewriter
from kvcompact.vllm_plugin.options import require_internals
from kvcompact.vllm_plugin.step import STEP_ATTRIBUTE, CompactionStep

# The metadata builders of these backends locate a request's KV by its sequence length and its block table alone.
SUPPORTED_ATTENTION_BACKENDS = ("CPU_ATTN", "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")


def install_hooks(worker: Any, compactor: Compactor, num_positions: int) -> None:
    """Called in each worker, once its KV cache is allocated. Requests use RoPE positions below `num_positions`."""
    require_internals(worker, "vllm_config", "model_runner.execute_model", "model_runner.get_model")
    runner = worker.model_runner
    paged_kv = PagedKV(worker.vllm_config)
    for layer in paged_kv.layers:
        require_internals(layer, "kv_cache", "head_size", "attn_backend.get_name", "impl.do_kv_cache_update")
        if (name := layer.attn_backend.get_name()) not in SUPPORTED_ATTENTION_BACKENDS:
            expected = ", ".join(SUPPORTED_ATTENTION_BACKENDS)
            raise ConfigError(f"the kvcompact plug-in needs one of the attention backends {expected}, not {name}")
    for module in runner.get_model().modules():
        if isinstance(table := getattr(module, "cos_sin_cache", None), Tensor) and len(table) < num_positions:
            raise ConfigError(f"vLLM's RoPE table has {len(table):,} positions: lower max_model_len to that number")
    hooks_class = _V2RunnerHooks if hasattr(runner, "prepare_attn") else _V1RunnerHooks
    hooks_class(runner, LayoutRewriter(paged_kv, compactor))


def read_slots(worker: Any, block_ids: list[int], start: int, end: int) -> NDArray[np.float32]:
    """Called in each worker. Return slots of its heads in the shape of `PagedKV.read_layers`."""
    paged_kv = PagedKV(worker.vllm_config)
    return paged_kv.read_layers(paged_kv.locate_slots(block_ids, start, end)).float().cpu().numpy()


class _BatchOffsets:
    """Converts the input tensors of one batch between token indices and the requests' layouts."""

    def __init__(
        self, offsets: NDArray[np.int32], query_lengths: NDArray[np.int32], inputs: tuple[Tensor, Tensor, Tensor]
    ) -> None:
        """`offsets` is [2, requests]. `inputs` are the positions, and the sequence lengths on the device and host."""
        positions, seq_lens, host_seq_lens = inputs
        token_offsets = copy_to_device(offsets.repeat(query_lengths, 1), positions.device)
        self._slot_offsets, self._position_offsets = token_offsets
        self._positions = positions[: len(self._slot_offsets)]
        self._lengths = [
            (lengths[: len(query_lengths)], copy_to_device(offsets[0], lengths.device))
            for lengths in (seq_lens, host_seq_lens)
        ]

    def apply_offsets[Result](self, compute_slot_mapping: Callable[[], Result]) -> Result:
        """`compute_slot_mapping` is called while the positions hold slot indices."""
        for lengths, num_removed_slots in self._lengths:
            lengths.sub_(num_removed_slots)
        self._positions.sub_(self._slot_offsets)
        result = compute_slot_mapping()
        self._positions.add_(self._slot_offsets - self._position_offsets)
        return result

    def revert_offsets(self) -> None:
        for lengths, num_removed_slots in self._lengths:
            lengths.add_(num_removed_slots)
        self._positions.add_(self._position_offsets)


class _RunnerHooks:
    def __init__(self, runner: Any, rewriter: LayoutRewriter) -> None:
        self._runner = runner
        self._rewriter = rewriter
        self._step = CompactionStep()
        self._batch_offsets: _BatchOffsets | None = None
        self._execute_original = runner.execute_model
        runner.execute_model = self._execute_model

    @torch.inference_mode()
    def _execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        # The runner's own dummy batches have no step.
        self._step = getattr(scheduler_output, STEP_ATTRIBUTE, None) or CompactionStep()
        for change in self._step.changes:
            self._rewriter.apply_change(change)
        self._batch_offsets = None
        output = self._execute_original(scheduler_output, *args, **kwargs)
        if self._batch_offsets:
            # Sampling and prompt log-probabilities need the token indices.
            self._batch_offsets.revert_offsets()
        return output

    def _create_offsets(
        self, request_ids: Sequence[str], query_lengths: NDArray[np.int32], inputs: tuple[Tensor, Tensor, Tensor]
    ) -> _BatchOffsets:
        offsets = np.array([self._step.offsets.get(request_id, (0, 0)) for request_id in request_ids], np.int32)
        self._batch_offsets = _BatchOffsets(offsets.T, query_lengths, inputs)
        return self._batch_offsets


class _V1RunnerHooks(_RunnerHooks):
    """For the model runner that vLLM 0.32 uses without Triton."""

    def __init__(self, runner: Any, rewriter: LayoutRewriter) -> None:
        require_internals(
            runner,
            *("_prepare_inputs", "requests", "positions", "seq_lens", "optimistic_seq_lens_cpu", "query_start_loc.gpu"),
            *("input_batch.req_ids", "input_batch.req_id_to_index"),
            *("input_batch.block_table.add_row", "input_batch.block_table.compute_slot_mapping"),
        )
        super().__init__(runner, rewriter)
        self._prepare_original = runner._prepare_inputs
        runner._prepare_inputs = self._prepare_inputs

    def _prepare_inputs(self, scheduler_output: Any, query_lengths: NDArray[np.int32]) -> Any:
        runner = self._runner
        batch = runner.input_batch
        for request_id, block_ids in self._step.block_tables.items():
            runner.requests[request_id].block_ids = (block_ids,)
            batch.block_table.add_row((block_ids,), batch.req_id_to_index[request_id])
        result = self._prepare_original(scheduler_output, query_lengths)
        if self._step.offsets:
            num_requests = len(query_lengths)
            positions = runner.positions[: scheduler_output.total_num_scheduled_tokens]
            query_starts = runner.query_start_loc.gpu[: num_requests + 1]
            inputs = positions, runner.seq_lens, runner.optimistic_seq_lens_cpu
            self._create_offsets(batch.req_ids, query_lengths, inputs).apply_offsets(
                lambda: batch.block_table.compute_slot_mapping(num_requests, query_starts, positions)
            )
        return result


class _V2RunnerHooks(_RunnerHooks):
    def __init__(self, runner: Any, rewriter: LayoutRewriter) -> None:
        require_internals(
            runner, "update_requests", "prepare_attn", "req_states.req_id_to_index", "block_tables.append_block_ids"
        )
        super().__init__(runner, rewriter)
        self._update_original = runner.update_requests
        self._prepare_original = runner.prepare_attn
        runner.update_requests = self._update_requests
        runner.prepare_attn = self._prepare_attention

    def _update_requests(self, scheduler_output: Any) -> None:
        self._update_original(scheduler_output)
        for request_id, block_ids in self._step.block_tables.items():
            row_index = self._runner.req_states.req_id_to_index[request_id]
            self._runner.block_tables.append_block_ids(row_index, (block_ids,), overwrite=True)

    def _prepare_attention(self, batch: Any) -> Any:
        if not self._step.offsets:
            return self._prepare_original(batch)
        inputs = batch.positions, batch.seq_lens, batch.seq_lens_cpu_upper_bound
        offsets = self._create_offsets(batch.req_ids, batch.num_scheduled_tokens, inputs)
        return offsets.apply_offsets(lambda: self._prepare_original(batch))
