"""Decoder layers under `torch.compile`, around the attention operator."""

import pytest
import torch
from torch._dynamo.utils import counters

from kvcompact import LLM
from tests.support import tiny

# One family per layer structure. The value is the number of layer types, which are compiled separately.
TRACED_FAMILIES = {
    "llama": 1,
    "qwen3": 1,
    "phi3, partial rotary": 1,
    "gemma2, soft caps": 2,
    "gemma3": 2,
    "qwen3.5, recurrent": 1,
}


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    counters.clear()


def run_mixed_batches(model):
    """Return the log-probabilities of requests whose steps have 1 to 64 tokens, and compact several spans at once."""
    engine = tiny.create_engine(
        model, tiny.build_still_compactor(model), max_num_batched_tokens=64, compaction_interval=64
    )
    lengths = ((150, 6), (1, 9), (16, 3), (33, 12))
    requests = engine.run_until_finished(
        engine.add_prompt(tiny.create_prompt(length, seed=length), tiny.create_greedy_params(max_tokens))
        for length, max_tokens in lengths
    )
    assert engine.compaction_seconds > 0
    return [logprob for request in requests for logprob in request.logprobs]


def assert_compiles_once(module, num_layer_types):
    expected = run_mixed_batches(tiny.wrap_model(module))
    model = tiny.wrap_model(module)
    model.optimize_layers(compile=True)
    # A layer type has one graph for a single token, and one for all other token counts.
    assert 2 <= counters["stats"]["unique_graphs"] <= 2 * num_layer_types
    assert not counters["graph_break"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run_mixed_batches(model) == pytest.approx(expected, abs=2e-4)
    return model


@pytest.mark.parametrize("family", TRACED_FAMILIES)
def test_layers_trace_without_graph_breaks_or_recompilation(family, monkeypatch):
    if not torch.cuda.is_available():
        # Tracing and guards are the same for every backend, and generating C++ takes ten seconds per family.
        monkeypatch.setattr("kvcompact.models.transformers_adapter.can_pack", lambda *_: False)  # Merge as CUDA does.
        monkeypatch.setattr("kvcompact.models.linear.can_pack", lambda *_: False)
        compile_function = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda *args, **kwargs: compile_function(*args, **kwargs, backend="aot_eager")
        )
    assert_compiles_once(tiny.build_hf_model(family), TRACED_FAMILIES[family])


def test_generated_code_matches_eager_and_propagates_gradients():
    model = assert_compiles_once(tiny.build_hf_model(num_hidden_layers=4), 1)
    gain = torch.ones((), device=model.device, requires_grad=True)
    token_ids = torch.arange(5, device=model.device)
    logits = model.forward(token_ids, token_ids, lambda layer: gain * layer.queries.transpose(0, 1), token_ids)
    logits.square().sum().backward()
    assert gain.grad.abs() > 0


def test_compiler_failure_falls_back_to_eager_layers(model_directory, monkeypatch, caplog):
    def raise_compiler_error(*args, **kwargs):
        raise RuntimeError("no working C++ compiler")

    expected = LLM(model_directory, kv_memory="4MiB", compile=False).chat("Hello", max_tokens=5)
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: raise_compiler_error)
    reply = LLM(model_directory, kv_memory="4MiB", compile=True).chat("Hello", max_tokens=5)
    assert reply == expected
    assert "no working C++ compiler" in caplog.text
