"""Tests saving and restoring the dense KV state of an external engine's request."""

import torch

from kvcompact.engine.external.kv_state import DenseKVState, restore_kv_state, save_kv_state
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.compaction_schedule import create_schedule
from kvcompact.offload.block_store import BlockStore
from tests.support.engine_config import create_config


def test_restore_never_pairs_a_raw_tail_with_part_of_its_interval():
    schedule = create_schedule(create_config(ratio=4, window=16, span_size=32, compaction_interval=64).compaction, 4)
    num_tokens = 4 + 64 + 16
    spans = list(schedule.iter_ready_spans(num_tokens))
    kv_state = DenseKVState(num_tokens, raw_kv=torch.randn(2, 1, 1, num_tokens, 8))
    for span in spans:
        kv_state = kv_state.replace_span(span, torch.randn(2, 1, 1, 8, 8))
    hasher = BlockHasher(b"", list(range(100)), schedule.num_prefix_tokens)
    store = BlockStore(None, host_capacity_bytes=2**20)
    save_kv_state(store, hasher, kv_state)
    assert restore_kv_state(store, hasher, spans, num_tokens).spans == tuple(spans)
    del store._host_blocks[hasher.hash_compacted_block(spans[1].end)]
    assert restore_kv_state(store, hasher, spans, num_tokens).num_computed_tokens == 0
