"""Tests `LLM` and `Context`."""

import json
from dataclasses import replace

import pytest
import torch

from kvcompact import LLM, KvcompactError, Memory
from kvcompact.compactors import Compactor, CompactSpan, choose
from kvcompact.compactors.checkpoint import save_checkpoint
from kvcompact.compactors.registry import build_compactor
from kvcompact.compactors.window import WindowCompactor
from tests.support import tiny

PARAMETERS = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "set_light", "parameters": PARAMETERS, "strict": True}}]
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "light", "schema": PARAMETERS}}


@pytest.fixture(scope="module")
def llm(model_directory, compactor_file):
    return LLM(model_directory, kv="still", compactor=compactor_file, window=0, kv_memory="64MiB")


def test_chat_batch_matches_single_chats(llm):
    messages = [tiny.generate_prose(1500), "Hello"]
    expected = [llm.chat(message, max_tokens=6).tokens for message in messages]
    assert [completion.tokens for completion in llm.chat_batch(messages, max_tokens=6)] == expected


def test_sampling_follows_seed_and_top_p(llm):
    def sample_tokens(**options):
        return llm.generate("the river", max_tokens=12, ignore_eos=True, **options).tokens

    seeded_tokens = sample_tokens(temperature=1, seed=1)
    assert seeded_tokens == sample_tokens(temperature=1, seed=1) != sample_tokens(temperature=1, seed=2)
    assert sample_tokens(temperature=1, top_p=1e-6) == sample_tokens(temperature=1e-30) == sample_tokens()


def test_generation_stops_at_an_eos_token(llm, monkeypatch):
    token_ids = llm.generate("the river", max_tokens=5).tokens
    monkeypatch.setattr(llm.model, "eos_token_ids", frozenset({token_ids[2]}))
    completion = llm.generate("the river", max_tokens=5)
    assert (completion.finish_reason, completion.text) == ("stop", llm.template.decode(token_ids[:2]))


def test_context_frees_its_pages_when_closed_or_garbage_collected(llm):
    with llm.read(tiny.generate_prose(3000)) as context:
        assert llm.engine.get_stats().num_used_pages * llm.engine.page_bytes == context.kv_bytes < context.peak_kv_bytes
    assert llm.engine.get_stats().num_used_pages == 0
    with pytest.raises(KvcompactError, match="not open"):
        context.ask("?")
    llm.read(tiny.generate_prose(3000))
    llm.chat("Hello", max_tokens=1)
    assert llm.engine.get_stats().num_used_pages == 0


@pytest.mark.parametrize("messages", [[], [{"role": "user"}], [{"role": "user", "content": None}], ["hello"]])
def test_malformed_messages_are_rejected(llm, messages):
    with pytest.raises(KvcompactError, match=r"^messages"):
        llm.chat(messages)


def test_path_arguments_expand_the_home_directory(model_directory, compactor_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").symlink_to(model_directory)
    (tmp_path / "still.safetensors").symlink_to(compactor_file)
    llm = LLM("~/model", kv="still", compactor="~/still.safetensors", kv_memory="8MiB")
    assert llm.model.name == str(tmp_path / "model")
    Memory("1k", model="~/model", embedder=None, log="~/log.sqlite").prepare([{"role": "user", "content": "Hi"}])
    assert (tmp_path / "log.sqlite").exists()


def test_stream_yields_the_same_reply_and_allows_other_calls_between_chunks(llm):
    expected = llm.chat("Hello", max_tokens=12)
    chunks = []
    for chunk in llm.chat("Hello", max_tokens=12, stream=True):
        chunks.append(chunk)
        llm.generate("the", max_tokens=3)
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert [token_id for chunk in chunks for token_id in chunk.tokens] == expected.tokens
    assert [chunk.finish_reason for chunk in chunks] == [None] * 12 + ["length"]


def test_abandoned_stream_stops_generating(llm):
    stream = llm.chat_batch(["A", "B"], max_tokens=500, ignore_eos=True, stream=True)
    assert [next(stream).index, next(stream).index] == [0, 1]
    stream.close()
    llm.generate("the", max_tokens=1)
    assert (llm.engine.has_unfinished_requests, llm.engine.get_stats().num_used_pages) == (False, 0)


def test_stop_string_ends_only_its_own_prompt_of_a_batch(llm):
    prompts = ["the river", "a mill"]
    first, second = (llm.generate(prompt, max_tokens=20) for prompt in prompts)
    stop = first.text[8:14]
    stopped, unstopped = llm.generate(prompts, max_tokens=20, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (first.text[:8], "stop")
    assert len(stopped.tokens) == len(stopped.logprobs) < 20
    assert (unstopped.text, unstopped.finish_reason, unstopped.index) == (second.text, "length", 1)
    assert llm.engine.get_stats().num_used_pages == 0


def test_reply_matches_the_response_format(llm):
    assert json.loads(llm.chat("Hello", response_format=RESPONSE_FORMAT).text).keys() == {"on"}


def test_tool_call_is_returned_and_accepted_as_history(llm):
    messages = [{"role": "user", "content": "Light on"}]
    reply = llm.chat(messages, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.tool_calls
    assert (reply.finish_reason, call.name, json.loads(call.arguments).keys()) == ("tool_calls", "set_light", {"on"})
    messages += [reply.message | {"content": None}, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    assert llm.chat(messages, tools=TOOLS, max_tokens=1).prompt_tokens > reply.prompt_tokens + len(reply.tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"max_token": 1},
        {"max_tokens": "1"},
        {"stop": [1]},
        {"tools": [len]},
        {"response_format": PARAMETERS},
        {"tool_choice": "required"},
    ],
)
def test_invalid_option_is_named_before_a_stream_starts(llm, options):
    with pytest.raises(KvcompactError, match=f"^{next(iter(options))}"):
        llm.chat("Hello", stream=True, **options)


class KeyScoreCompactor(Compactor):
    def __init__(self, shape):
        super().__init__(shape)
        self.weight = torch.nn.Parameter(torch.ones(shape.head_dim))

    def compact(self, span, budget):
        return CompactSpan.keeping(span, choose((span.keys.float() @ self.weight).flatten(0, 1), budget.slots))


def test_method_class_loads_the_weights_that_were_trained_under_its_file_name(llm, tmp_path):
    weights = {"weight": -build_compactor(f"{__file__}:KeyScoreCompactor", llm.model).weight.detach()}
    checkpoint = replace(tiny.create_checkpoint(llm.model), method="test_api.KeyScoreCompactor", weights=weights)
    save_checkpoint(tmp_path / "weights", checkpoint)
    options = {"compactor": tmp_path / "weights", "kv_memory": "8MiB", "disk_cache": "1MiB"}
    compactor = LLM((llm.model, llm.template), kv=KeyScoreCompactor, **options).engine.compactor
    assert type(compactor) is KeyScoreCompactor
    assert compactor.weight.equal(weights["weight"])


def test_method_class_needs_no_source_file_except_for_the_disk_cache(llm):
    def compact(self, span, budget):
        return CompactSpan.keeping(span, choose(span.keys.norm(dim=-1).flatten(0, 1), budget.slots))

    notebook_class = type("KeyNorm", (Compactor,), {"compact": compact, "__module__": "notebook"})
    shared_model = (llm.model, llm.template)
    compacted_slots, full_slots = (
        LLM(shared_model, kv=kv, window=0, kv_memory="8MiB").read(tiny.generate_prose(2000)).kv_slots
        for kv in (notebook_class, "none")
    )
    assert compacted_slots < full_slots / 4
    assert LLM(shared_model, kv=WindowCompactor, kv_memory="8MiB").kv == "window"
    with pytest.raises(KvcompactError, match=r"top level of a \.py file"):
        LLM(shared_model, kv=notebook_class, disk_cache="1MiB")
    with pytest.raises(KvcompactError, match="kv must be a method's name or a subclass"):
        LLM(shared_model, kv=dict)


def test_context_question_takes_stop_strings_schemas_and_streaming(llm):
    text = tiny.generate_prose(1000)
    with llm.read(text) as context:
        expected = context.ask("?", max_tokens=12).text
        assert context.ask("?", max_tokens=12, stop=expected[5:]).text == expected[:5]
        assert json.loads(context.ask("?", response_format=RESPONSE_FORMAT).text).keys() == {"on"}
        started_stream, unstarted_stream = (context.ask("?", ignore_eos=True, stream=True) for _ in range(2))
        next(started_stream)
    for stream, message in ((started_stream, "aborted"), (unstarted_stream, "not open")):
        with pytest.raises(KvcompactError, match=message):
            next(stream)
    stream = llm.read(text).ask("?", max_tokens=12, stream=True)
    assert "".join(chunk.text for chunk in stream) == expected


def test_reply_continues_the_final_message(llm):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "The river"}]
    expected = llm.generate("<|start|>user\nHello<|end|>\n<|start|>assistant\nThe river", max_tokens=5)
    reply = llm.chat(messages, continue_final_message=True, max_tokens=5)
    assert (reply.prompt_tokens, reply.tokens) == (expected.prompt_tokens, expected.tokens)
