"""The `snapkv`, `int8` and `int4` methods."""

import pytest
import torch
from torch.nn import functional

from kvcompact import LLM
from kvcompact.compactors.quantized import round_to_int4
from kvcompact.compactors.snapkv import SnapKVCompactor
from tests.support import tiny


@pytest.mark.parametrize("family", ["llama", "granite", "smollm3, a layer without RoPE"])
def test_snapkv_keeps_the_tokens_that_the_last_queries_of_transformers_attend_to(tokenizer, monkeypatch, family):
    module = tiny.build_hf_model(family)
    results = []
    compact = SnapKVCompactor.compact
    monkeypatch.setattr(
        SnapKVCompactor, "compact", lambda *arguments: results.append(compact(*arguments)) or results[-1]
    )
    text = tiny.generate_prose(1500)
    context = LLM((tiny.wrap_model(module), tokenizer), kv="snapkv", ratio=4, window=0).read(text)
    (slots,) = results

    prompt = tokenizer.encode_context(text)
    with torch.no_grad():
        attentions = torch.cat(module(torch.tensor([prompt.token_ids]), output_attentions=True).attentions)
    weights = attentions[:, :, -64:, prompt.prefix_length : -64].mean(2).unflatten(1, (2, 2)).mean(2).flatten(0, 1)
    num_scored_tokens = weights.shape[1]
    num_kept_tokens = (num_scored_tokens + 64) // 4
    top_indices = functional.avg_pool1d(weights, 5, 1, 2).topk(num_kept_tokens - 64).indices.sort().values
    expected = [[*indices, *range(num_scored_tokens, num_scored_tokens + 64)] for indices in top_indices.tolist()]
    assert slots.positions.view(len(weights), -1).tolist() == expected
    assert context.kv_slots == len(weights) * (prompt.prefix_length + num_kept_tokens)


@pytest.mark.parametrize("kv", ["snapkv", "int8", "int4"])
@pytest.mark.parametrize("text", ["", "a", "The river rose before dawn."])
def test_baseline_reads_a_short_context(model, tokenizer, kv, text):
    with LLM((model, tokenizer), kv=kv, window=0).read(text) as context:
        assert context.ask("?", max_tokens=2).tokens


def test_int8_frees_pages_during_a_chat(model, tokenizer):
    prompt = tiny.create_prompt(900)
    full, quantized = (
        tiny.generate_greedy(LLM((model, tokenizer), kv=kv, window=0).engine, prompt, 1) for kv in ("none", "int8")
    )
    assert quantized.kv_bytes < 0.6 * full.kv_bytes
    assert quantized.logprobs == pytest.approx(full.logprobs, abs=0.05)


def test_int4_has_sixteen_levels_in_each_group():
    values = torch.randn(3, 70, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [10], [100]])
    rounded = round_to_int4(values, dim=1)
    for group, rounded_group in zip(values.split(32, 1), rounded.split(32, 1), strict=True):
        assert all(len(row.unique()) <= 16 for row in rounded_group)
        assert ((rounded_group - group).abs().amax(1) <= (group.amax(1) - group.amin(1)) / 29.9).all()
