"""The `match` method and its reference queries."""

import pytest
import torch

from kvcompact import LLM
from kvcompact.compactors import Budget, SpanKV
from kvcompact.compactors.registry import load_compactor
from kvcompact.training.frozen_model import AttentionContext, FrozenModelRunner
from kvcompact.worker.reference_queries import REPEAT_INSTRUCTION, compute_reference_queries
from tests.support import tiny

TEXT = tiny.generate_prose(2400)


@pytest.mark.parametrize("family", ["llama", "gemma2, soft caps", "gpt-oss, sinks", "phi3, partial rotary"])
def test_fitted_slots_have_lower_attention_error_than_unfitted_slots(family, tokenizer):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    token_ids = tokenizer.encode_text(TEXT)[:96]
    runner = FrozenModelRunner(model, tokenizer.encode_context("").token_ids)
    span = runner.prefill_span(token_ids, AttentionContext())
    references = compute_reference_queries(model, tokenizer, span, token_ids)
    budget = Budget(span.keys.shape[:3].numel() // 4)
    slots = load_compactor("match", model).compact(SpanKV(span.keys, span.values, references=references), budget)
    head_mask = slots.heads == 0
    kept_indices = slots.positions[head_mask].long()
    logits = references.queries[0, 0] @ model.rope.move(span.keys[0, 0], torch.arange(96)).T

    def compute_errors(bias, values):
        kept_logits = logits[:, kept_indices] + bias
        mass_error = kept_logits.logsumexp(1) - logits.logsumexp(1)
        output_error = kept_logits.softmax(1) @ values - logits.softmax(1) @ span.values[0, 0]
        return torch.stack((mass_error.abs().mean(), output_error.abs().mean()))

    fitted_errors = compute_errors(slots.bias[head_mask], slots.values[head_mask])
    assert (fitted_errors < compute_errors(0, span.values[0, 0, kept_indices])).all()


def test_reference_queries_equal_hf_queries_on_repeated_span(model, tokenizer):
    header_ids = tokenizer.encode_context("").token_ids
    span_ids = tokenizer.encode_text(TEXT)[:40]
    input_ids = header_ids + span_ids + tokenizer.encode_question(".", REPEAT_INSTRUCTION) + span_ids
    hf_model = tiny.build_hf_model()
    hf_queries = []
    hf_model.model.layers[1].self_attn.q_proj.register_forward_hook(
        lambda _module, _inputs, output: hf_queries.append(output[0, -1, :16])
    )
    hf_model(torch.tensor([input_ids]))
    span = FrozenModelRunner(model, header_ids).prefill_span(span_ids, AttentionContext())
    queries = compute_reference_queries(model, tokenizer, span, span_ids).queries
    last_query = queries[1, 0, queries.shape[2] // 2 - 1]
    unrotated_query = model.rope.move(last_query, torch.tensor(len(header_ids) + 1 - len(input_ids)))
    torch.testing.assert_close(unrotated_query.cpu(), hf_queries[0] / 4, atol=1e-4, rtol=0)


@pytest.mark.parametrize("uniform", [False, True])
def test_match_compacts_without_training_and_counts_reference_tokens(model, tokenizer, uniform):
    llm = LLM((model, tokenizer), kv="match", ratio=8, window=0, uniform=uniform)
    with llm.read(TEXT) as context:
        assert context.kv_slots < 4 * context.tokens / 7
        assert llm.engine.num_reference_tokens > context.tokens
    request = tiny.prefill_context(llm.engine, tokenizer.encode_context(TEXT))
    _, slot_counts = llm.engine.get_compacted_counts(request)
    assert (len(set(slot_counts)) == 1) is uniform
