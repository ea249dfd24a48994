"""Speculative decoding and overlapped scheduling must not change any output."""

import json
import random
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pytest

from kvcompact import LLM
from kvcompact.compactors.registry import load_compactor
from kvcompact.core.sampling import SamplingParams
from kvcompact.core.speculation import PromptLookup
from kvcompact.errors import InputError
from kvcompact.offload.disk_cache import DiskCache
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.tokenization.prompt import Prompt
from kvcompact.worker.sampler import SampledBatch
from tests.support import tiny

OFFLOAD = {"kv": "offload", "max_resident_length": 140, "host_memory": 2**24, "fetch_threshold": 0.01}
SAMPLING_OPTIONS = [
    {"top_logprobs": 3},
    {"temperature": 1, "top_p": 0.9, "seed": 1},
    {"temperature": 0.7, "seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 1.5, "presence_penalty": 1},
]
MODES = {
    "speculation": {"speculation": True, "overlap_scheduling": False},
    "overlap": {"speculation": False, "overlap_scheduling": True},
    "both": {"speculation": True, "overlap_scheduling": True},
}
SERIAL = {"speculation": False, "overlap_scheduling": False}


class ResidueConstraint:
    """Allows the tokens whose residue modulo 3 follows the sum of the output. Like a grammar, it cannot go back."""

    def __init__(self, num_consumed_tokens, total=0, max_total=10**9):
        self._num_consumed_tokens = num_consumed_tokens
        self._total = total
        self._max_total = max_total

    def clone_for_request(self, num_prompt_tokens):
        return ResidueConstraint(num_prompt_tokens, self._total, self._max_total)

    def get_allowed_mask(self, token_ids):
        for token_id in token_ids[self._num_consumed_tokens :]:
            assert token_id % 3 == self._total % 3
            self._total += token_id + 1
        self._num_consumed_tokens = len(token_ids)
        if self._total > self._max_total:
            raise InputError("constraint failed")
        return np.arange(tiny.VOCAB_SIZE) % 3 == self._total % 3


def propose_from_outputs(monkeypatch, requests):
    """Make drafts of the expected continuations of `requests`, in which some tokens are wrong."""
    rng = random.Random(0)

    def propose_draft(lookup, min_probability, max_tokens):
        token_ids = lookup._token_ids
        expected = next(request.token_ids for request in requests if request.token_ids[:8] == token_ids[:8])
        continuation = (expected + [7] * 8)[len(token_ids) :][: max(0, min(max_tokens, rng.choice((0, 3, 8))))]
        draft = [token_id if rng.random() < 0.85 else 7 for token_id in continuation]
        return [token_id for token_id in draft if token_id not in lookup._stop_token_ids]

    monkeypatch.setattr(PromptLookup, "propose_draft", propose_draft)


def assert_same_requests(actual_requests, expected_requests):
    for actual, expected in zip(actual_requests, expected_requests, strict=True):
        assert (actual.token_ids, actual.finish_reason) == (expected.token_ids, expected.finish_reason)
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=5e-4)
        for actual_token, expected_token in zip(actual.sampled_tokens, expected.sampled_tokens, strict=True):
            assert dict(actual_token.top_logprobs) == pytest.approx(dict(expected_token.top_logprobs), abs=5e-4)


def run_workload(engine, prompt_length=120, max_tokens=45):
    requests = [
        engine.create_request(
            tiny.create_prompt(prompt_length - 9 * index, index),
            SamplingParams(max_tokens, ignore_eos=True, **options),
            num_prompt_logprobs=index,
        )
        for index, options in enumerate(SAMPLING_OPTIONS)
    ]
    constraint = ResidueConstraint(20)
    params = SamplingParams(max_tokens, ignore_eos=True)
    requests.append(engine.create_request(tiny.create_prompt(20, 9), params, constraint=constraint))
    engine.run_until_finished(map(engine.add_request, requests))
    engine.check_invariants()
    assert engine.get_stats().num_used_pages == 0
    return requests


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [
        ("llama", "none", {}),
        ("llama", "none", {"num_pages": 66}),
        ("llama", "window", {}),
        ("llama", "still", {"int8": True}),
        ("llama", "offload", OFFLOAD),
        ("gemma3", "still", {}),
        ("gemma3", "offload", OFFLOAD),
        ("qwen3.5, recurrent", "none", {}),
    ],
    ids=["none", "preemption", "window", "still", "offload", "sliding still", "sliding offload", "recurrent"],
)
def test_outputs_equal_those_of_serial_decoding(family, method, options, monkeypatch):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    compactor = tiny.build_still_compactor(model) if method == "still" else None
    if method == "window":
        compactor = load_compactor("window", model, None, False)
    expected = run_workload(tiny.create_engine(model, compactor, **options | SERIAL))
    propose_from_outputs(monkeypatch, expected)
    for mode in MODES.values():
        engine = tiny.create_engine(model, compactor, prefix_cache=True, **options | mode)
        requests = run_workload(engine)
        assert_same_requests(requests, expected)
        stats = engine.get_stats()
        if mode["speculation"] and not model.config.recurrent_layers:
            assert stats.num_draft_tokens > stats.num_accepted_tokens > 20
        else:
            assert stats.num_draft_tokens == 0
        assert any(request.num_preemptions for request in requests) == ("num_pages" in options)


@pytest.mark.parametrize("mode", MODES)
def test_stop_tokens_min_tokens_and_constraint_failures_end_at_the_same_token(model, mode, monkeypatch):
    prompts = [tiny.create_prompt(30, seed) for seed in range(3)]
    free_output = tiny.generate_greedy(tiny.create_engine(model, **SERIAL), prompts[0], 30).output_token_ids

    def run_requests(engine):
        stop_params = SamplingParams(40, min_tokens=6, stop_token_ids=(free_output[3], *range(300, 330)))
        requests = [engine.add_prompt(prompt, stop_params) for prompt in prompts[:2]]
        constraint = ResidueConstraint(30, max_total=4000)
        params = tiny.create_greedy_params(40)
        requests.append(engine.add_request(engine.create_request(prompts[2], params, constraint=constraint)))
        while engine.has_unfinished_requests:
            engine.step()
        engine.check_invariants()
        return requests

    expected = run_requests(tiny.create_engine(model, **SERIAL))
    assert [request.finish_reason for request in expected] == ["stop", "stop", "error"]
    propose_from_outputs(monkeypatch, expected)
    assert_same_requests(run_requests(tiny.create_engine(model, prefix_cache=True, **MODES[mode])), expected)


@pytest.mark.parametrize("options", [{}, OFFLOAD], ids=["none", "offload"])
def test_next_turn_restores_no_rejected_token_from_the_disk(model, options, monkeypatch, tmp_path):
    monkeypatch.setattr("kvcompact.kv_cache.manager.MIN_OFFLOAD_TOKENS", 0)

    def run_two_turns(directory, mode):
        prompt = tiny.create_prompt(270)
        requests = []
        for max_tokens in (50, 6):
            engine = tiny.create_engine(model, disk=DiskCache(tmp_path / directory, 2**30), **options | mode)
            requests.append(tiny.generate_greedy(engine, prompt, max_tokens))
            engine.block_store.flush()
            prompt = Prompt([*requests[-1].token_ids, 5, 6], prompt.prefix_length)
        assert requests[1].num_cached_tokens == 304
        return requests

    expected = run_two_turns("serial", SERIAL)
    propose_from_outputs(monkeypatch, expected[1:])
    assert_same_requests(run_two_turns("speculation", MODES["both"]), expected)


def test_repetitive_output_takes_fewer_steps_by_default(model):
    params = SamplingParams(100, logit_bias={9: 100})
    engine = tiny.create_engine(model, speculation=None)
    request = engine.add_prompt(tiny.create_prompt(20), params)
    events_by_step = []
    while request.is_pending:
        events_by_step.append(engine.step())
    assert [event.sampled_token.token_id for events in events_by_step for event in events] == [9] * 100
    assert len(events_by_step) < 25


def test_overlap_queues_the_next_forward_pass_before_it_reads_tokens(model, monkeypatch):
    calls = []
    for owner, name in ((model, "forward"), (SampledBatch, "read_tokens")):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, call=(name, function): calls.append(call[0]) or call[1](*args))
    engine = tiny.create_engine(model, **MODES["overlap"])
    engine.model_runner.cuda_graphs = None
    calls.clear()
    tiny.generate_greedy(engine, tiny.create_prompt(20), 4)
    first_token = ["forward", "read_tokens"]
    assert calls == [*first_token, "forward", "forward", "read_tokens", "forward", "read_tokens", "read_tokens"]


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_failure_while_tokens_are_unread_loses_no_page_and_no_token(model, error_type, monkeypatch):
    prompts = [tiny.create_prompt(30, seed) for seed in range(2)]
    expected = [tiny.generate_greedy(tiny.create_engine(model, **SERIAL), prompt) for prompt in prompts]
    engine = tiny.create_engine(model, prefix_cache=True, **MODES["overlap"])
    requests = [engine.add_prompt(prompt, tiny.create_greedy_params(12)) for prompt in prompts]
    for _ in range(3):
        engine.step()
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(engine.model_runner, "execute_model", Mock(side_effect=error_type))
        engine.step()
    if error_type is KeyboardInterrupt:
        assert {request.finish_reason for request in requests} == {"cancelled"}
        requests = [engine.add_prompt(prompt, tiny.create_greedy_params(12)) for prompt in prompts]
    assert_same_requests(engine.run_until_finished(requests), expected)
    engine.check_invariants()


def test_json_schema_and_stop_string_give_the_same_reply(model):
    item = {"type": "string", "enum": ["a long repeated value", "a long other value"]}
    schema = {"type": "array", "items": item, "minItems": 6, "maxItems": 6}
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "values", "schema": schema}}}
    options |= {"max_tokens": 150, "temperature": 0.3, "seed": 0}
    loaded_model = model, ChatTokenizer(tiny.build_tokenizer())
    plain, speculative = (LLM(loaded_model, kv_memory="4MiB", speculation=flag) for flag in (False, None))
    expected = plain.chat("List them.", **options)
    assert len(json.loads(expected.text)) == 6
    assert speculative.chat("List them.", **options).tokens == expected.tokens
    stats = speculative.engine.get_stats()
    assert stats.num_draft_tokens > stats.num_accepted_tokens > 0 == plain.engine.get_stats().num_draft_tokens
    stop_options = {"max_tokens": 60, "logit_bias": {9: 100}, "stop": plain.template.decode([9] * 30)}
    assert speculative.generate("a", **stop_options).tokens == plain.generate("a", **stop_options).tokens == [9] * 30
