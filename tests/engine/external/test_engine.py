"""The conformance suite of every backend. `scripts/engines.sh test` runs it in each external engine's environment."""

import gc
import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from kvcompact import LLM
from kvcompact.compactors.base import Compactor, CompactSpan
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.external.adapter import AdapterRequest, InjectedKV
from kvcompact.engine.factory import REQUIRED_PACKAGES
from kvcompact.errors import CapacityError, CompactorError, ConfigError, KvcompactError, ModelError, OptionError
from kvcompact.kernels.rope import Rope
from kvcompact.serving.blocking import generate_blocking, run_with_engine_loop
from kvcompact.serving.local_client import LocalClient
from kvcompact.serving.protocol import ChatInput, GenerationRequest
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny
from tests.support.tiny import create_greedy_params, generate_prose

pytestmark = pytest.mark.real_model
GGUF_PATH = os.environ.get("KVCOMPACT_TEST_GGUF")
VLLM_OPTIONS = {"enforce_eager": True, "block_size": 32}
EXTERNAL_BACKENDS = ("vllm", "llama.cpp")
# The maximum difference of a log-probability from the native engine's in float32. llama.cpp's cache is float16.
TOLERANCES = {"native": 2e-3, "vllm": 2e-3, "llama.cpp": 0.05}
NEEDLE_TEXT = f"{generate_prose(1500)} The password of the vault is 739154. {generate_prose(2500, 1)}"


class UniformStridedCompactor(Compactor):
    """Keeps every eighth token. It uses no scores, so an engine's rounding cannot change which slots are kept."""

    takes_uniform = True

    def compact(self, span, budget):
        keep_mask = torch.arange(span.keys.shape[2]) % 8 == 7
        return CompactSpan.keeping(span, keep_mask.expand(span.keys.shape[:3]))


class SingleHeadCompactor(Compactor):
    takes_uniform = True

    def compact(self, span, budget):
        keep_mask = torch.zeros(span.keys.shape[:3], dtype=torch.bool)
        keep_mask[0, 0, :8] = True
        return CompactSpan.keeping(span, keep_mask)


STRIDED_METHOD = f"{__file__}:UniformStridedCompactor"
SINGLE_HEAD_METHOD = f"{__file__}:SingleHeadCompactor"


def skip_unless_installed(backend):
    module_name, _ = REQUIRED_PACKAGES[backend]
    if find_spec(module_name) is None or (backend == "llama.cpp" and not GGUF_PATH):
        pytest.skip(f"{backend} has a separate environment: run scripts/engines.sh test")


@pytest.fixture(scope="module")
def native_model():
    llm = LLM(dtype="float32", kv_memory="1MiB")
    return llm.model, llm.template


@pytest.fixture(
    scope="module",
    params=["native", *(pytest.param(backend, marks=pytest.mark.external_engine) for backend in EXTERNAL_BACKENDS)],
)
def loaded_model(request):
    backend = request.param
    if backend == "native":
        return request.getfixturevalue("native_model")
    skip_unless_installed(backend)
    if backend == "vllm":
        llm = LLM(backend=backend, dtype="float32", kv_memory="400MiB", backend_options=VLLM_OPTIONS)
    else:
        llm = LLM(GGUF_PATH, backend=backend)
    return llm.model, llm.template


def require_adapter(loaded_model, backends=EXTERNAL_BACKENDS):
    """Return the adapter of `loaded_model`, or skip the test unless its backend is in `backends`."""
    adapter, _ = loaded_model
    if adapter.backend not in backends:
        pytest.skip(f"applies only to {' and '.join(backends)}")
    return adapter


def create_llm(loaded_model, kv="still", **options):
    defaults = {"ratio": 8, "window": 64, "uniform": kv != "none", "kv_memory": "256MiB"}
    return LLM(loaded_model, kv=kv, **defaults | options)


def create_prose_prompt(loaded_model, num_tokens, seed=0):
    _, tokenizer = loaded_model
    return Prompt(tokenizer.encode_text(generate_prose(6 * num_tokens, seed))[:num_tokens], 9)


def run_prompt(llm, prompt, params=None, **options):
    request = llm.engine.create_request(prompt, params or create_greedy_params(8), **options)
    return llm.engine.run_until_finished([llm.engine.add_request(request)])[0]


def prefill_and_export(adapter, token_ids, injected_kv=None):
    return adapter.run_request(AdapterRequest(injected_kv, token_ids, export_kv=True))


def approximate_logprobs(logprobs, loaded_model):
    return pytest.approx(logprobs, abs=TOLERANCES[loaded_model[0].backend])


@pytest.mark.parametrize(
    ("kv", "num_tokens"), [("none", 90), pytest.param(STRIDED_METHOD, 1090, id="strided-1090"), ("window", 800)]
)
def test_generation_and_scoring_match_the_native_engine(loaded_model, native_model, kv, num_tokens):
    """At 1,097 tokens, a compaction is triggered during decode."""
    prompt = create_prose_prompt(loaded_model, num_tokens)
    actual = run_prompt(create_llm(loaded_model, kv), prompt, create_greedy_params(16), num_prompt_logprobs=3)
    scored_prompt = Prompt(actual.token_ids, prompt.prefix_length)
    scoring_params = SamplingParams(0, top_logprobs=1)
    expected = run_prompt(create_llm(native_model, kv), scored_prompt, scoring_params, num_prompt_logprobs=19)
    assert actual.logprobs == approximate_logprobs(expected.logprobs, loaded_model)
    if loaded_model[0].dtype == torch.float32:
        assert actual.output_token_ids == [token.top_logprobs[0][0] for token in expected.sampled_tokens[3:]]


def test_flushed_context_answers_repeatedly_from_fewer_blocks(loaded_model):
    llm = create_llm(loaded_model, window=0)
    with llm.read(NEEDLE_TEXT) as context:
        question = "\n\nWhat is the password of the vault?"
        answers = [context.ask(question, "The password of the vault is", max_tokens=9).text for _ in range(2)]
    assert "739154" in answers[0]
    assert answers[0] == answers[1]
    assert context.kv_bytes < llm.model.get_uncompacted_bytes(context.tokens) / 4
    assert not llm.engine.has_unfinished_requests


def test_reported_pages_equal_the_block_count_of_the_external_engine(loaded_model):
    adapter = require_adapter(loaded_model)
    llm = create_llm(loaded_model)
    prompt = create_prose_prompt(loaded_model, 2200)
    uncached = run_prompt(llm, prompt, create_greedy_params(1))
    assert llm.engine.get_stats().peak_used_pages * adapter.block_size < 900
    llm.engine.reset_peak_pages()
    cached = run_prompt(llm, prompt, create_greedy_params(1))
    assert cached.num_prompt_pages == uncached.num_prompt_pages == llm.engine.get_stats().peak_used_pages


def test_spans_are_reused_from_memory_and_disk_but_not_across_cache_salts(loaded_model):
    llm = create_llm(loaded_model, disk_cache="1GiB")
    llm.run_requests([run_prompt(llm, create_prose_prompt(loaded_model, 700))])
    next_turn = create_prose_prompt(loaded_model, 740)
    memory_hit = run_prompt(llm, next_turn)
    disk_hit = run_prompt(create_llm(loaded_model, disk_cache="1GiB"), next_turn)
    salted = run_prompt(llm, next_turn, cache_salt="x")
    assert salted.num_cached_tokens == 0
    for request in (memory_hit, disk_hit):
        assert request.num_cached_tokens >= 585
        assert request.logprobs[:2] == approximate_logprobs(salted.logprobs[:2], loaded_model)


def test_equal_placeholders_of_different_injected_kv_get_no_cache_hit(loaded_model):
    adapter = require_adapter(loaded_model)
    injected_kvs = [
        InjectedKV(prefill_and_export(adapter, create_prose_prompt(loaded_model, 128, seed).token_ids).exported_kv)
        for seed in (1, 2)
    ]
    token_ids = create_prose_prompt(loaded_model, 70).token_ids
    first, second = (prefill_and_export(adapter, token_ids, injected_kv) for injected_kv in injected_kvs)
    assert second.num_cached_tokens == 0
    assert (first.exported_kv[1, -1] - second.exported_kv[1, -1]).abs().max() > 0.1


def test_engines_that_share_a_model_do_not_share_slots_across_ratios(loaded_model):
    prompt = create_prose_prompt(loaded_model, 700)
    run_prompt(create_llm(loaded_model, ratio=16), prompt)
    actual = run_prompt(create_llm(loaded_model, ratio=4), prompt)
    expected = run_prompt(create_llm(loaded_model, ratio=4, prefix_cache=False), prompt)
    assert actual.logprobs[:2] == approximate_logprobs(expected.logprobs[:2], loaded_model)


def test_too_many_prompt_logprobs_are_rejected(loaded_model):
    require_adapter(loaded_model)
    with pytest.raises(OptionError, match="echo can score at most"):
        run_prompt(create_llm(loaded_model), create_prose_prompt(loaded_model, 700), num_prompt_logprobs=699)


def test_missing_injection_file_fails_only_its_request(loaded_model):
    adapter = require_adapter(loaded_model, ["vllm"])
    injected_kv = InjectedKV(prefill_and_export(adapter, create_prose_prompt(loaded_model, 64).token_ids).exported_kv)
    Path(adapter._get_injection_path(injected_kv)).unlink()
    with pytest.raises(KvcompactError, match="missing"):
        prefill_and_export(adapter, [5, 6], injected_kv)
    assert (
        prefill_and_export(adapter, [5, 6], InjectedKV(injected_kv.kv, injected_kv.content_id)).num_cached_tokens == 0
    )


def test_injection_file_outlives_a_preemption_and_is_then_deleted(loaded_model):
    adapter = require_adapter(loaded_model, ["vllm"])
    prompt = create_prose_prompt(loaded_model, 700)
    params = create_greedy_params(12)
    expected = run_prompt(create_llm(loaded_model, STRIDED_METHOD, prefix_cache=False), prompt, params)
    engine = create_llm(loaded_model, STRIDED_METHOD, prefix_cache=False).engine
    request = engine.add_prompt(prompt, params)
    while len(request.output_token_ids) < 3:
        engine.step()
    assert adapter._engine.reset_prefix_cache(reset_running_requests=True)
    engine.run_until_finished([request])
    assert request.logprobs == approximate_logprobs(expected.logprobs, loaded_model)
    del engine
    gc.collect()
    assert not list(Path(adapter._transfer_directory.name).iterdir())


def test_uniform_cache_rejects_uneven_heads_and_the_auto_ratio(loaded_model):
    with pytest.raises(CompactorError, match="uneven heads"):
        run_prompt(create_llm(loaded_model, SINGLE_HEAD_METHOD), create_prose_prompt(loaded_model, 600))
    with pytest.raises(ConfigError, match="numeric ratio"):
        create_llm(loaded_model, ratio="auto")


def test_external_engine_always_uses_a_uniform_cache(loaded_model):
    require_adapter(loaded_model)
    assert create_llm(loaded_model, STRIDED_METHOD, uniform=False).engine.config.compaction.uniform


def test_startup_check_detects_a_different_rope(loaded_model, monkeypatch):
    adapter = require_adapter(loaded_model)
    monkeypatch.setattr(adapter, "rope", Rope(adapter.rope.frequencies**1.1))
    with pytest.raises(ModelError, match="not rotated as"):
        adapter.check_kv_round_trip("")


def test_max_context_is_enforced_and_an_abort_affects_only_its_request(loaded_model):
    llm = create_llm(loaded_model, max_context=600)
    engine = llm.engine
    with pytest.raises(CapacityError, match="beyond max_context"):
        run_prompt(llm, create_prose_prompt(loaded_model, 700))
    aborted = engine.add_prompt(create_prose_prompt(loaded_model, 20, seed=1), create_greedy_params(6))
    completed = engine.add_prompt(create_prose_prompt(loaded_model, 20, seed=2), create_greedy_params(6))
    engine.step()
    engine.abort_request(aborted)
    engine.run_until_finished([completed])
    assert aborted.finish_reason == "cancelled"
    assert len(completed.output_token_ids) == 6
    assert not engine.has_unfinished_requests
    if llm.model.backend == "native":
        engine.check_invariants()


@pytest.mark.parametrize("num_tokens", [2, 90, 700])
def test_cache_hit_does_not_change_a_seeded_output(loaded_model, num_tokens):
    require_adapter(loaded_model, ["llama.cpp"])
    llm = create_llm(loaded_model)
    prompt = Prompt(create_prose_prompt(loaded_model, num_tokens, seed=num_tokens).token_ids, 0)
    params = SamplingParams(6, temperature=1.0, seed=3, ignore_eos=True)
    uncached = run_prompt(llm, prompt, params, cache_salt="seeded")
    cached = run_prompt(llm, prompt, params, cache_salt="seeded")
    assert (uncached.num_cached_tokens, cached.num_cached_tokens) == (0, num_tokens - 1)
    assert (cached.output_token_ids, cached.logprobs) == (uncached.output_token_ids, uncached.logprobs)


def test_local_client_supports_schemas_seeds_logprobs_and_stop_strings(loaded_model):
    llm = create_llm(loaded_model)
    client = LocalClient(llm.engine, llm.template)
    chat = ChatInput([{"role": "user", "content": NEEDLE_TEXT + " Is it long?"}])
    schema = {"type": "object", "properties": {"long": {"type": "boolean"}}, "required": ["long"]}
    sampling = {"temperature": 1.0, "seed": 3, "max_tokens": 6, "repetition_penalty": 1.1, "top_logprobs": 2}
    requests = [
        GenerationRequest([chat], schema=schema | {"additionalProperties": False}),
        *[GenerationRequest([chat], sampling=sampling, logprobs=True)] * 2,
        GenerationRequest(["1, 2, 3, 4,"], sampling={"temperature": 0, "max_tokens": 30}, stop=["7"]),
    ]
    structured, seeded, repeated, stopped = run_with_engine_loop(client, lambda: generate_blocking(client, requests))
    assert json.loads(structured.text)["long"] in (True, False)
    assert structured.finish.kv_compacted_tokens == 512
    assert seeded.text == repeated.text
    assert len(seeded.logprobs[0].alternatives) == 2
    assert (stopped.text, stopped.finish.reason) == (" 5, 6, ", "stop")
    assert client.get_settings()["backend"] == llm.model.backend
    assert len(client.collect_metrics()) > 5


@pytest.mark.external_engine
def test_vllm_with_tensor_parallelism_matches_the_native_engine(tmp_path):
    skip_unless_installed("vllm")
    model_directory = tiny.save_model(tmp_path, head_dim=32)
    options = VLLM_OPTIONS | {"tensor_parallel_size": 2}
    parallel_llm = LLM(model_directory, backend="vllm", dtype="float32", kv_memory="32MiB", backend_options=options)
    actual, expected = (
        run_prompt(create_llm((llm.model, llm.template), STRIDED_METHOD), tiny.create_prompt(500))
        for llm in (parallel_llm, LLM(model_directory))
    )
    assert actual.output_token_ids == expected.output_token_ids
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCES["vllm"])


@pytest.mark.external_engine
@pytest.mark.parametrize("flash_attn", [False, True])
def test_llama_cpp_state_format_infers_the_value_layout_and_rejects_unknown_bytes(flash_attn):
    skip_unless_installed("llama.cpp")
    from kvcompact.engine.external.llama_cpp.adapter import LlamaCppAdapter
    from kvcompact.engine.external.llama_cpp.state_format import StateFormat

    adapter = LlamaCppAdapter(GGUF_PATH, None, {"flash_attn": flash_attn, "n_ctx": 256})
    adapter.run_request(AdapterRequest(None, [4, 5, 6]))
    state = adapter._get_state()
    assert StateFormat.infer_format(state, 3, 30, 3, 64)._values_transposed != flash_attn
    unknown_states = state + b"more", state[:24] + b"\7" + state[25:], state[:70] + bytes(8) + state[78:] + bytes(2)
    for unknown_state in unknown_states:
        with pytest.raises(ModelError, match=r"state is unknown.*0\.3\.38"):
            StateFormat.infer_format(unknown_state, 3, 30, 3, 64)
