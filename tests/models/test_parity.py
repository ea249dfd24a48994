"""Without compaction, the engine's outputs match those of transformers."""

import pytest
import torch

from kvcompact.core.sampling import SamplingParams
from kvcompact.worker import model_runner
from tests.models.assertions import assert_logprobs_match
from tests.support import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_mixed_batches_with_chunked_prefill_match_transformers(family):
    module = tiny.build_hf_model(family)
    engine = tiny.create_engine(tiny.wrap_model(module), max_num_batched_tokens=37)
    requests = [
        engine.add_prompt(tiny.create_prompt(length, seed=length), tiny.create_greedy_params(20), length - 1)
        for length in (150, 1, 33, 70)
    ]
    for request in engine.run_until_finished(requests):
        assert len(request.logprobs) == len(request.token_ids) - 1
        assert_logprobs_match(module, request)
        with torch.no_grad():
            logits = module(torch.tensor([request.token_ids])).logits[0, request.num_prompt_tokens - 1 : -1]
        assert request.output_token_ids == logits.argmax(-1).tolist()
    assert engine.get_stats().num_used_pages == 0


@pytest.mark.parametrize("family", [*tiny.REPRESENTATIVE_FAMILIES, *tiny.ALL_SLIDING_FAMILIES])
def test_continuations_of_a_shared_context_match_transformers(family):
    module = tiny.build_hf_model(family)
    engine = tiny.create_engine(tiny.wrap_model(module))
    context = tiny.prefill_context(engine, tiny.create_prompt(75))
    questions = [tiny.create_prompt(length, seed=length).token_ids for length in (1, 9, 30)]
    requests = [engine.add_continuation(context, question, tiny.create_greedy_params(8)) for question in questions]
    for request in engine.run_until_finished(requests):
        assert_logprobs_match(module, request)


@pytest.mark.parametrize(
    "family", ["llama", "gemma2, soft caps", "gpt-oss, sinks", "phi3, partial rotary", "gemma4, shared KV"]
)
def test_triton_backend_matches_default_backend_with_compaction(family, monkeypatch):
    pytest.importorskip("triton")
    from kvcompact.attention.cuda.backend import TritonBackend

    model = tiny.wrap_model(tiny.build_hf_model(family))
    compactor = tiny.build_still_compactor(model)
    expected = tiny.generate_greedy(tiny.create_engine(model, compactor), tiny.create_prompt(82), 5)
    monkeypatch.setattr(model_runner, "create_attention_backend", TritonBackend)
    engine = tiny.create_engine(model, compactor)
    request = tiny.generate_greedy(engine, tiny.create_prompt(82), 5)
    assert engine.compaction_seconds > 0
    assert request.output_token_ids == expected.output_token_ids
    assert request.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_approximates_float32_with_half_the_page_bytes(dtype, model):
    def compute_prompt_logprobs(engine):
        (request,) = engine.run_until_finished([engine.add_prompt(tiny.create_prompt(120), SamplingParams(0), 119)])
        return torch.tensor(request.logprobs)

    half_model = tiny.wrap_model(tiny.build_hf_model().to(dtype))
    float32_engine = tiny.create_engine(model, tiny.StridedCompactor(), ratio=1)
    half_engine = tiny.create_engine(half_model, tiny.StridedCompactor(), ratio=1)
    assert (compute_prompt_logprobs(float32_engine) - compute_prompt_logprobs(half_engine)).abs().mean() < 0.05
    assert half_engine.page_bytes < 0.52 * float32_engine.page_bytes


def test_kv_is_stored_once_per_kv_head(model):
    assert tiny.prefill_context(tiny.create_engine(model), tiny.create_prompt(160)).num_prompt_pages == 2 * 2 * 10


def test_sliding_layers_store_only_their_window():
    engine = tiny.create_engine(tiny.wrap_model(tiny.build_hf_model("mistral, sliding")), max_num_batched_tokens=16)
    assert engine.count_slots(tiny.prefill_context(engine, tiny.create_prompt(800))) == 4 * 23
    assert engine.get_stats().peak_used_pages <= 4 * 4
