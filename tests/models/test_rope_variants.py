"""Compaction shifts keys correctly in models whose RoPE is absent from some layers, interleaved or reversed."""

import pytest
import torch

from kvcompact import LLM
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.training.frozen_model import AttentionContext, FrozenModelRunner
from kvcompact.worker.reference_queries import REPEAT_INSTRUCTION, compute_reference_queries
from tests.support import tiny

SMOLLM3 = "smollm3, a layer without RoPE"
GLM4 = "glm4, interleaved partial rotary"
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        (SMOLLM3, {"no_rope_layers": [0, 0, 1]}),
        ("granite 4, no RoPE", {}),
        (GLM4, ONE_LAYER),
        ("cohere, interleaved", ONE_LAYER),
        ("nanochat, reversed rotation", ONE_LAYER),
        ("phi3, long RoPE", ONE_LAYER),
    ],
)
def test_keys_with_scaled_positions_match_transformers_at_the_same_positions(family, overrides, int8):
    """Only the last layer has RoPE, so the keys and values before rotation do not depend on any position."""
    module = tiny.build_hf_model(family, **overrides)
    engine = tiny.create_engine(tiny.wrap_model(module), tiny.StridedCompactor(), ratio=1, squeeze=4, int8=int8)
    request = tiny.generate_greedy(engine, tiny.create_prompt(5 + 3 * 32 + 20), 10)
    positions = [*range(5), *(5 + offset / 4 for offset in range(96)), *range(5 + 24, 5 + 24 + 30)]
    expected = tiny.compute_hf_logprobs(module, request.token_ids, positions)[-10:]
    assert request.logprobs == pytest.approx(expected, abs=0.03 if int8 else 2e-4)


def test_reference_queries_of_a_layer_without_rope_are_not_rotated():
    module = tiny.build_hf_model(SMOLLM3)
    model = tiny.wrap_model(module)
    tokenizer = ChatTokenizer(tiny.build_tokenizer())
    header_ids = tokenizer.encode_context("").token_ids
    token_ids = tiny.create_prompt(40).token_ids
    projections = []
    module.model.layers[1].self_attn.q_proj.register_forward_hook(lambda _, __, output: projections.append(output))
    module(torch.tensor([header_ids + token_ids + tokenizer.encode_question(".", REPEAT_INSTRUCTION) + token_ids]))
    span = FrozenModelRunner(model, header_ids).prefill_span(token_ids, AttentionContext())
    references = compute_reference_queries(model, tokenizer, span, token_ids)
    last_query = references.queries[1, 0, references.queries.shape[2] // 2 - 1]
    torch.testing.assert_close(last_query.cpu(), projections[0][0, -1, :16] / 4, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["match", "window"])
@pytest.mark.parametrize("family", [SMOLLM3, GLM4, "cohere2, interleaved, global layers without RoPE"])
def test_untrained_methods_compact_and_give_finite_logprobs(family, method):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    llm = LLM((model, ChatTokenizer(tiny.build_tokenizer())), kv=method, ratio=8, window=0, kv_memory="16MiB")
    with llm.read(tiny.generate_prose(1500)) as context:
        assert context.kv_slots < model.config.get_uncompacted_slots(context.tokens) / 4
        assert torch.tensor(context.ask("Who?", max_tokens=3).logprobs).isfinite().all()
