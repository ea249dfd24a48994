"""Extends `SchedulerSimulator` to `OffloadCacheManager`, with shadow contents for the host and sketch pools."""

from dataclasses import replace

import numpy as np

from kvcompact.config.args import EngineArgs
from kvcompact.config.engine import EngineConfig
from kvcompact.config.model import ModelConfig
from kvcompact.config.offload import PAGES_PER_SKETCH_BLOCK, SKETCH_BLOCK_TOKENS
from kvcompact.errors import CapacityError
from kvcompact.kv_cache.offload_manager import OffloadCacheManager
from kvcompact.kv_cache.prefix_restore import BlockLocation
from tests.core.simulator import SchedulerSimulator, ShadowPool

MAX_POSITION_EMBEDDINGS = 1024


class OffloadSimulator(SchedulerSimulator):
    """A shadow sketch is a copy of the digests that it was built from. Each step checks all that it would read."""

    max_prompt_tokens = 600
    load_failure_rate = 0.03

    def check_invariants(self):
        self.kv_cache.check_invariants([*self.scheduler.running, *self.scheduler.pinned])
        assert not any(map(self.kv_cache.find_page_tables, self.scheduler.waiting))

    def run_random_action(self):
        # A conversation that continues after an idle period finds few of its blocks in the pools.
        if self.rng.random() < 0.04:
            self.run_until_idle()
            self._evict_saved_blocks()
        super().run_random_action()

    def run_step(self):
        pending_requests = [request for request in self.requests.values() if request.is_pending]
        super().run_step()
        if not self.scheduler.pinned:
            assert not any(isinstance(request.error, CapacityError) for request in pending_requests)

    def _create_kv_cache(self):
        rng = self.rng
        global_layers = rng.choice(((0,), (0, 1)))
        sliding_layers, sliding_window = rng.choice((((), 0), ((2,), 20)))
        model_config = ModelConfig(2, 2, 8, MAX_POSITION_EMBEDDINGS, global_layers, sliding_layers, sliding_window, 2)
        args = EngineArgs(
            kv="offload",
            window=rng.choice((0, 5, 40, 128)),
            max_resident_length=rng.choice((1, 150, 256, 400)),
            sparse_prefill=rng.random() < 0.4,
            max_num_batched_tokens=rng.choice((29, 200)),
            prefix_cache=rng.random() < 0.8,
        )
        self.config = replace(EngineConfig.from_args(args, model_config, None, "cpu"), max_num_seqs=rng.choice((2, 8)))
        num_heads = model_config.num_global_heads
        num_blocks = rng.choice((4, 7, 30))
        self.device = ShadowPool(self, model_config.num_cache_heads * rng.choice((28, 45, 200)))
        self.host = ShadowPool(self, num_blocks * PAGES_PER_SKETCH_BLOCK * num_heads, CapacityError("full disk"))
        self.sketches = np.full((num_blocks, num_heads, SKETCH_BLOCK_TOKENS), -1, np.int64)
        self.is_first_block = np.zeros(num_blocks, bool)
        has_disk = rng.random() < 0.6
        device, host = (
            BlockLocation(pool.prefix_cache, pool if has_disk else None) for pool in (self.device, self.host)
        )
        self.kv_cache = OffloadCacheManager(self.config, device, host, num_blocks)

    def _fits_pools(self, request):
        max_tokens = len(self.sketches) * SKETCH_BLOCK_TOKENS
        return request.max_num_computed_tokens <= max_tokens and super()._fits_pools(request)

    def _evict_saved_blocks(self):
        super()._evict_saved_blocks()
        self.host.evict_saved_blocks()
        self.kv_cache.sketch_pool.eviction_callback(len(self.sketches) // self.rng.choice((1, 1, 2)))

    def _execute_model(self, output):
        ops = output.page_ops.offload_ops
        for device_ids, host_ids in ops.uploads:
            self.device.digests[device_ids] = self.host.digests[host_ids]
        self._build_sketches(ops.restored_sketches)
        super()._execute_model(output)
        unverified_digests = set()
        verified_digests = set()
        for scheduled in output.requests:
            self._check_attention_inputs(scheduled)
            if any(other.num_draft_tokens for other in output.requests):
                digests = self._compute_step_digests(scheduled, 0)
                verified_digests.update(digests[: scheduled.end - scheduled.num_draft_tokens])
                unverified_digests.update(digests)
        unverified_digests -= verified_digests
        for device_ids, host_ids in ops.downloads:
            self.host.digests[host_ids] = self.device.digests[device_ids]
            assert not unverified_digests.intersection(self.host.digests[host_ids].ravel().tolist())
        self._build_sketches(ops.new_sketches)
        self.event_counts.update({name: len(tasks) for name, tasks in vars(ops).items()})

    def _build_sketches(self, tasks):
        for sketch_id, host_page_ids, is_first_block in tasks:
            assert host_page_ids.shape[1] == PAGES_PER_SKETCH_BLOCK
            self.sketches[sketch_id] = self.host.read_pages(host_page_ids)
            self.is_first_block[sketch_id] = is_first_block

    def _check_attention_inputs(self, scheduled):
        request = self.requests[scheduled.request_id]
        tables = scheduled.page_tables
        expected = np.array(self._compute_step_digests(scheduled, 0))
        host_digests = self.host.read_pages(tables.offloaded.table)
        assert (np.hstack((host_digests, self.device.read_slots(tables.raw))) == expected).all()
        if len(scheduled.token_ids) == 1 + scheduled.num_draft_tokens and scheduled.start >= request.num_prompt_tokens:
            assert tables.uses_retrieval == (scheduled.end > self.config.offload.max_resident_length)
        if not tables.uses_retrieval:
            return
        # The tokens that a query selects from depend on its position alone, not on batching or on the prefix cache.
        for position in (scheduled.start, scheduled.end - 1):
            assert tables.offloaded.num_tokens == self.config.offload.get_offloaded_length(position, position + 1)
        sketch_ids = tables.offloaded.sketch_ids
        assert np.array_equal(self.sketches[sketch_ids].swapaxes(0, 1).reshape(host_digests.shape), host_digests)
        assert self.is_first_block[sketch_ids].tolist() == [index == 0 for index in range(len(sketch_ids))]
        self.event_counts["retrieval"] += len(sketch_ids) > 0
        self.event_counts["draft_retrieval"] += bool(len(sketch_ids) and scheduled.num_draft_tokens)
        self.event_counts["forked_retrieval"] += bool(len(sketch_ids) and request.parent)
