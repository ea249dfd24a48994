"""The native engine: continuous batching over one model, one compactor and one page pool."""

import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch

from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.compactors.base import Compactor
from kvcompact.config.engine import EngineConfig
from kvcompact.config.speculation import SpeculationConfig
from kvcompact.core.request import Request, TokenEvent
from kvcompact.core.scheduler import Scheduler
from kvcompact.core.scheduler_output import CompactionTask, SchedulerOutput
from kvcompact.engine.base import BaseEngine, EngineStats
from kvcompact.engine.pool_sizes import resolve_pool_sizes
from kvcompact.errors import CapacityError, format_option
from kvcompact.kv_cache.block_prefetch import BlockPrefetcher
from kvcompact.kv_cache.manager import KVCacheManager
from kvcompact.kv_cache.offload_manager import OffloadCacheManager
from kvcompact.kv_cache.page_pool import PagePool
from kvcompact.kv_cache.prefix_cache import PrefixCache
from kvcompact.kv_cache.prefix_restore import BlockLocation
from kvcompact.kv_cache.segments import Counts
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.offload.block_store import BlockStore
from kvcompact.offload.disk_cache import DiskCache
from kvcompact.offload.host_pool import create_host_pool
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.worker.block_transfer import BlockTransfer
from kvcompact.worker.compaction_runner import CompactionRunner
from kvcompact.worker.model_runner import ModelRunner, has_experts
from kvcompact.worker.offload_runner import OffloadRunner
from kvcompact.worker.sampler import SampledBatch


class NativeEngine(BaseEngine):
    model: TransformersModel
    kv_cache: KVCacheManager
    # An evaluation's wrapper around each forward pass. It receives the step, and a function that returns its logits.
    forward_hook: Callable[[SchedulerOutput, Callable[[], torch.Tensor]], torch.Tensor] | None = None

    def __init__(
        self,
        config: EngineConfig,
        model: TransformersModel,
        compactor: Compactor | None = None,
        tokenizer: ChatTokenizer | None = None,
        disk_cache: DiskCache | None = None,
    ) -> None:
        """`tokenizer` is needed for automatic budgets and reference queries."""
        super().__init__(config, model, compactor, BlockStore(disk_cache))
        model.optimize_layers(config.compile)
        head_dim = model.config.head_dim
        self.page_bytes = KVCacheTensors.get_page_bytes(head_dim, model.dtype, config.compacted_format)
        pool_sizes = resolve_pool_sizes(config, model.device, self.page_bytes)
        num_pages = pool_sizes.num_pages
        self.kv_tensors = KVCacheTensors.create_empty(
            num_pages, head_dim, model.dtype, model.device, config.compacted_format
        )
        if config.kv_memory:
            self.kv_tensors.prefault_memory()
        device_location = self._create_block_location(self.kv_tensors)
        self.offload_runner = None
        if config.offload:
            host_pool = create_host_pool(
                model.device,
                pool_sizes.num_host_pages,
                head_dim,
                model.dtype,
                config.offload.int8,
                config.has_host_file,
            )
            num_blocks = pool_sizes.num_sketch_blocks
            self.offload_runner = OffloadRunner(
                config.offload, model, self.kv_tensors, host_pool, num_blocks, tokenizer, config.has_fetch_cache
            )
            host_location = self._create_block_location(host_pool.tensors, self.offload_runner.prepare_host_pages)
            self.kv_cache = OffloadCacheManager(config, device_location, host_location, num_blocks)
        else:
            self.kv_cache = KVCacheManager(config, *device_location)
        speculation = None
        if config.speculation:
            speculation = SpeculationConfig.from_weights(model.weight_bytes, model.device.type, has_experts(model))
        prefetcher = BlockPrefetcher(self.kv_cache) if disk_cache else None
        self.scheduler = Scheduler(config, self.kv_cache, prefetcher, speculation)
        self._pending_step: tuple[SchedulerOutput, SampledBatch] | None = None  # Its tokens are not yet read.
        self.model_runner = ModelRunner(
            model, self.kv_tensors, self.offload_runner.storage if self.offload_runner else None
        )
        if not config.enforce_eager:
            self.model_runner.capture_graphs(self.kv_cache.pool, config.max_num_seqs)
        self.compaction_runner = CompactionRunner(model, self.kv_tensors, compactor, tokenizer) if compactor else None

    @torch.inference_mode()
    def step(self) -> list[TokenEvent]:
        """Compact the ready spans, then run one batch. With overlap, the next call returns the tokens of this one."""
        self._apply_pending_aborts()
        scheduler = self.scheduler
        try:
            # A draft continues the newest token, so the host must read it first.
            events = self._read_pending_step() if self._pending_step and scheduler.propose_drafts() else []
            while self.compaction_runner and (tasks := scheduler.schedule_compactions()):
                with self._compaction_timer.measure_region():
                    self._compact_spans(tasks, self.compaction_runner)
            output = scheduler.schedule()
            logits = self._launch_or_retry(output, self._execute_model, output) if output.requests else None
            # The device is now busy, so it does not wait while the host reads tokens and computes grammar masks.
            events += self._read_pending_step()
            if logits is not None and (inputs := scheduler.create_sampling_inputs(output)):
                batch = self._launch_or_retry(output, SampledBatch, logits, inputs)
                self._pending_step = (output, batch) if batch else None
            if output.is_synchronous or not self.config.overlap_scheduling:
                events += self._read_pending_step()
            scheduler.commit_step()
            return events
        except BaseException:  # After an interrupt, any running request may have unwritten slots.
            self._pending_step = None
            scheduler.abort_step()
            raise

    def abort_request(self, request: Request) -> None:
        self.scheduler.abort_request(request)

    def get_stats(self) -> EngineStats:
        return EngineStats(
            num_running=len(self.scheduler.running),
            num_waiting=len(self.scheduler.waiting),
            num_draft_tokens=self.scheduler.num_draft_tokens,
            num_accepted_tokens=self.scheduler.num_accepted_tokens,
            **asdict(self.kv_cache.get_usage()),
        )

    def reset_peak_pages(self) -> None:
        self.kv_cache.reset_peak_usage()

    def count_fetched_tokens(self) -> int:
        return int(self.offload_runner.storage.num_fetched_tokens) if self.offload_runner else 0

    def count_slots(self, request: Request) -> int:
        if not (tables := self.kv_cache.find_page_tables(request)):
            return 0
        num_slots = tables.count_cells()
        if tables.compacted and (compacted_counts := self.get_compacted_counts(request)):
            # An int8 cell holds several slots, or none if it is padding.
            span_cell_counts = tables.compacted.lengths - request.schedule.num_prefix_tokens
            num_slots += int((compacted_counts[1] - span_cell_counts).sum())
        return num_slots

    def get_slots_per_token(self) -> float:
        running_tables = list(map(self.kv_cache.get_page_tables, self.scheduler.running))
        num_raw_slots = sum(tables.num_computed_tokens for tables in running_tables) * self.model.config.num_cache_heads
        return sum(tables.count_cells() for tables in running_tables) / max(1, num_raw_slots)

    def get_compacted_counts(self, request: Request) -> tuple[int, Counts] | None:
        tables = self.kv_cache.find_page_tables(request)
        if not (tables and tables.compacted and self.compactor):
            return None
        prefix_end = request.schedule.num_prefix_tokens
        return tables.raw.start - prefix_end, self.kv_tensors.count_compacted_slots(tables.compacted, prefix_end)

    def estimate_peak_pages(self, request: Request, num_tokens: int) -> int:
        # `num_prompt_pages` would include the parent's sketches, which are in another pool.
        parent_tables = self.kv_cache.find_page_tables(request.parent) if request.parent else None
        num_parent_pages = parent_tables.count_distinct_pages() if parent_tables else 0
        return self.kv_cache.estimate_peak_pages(request, num_tokens) + num_parent_pages

    def check_invariants(self) -> None:
        """Raise `AssertionError` if a page has leaked, or is referenced after it was freed."""
        self.kv_cache.check_invariants([*self.scheduler.running, *self.scheduler.pinned])

    def _enqueue_request(self, request: Request) -> None:
        self.scheduler.add_request(request)

    def _get_max_request_pages(self) -> int:
        return self.kv_cache.pool.num_pages

    def _create_block_location(
        self, kv_tensors: KVCacheTensors, prepare_pages: Callable[[Counts], None] | None = None
    ) -> BlockLocation:
        prefix_cache = PrefixCache(PagePool(len(kv_tensors.keys)))
        if not self.block_store.disk_cache:
            return BlockLocation(prefix_cache, None)
        return BlockLocation(prefix_cache, BlockTransfer(self.block_store, prefix_cache, kv_tensors, prepare_pages))

    def _launch_or_retry[Result](
        self, output: SchedulerOutput, launch: Callable[..., Result], *arguments: object
    ) -> Result | None:
        try:
            return launch(*arguments)
        except Exception as error:
            self.scheduler.retry_individually(output, _translate_step_error(error))
            return None

    def _read_pending_step(self) -> list[TokenEvent]:
        if not self._pending_step:
            return []
        output, batch = self._pending_step
        self._pending_step = None
        return self.scheduler.update_from_output(output, batch.read_tokens())

    def _execute_model(self, output: SchedulerOutput) -> torch.Tensor:
        sampled_token_ids = self._pending_step[1].token_ids if self._pending_step else None
        run_forward = partial(self.model_runner.execute_model, output, sampled_token_ids)
        if self.offload_runner:
            self.offload_runner.run_before_forward(output.page_ops.offload_ops)
        logits = self.forward_hook(output, run_forward) if self.forward_hook else run_forward()
        if self.offload_runner:
            self.offload_runner.run_after_forward(output.page_ops.offload_ops)
        return logits

    def _compact_spans(self, tasks: list[CompactionTask], runner: CompactionRunner) -> None:
        try:
            results = runner.compact_spans(tasks)
        except Exception as error:
            self.scheduler.fail_request(tasks[0].request_id, _translate_step_error(error))
            return
        self.num_reference_tokens = runner.num_reference_tokens
        for task, result in zip(tasks, results, strict=True):
            if self.scheduler.reserve_compaction(task):
                slot_mapping, page_ops = self.scheduler.allocate_compacted_slots(task, runner.count_cells(task, result))
                runner.scatter_span(task, result, slot_mapping, page_ops)
                self.scheduler.complete_compaction(task)


def _translate_step_error(error: Exception) -> Exception:
    # The traceback's frames would keep the failed step's tensors alive for as long as the request is.
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, torch.OutOfMemoryError):
        return CapacityError(f"the KV pool leaves too little memory for a step: lower {format_option('kv_memory')}")
    return error
