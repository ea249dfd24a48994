"""Compacted slots that are stored in int8."""

import pytest
import torch

from kvcompact.offload.disk_cache import DiskCache
from tests.support import tiny


def compute_continuation_logprobs(engine, context):
    token_ids = tiny.create_prompt(30, 7).token_ids
    request = engine.add_continuation(context, token_ids, tiny.create_greedy_params(3), 29)
    engine.run_until_finished([request])
    return torch.tensor(request.logprobs[:29])


@pytest.mark.parametrize("prefix_length", [5, 16, 37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_stores_same_slots_in_fewer_bytes(prefix_length, dtype):
    model = tiny.wrap_model(tiny.build_hf_model().to(dtype))
    prompt = tiny.create_prompt(900, prefix_length=prefix_length)
    float_engine = tiny.create_engine(model, tiny.StridedCompactor(3), ratio=2, window=0, span_size=64)
    int8_engine = tiny.create_engine(model, tiny.StridedCompactor(3), ratio=2, window=0, span_size=64, int8=True)
    float_context = tiny.prefill_context(float_engine, prompt)
    int8_context = tiny.prefill_context(int8_engine, prompt)
    float_logprobs = compute_continuation_logprobs(float_engine, float_context)
    int8_logprobs = compute_continuation_logprobs(int8_engine, int8_context)
    assert 0 < (float_logprobs - int8_logprobs).abs().mean() < (0.02 if dtype == torch.float32 else 0.05)
    assert int8_engine.count_slots(int8_context) == float_engine.count_slots(float_context)
    assert int8_context.kv_bytes < 0.75 * float_context.kv_bytes
    int8_engine.check_invariants()


def test_int8_spans_are_restored_from_disk_cache(model, tmp_path):
    def create_engine():
        return tiny.create_engine(model, tiny.build_still_compactor(model), disk=DiskCache(tmp_path, 2**24), int8=True)

    cold_engine = create_engine()
    cold_request = tiny.generate_greedy(cold_engine, tiny.create_prompt(400), 60)
    cold_engine.block_store.flush()
    warm_request = tiny.generate_greedy(create_engine(), tiny.create_prompt(400), 60)
    assert warm_request.num_cached_tokens > 350
    assert warm_request.logprobs == pytest.approx(cold_request.logprobs, abs=1e-3)
