"""Each family's published chat template: what it renders is parsed back, is allowed by the grammar, and is complete."""

import json
import random
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest

from kvcompact import LLM
from kvcompact.core.sampling import SampledToken
from kvcompact.messages import Message
from kvcompact.offload.block_store import BlockStore
from kvcompact.offload.disk_cache import DiskCache, get_default_cache_directory
from kvcompact.serving import conversation_dates
from kvcompact.serving.local_client import LocalClient
from kvcompact.serving.protocol import ChatInput, ChoiceDelta, GenerationRequest, Tool
from kvcompact.tokenization.chat import ChatTokenizer, get_common_prefix_length
from tests.support import tiny
from tests.support.conversations import make_assistant_message, make_tool_result, make_user_message
from tests.support.published_templates import build_published_tokenizer


class Family(NamedTuple):
    eos_token: str
    has_reasoning: bool = False  # The template renders the reasoning before a call.
    has_call_text: bool = True  # The template renders text before a call, in the same turn.
    num_calls: int = 2  # The calls in one turn.
    other_eos_token: str | None = None


FAMILIES = {
    "Apertus-8B-Instruct": Family("<|assistant_end|>", other_eos_token="<|tools_suffix|>"),
    "ByteDance-Seed-OSS": Family("<seed:eos>", has_reasoning=True),
    "Cohere2MoE": Family("<|END_OF_TURN_TOKEN|>", has_reasoning=True, has_call_text=False),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": Family("<|END_OF_TURN_TOKEN|>", True, has_call_text=False),
    "GLM-4.6": Family("<|observation|>", has_reasoning=True),
    "GLM-4.7-Flash": Family("<|observation|>", has_reasoning=True),
    "HuggingFaceTB-SmolLM3-3B": Family("<|im_end|>"),
    "Mistral-Small-3.2-24B-Instruct-2506": Family("</s>", has_call_text=False),
    "NVIDIA-Nemotron-Nano-v2": Family("<SPECIAL_12>"),
    "Qwen-Qwen2.5-7B-Instruct": Family("<|im_end|>"),
    "Qwen-Qwen3-0.6B": Family("<|im_end|>", has_reasoning=True),
    "Qwen3-Coder": Family("<|im_end|>"),
    "Qwen3.5-4B": Family("<|im_end|>", has_reasoning=True),
    "google-gemma-2-2b-it": Family("<end_of_turn>"),
    "google-gemma-4-31B-it": Family("<turn|>", has_reasoning=True, has_call_text=False),
    "ibm-granite-granite-3.3-2B-Instruct": Family("<|end_of_text|>"),
    "ibm-granite-granite-4.0": Family("<|end_of_text|>"),
    "meta-llama-Llama-3.1-8B-Instruct": Family("<|eot_id|>", has_call_text=False, num_calls=1),
    "meta-llama-Llama-3.2-3B-Instruct": Family("<|eot_id|>", has_call_text=False, num_calls=1),
    "microsoft-Phi-3.5-mini-instruct": Family("<|end|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family("</s>", has_reasoning=True),
    "mistralai-Mistral-Nemo-Instruct-2407": Family("</s>", has_call_text=False),
    "openai-gpt-oss-120b": Family("<|return|>", has_reasoning=True, has_call_text=False, num_calls=1),
    "unsloth-mistral-Devstral-Small-2507": Family("</s>"),
}
ROW_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "additionalProperties": False}
PROPERTIES = {
    "body": {"type": "string", "description": "The text."},
    "code": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 3},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "force": {"type": "boolean"},
    "mode": {"type": "string", "enum": ["add", "set"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}, "maxItems": 2},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["body", "count"], "$defs": {"row": ROW_SCHEMA}}
TOOLS = [Tool("write", "Writes.", PARAMETERS), Tool("write_all", "Writes all.")]
STRICT_TOOLS = [replace(tool, strict=True) for tool in TOOLS]
ARGUMENTS = {
    "body": ' a "b" {c}\\\n</tool_call> é🙂\n',
    "code": "42",
    "count": 7,
    "force": True,
    "mode": "set",
    "note": None,
    "rows": [{"key": "1"}, {}],
}
CALLS = [("write", ARGUMENTS), ("write_all", {})]
QUESTION = make_user_message("Go. /no_think")  # Only Nemotron's template reads this switch in a user message.
REASONING = "First.\n\nThen."
TEXT = "I will <do> it."


class Harness:
    """Renders conversations and parses scripted replies, through the `LocalClient` of a tiny model."""

    def __init__(self, module, template_name):
        self.template_name = template_name
        self.family = FAMILIES[template_name]
        self.tokenizer = build_published_tokenizer(template_name, self.family.eos_token)
        eos_tokens = [self.family.eos_token, self.family.other_eos_token or self.family.eos_token]
        model = tiny.wrap_model(module)
        model.eos_token_ids = self.tokenizer.convert_tokens_to_ids(eos_tokens)
        self.llm = LLM((model, ChatTokenizer(self.tokenizer)), kv_memory="32MiB")
        self.client = LocalClient(self.llm.engine, self.llm.template)

    def create_processor(self, messages=(QUESTION,), tools=TOOLS, schema=None, stream=True, store=True, **options):
        variables = {"enable_thinking": self.family.has_reasoning}
        chat_input = ChatInput(messages, tools, tools, chat_template_kwargs=variables, **options)
        request = GenerationRequest([chat_input], sampling={"max_tokens": 9}, schema=schema, stream=stream, store=store)
        return self.client.create_output_processors(request)[0]

    def render_prompt(self, messages, **options):
        return self.tokenizer.decode(self.create_processor(messages, **options).engine_request.token_ids)

    def render_reply(self, *later_messages, **options):
        """Return the token ids that the template writes for the first of `later_messages`, and a stop token."""
        request = self.create_processor().engine_request
        history_ids = self.create_processor([QUESTION, *later_messages], **options).engine_request.token_ids
        reply_ids = history_ids[get_common_prefix_length(request.token_ids, history_ids) :]
        reply_ids.append(self.tokenizer.eos_token_id)
        length = next(index for index, token_id in enumerate(reply_ids) if token_id in request.stop_token_ids)
        return reply_ids[: length + 1]

    def render_calls(self, calls):
        """Return the token ids of a reply with `calls`, and the reasoning, text and calls that they contain."""
        family = self.family
        reasoning = REASONING if family.has_reasoning else ""
        text = TEXT if family.has_call_text else ""
        calls = calls[: family.num_calls]
        records = [build_call(f"call_{index}", name, json.dumps(value)) for index, (name, value) in enumerate(calls)]
        message = make_assistant_message(text, tool_calls=records, reasoning_content=reasoning)
        results = [make_tool_result(record["id"], "Done.") for record in records]
        return self.render_reply(message, *results), (reasoning, text, calls)

    def is_allowed(self, reply_ids, **options):
        request = self.create_processor(**options).engine_request
        token_ids = request.token_ids + reply_ids
        return all(
            request.constraint.get_allowed_mask(token_ids[:index])[token_ids[index]]
            for index in range(len(request.token_ids), len(token_ids))
        )


def build_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def join_deltas(deltas):
    reply = ChoiceDelta(0)
    for delta in deltas:
        reply.extend(delta)
    return reply.reasoning, reply.text, [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def process_tokens(processor, token_ids):
    return [
        processor.process_tokens([SampledToken(token_id, 0.0)], is_final=index == len(token_ids))
        for index, token_id in enumerate(token_ids, 1)
    ]


@pytest.fixture(scope="module")
def module():
    return tiny.build_hf_model(vocab_size=tiny.VOCAB_SIZE + 64, max_position_embeddings=16_384)


@pytest.fixture(scope="module", params=FAMILIES)
def harness(request, module):
    return Harness(module, request.param)


@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS], ids=["auto", "strict"])
@pytest.mark.parametrize("stream", [False, True])
def test_rendered_calls_are_parsed_back_from_tokens(harness, tools, stream):
    reply_ids, expected = harness.render_calls(CALLS)
    deltas = process_tokens(harness.create_processor(tools=tools, stream=stream), reply_ids)
    assert join_deltas(deltas) == expected
    assert deltas[-1].finish.reason == "tool_calls"
    assert any(delta.arguments.strip() == "b" for delta in deltas) == stream


def test_rendered_calls_are_parsed_back_at_every_split(harness):
    reply_ids, expected = harness.render_calls(CALLS)
    text = harness.tokenizer.decode(reply_ids[:-1])
    variables = {"enable_thinking": harness.family.has_reasoning}
    rendered = harness.client._render_input(ChatInput([QUESTION], TOOLS, TOOLS, chat_template_kwargs=variables), None)
    for chunks in [list(text), *([text[:index], text[index:]] for index in range(len(text) + 1))]:
        parser = rendered.create_parser(is_streamed=True)
        deltas = [delta for chunk in chunks for delta in parser.parse_text(chunk)]
        assert join_deltas([*deltas, *parser.parse_text("", is_final=True)]) == expected, chunks


def test_grammar_allows_rendered_calls_only_if_they_match_the_schema(harness):
    # Seed-OSS renders lists, and several templates render null, as Python literals. The grammar requires JSON.
    arguments = ARGUMENTS | {"note": "x"} | ({"rows": []} if "Seed" in harness.template_name else {})
    reply_ids, _ = harness.render_calls([("write", arguments), CALLS[1]])
    assert harness.is_allowed(reply_ids, tools=STRICT_TOOLS)
    for change in ({"count": 10}, {"code": "4x"}, {"code": "1234"}, {"mode": "cut"}, {"rows": [{"other": "1"}]}):
        assert not harness.is_allowed(harness.render_calls([("write", arguments | change)])[0], tools=STRICT_TOOLS)
    assert not harness.is_allowed(harness.render_calls([("write", {"body": "a"})])[0], tools=STRICT_TOOLS)


def test_random_tokens_under_the_grammar_are_parsed_to_valid_output(harness):
    properties = {
        "code": {"type": "string", "pattern": "^[0-9/]{2}$"},
        "day": {"type": "string", "format": "date"},
        "rows": {"type": "array", "items": {"enum": [1, "a", None]}, "minItems": 1, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    tools = [Tool("write", "", schema, strict=True)]
    rng = random.Random(0)
    for options in [{"tools": tools, "requires_tool_call": True}, {"tools": (), "schema": schema}] * 2:
        processor = harness.create_processor(parallel_tool_calls=False, **options)
        request = processor.engine_request
        token_ids = list(request.token_ids)
        deltas = []
        while not processor.is_stopped and not (deltas and token_ids[-1] in request.stop_token_ids):
            allowed_ids = np.flatnonzero(request.constraint.get_allowed_mask(token_ids)).tolist()
            added_ids = [token_id for token_id in allowed_ids if token_id in harness.tokenizer.added_tokens_decoder]
            token_ids.append(rng.choice(added_ids if added_ids and rng.random() < 0.3 else allowed_ids))
            deltas.append(processor.process_tokens([SampledToken(token_ids[-1], 0.0)], is_final=False))
        _, text, calls = join_deltas([*deltas, processor.process_tokens([], is_final=True)])
        (value,) = [arguments for _, arguments in calls] if options["tools"] else [json.loads(text)]
        assert value.keys() == properties.keys()
        assert len(value["code"]) == 2
        assert len(value["day"]) == 10
        assert value["rows"] and set(value["rows"]) <= {1, "a", None}


def test_rendered_answer_is_parsed_back_and_is_allowed_under_a_schema(harness):
    answer = '{"key": "a"}'
    reasoning = REASONING if harness.family.has_reasoning else ""
    if "gemma-4" in harness.template_name or "r7b" in harness.template_name:
        reasoning = ""  # These templates render reasoning only before a call.
    reply_ids = harness.render_reply(prefill=Message("assistant", answer, reasoning=reasoning))
    if "Cohere" in harness.template_name:  # A prefill ends before the marker that closes the text.
        reply_ids[-1:-1] = harness.tokenizer.encode(
            harness.client._renderer.response_format.reasoning_format.text_markers[1]
        )
    assert join_deltas(process_tokens(harness.create_processor(), reply_ids)) == (reasoning, answer, [])
    assert harness.is_allowed(reply_ids, tools=(), schema=ROW_SCHEMA)


def test_prefilled_answer_is_continued(harness):
    prefill = Message("assistant", "The sea is")
    assert harness.render_prompt([QUESTION], prefill=prefill).endswith("The sea is")
    reply_ids = [*harness.tokenizer.encode(" salty."), harness.tokenizer.eos_token_id]
    processor = harness.create_processor(prefill=prefill)
    _, text, _ = join_deltas(process_tokens(processor, reply_ids))
    assert text == " salty."


def test_irregular_history_is_rendered_in_full(harness):
    calls = [build_call("toolu_01-long_id", "write", '{"body": "word1"}'), build_call("", "write", '{"body": "word2')]
    messages = [
        {"role": "system", "content": "word3"},
        {"role": "developer", "content": "word4"},
        make_assistant_message("word5"),
        make_user_message("word6"),
        make_tool_result("unknown", "word7"),
        make_user_message("word8"),
        make_assistant_message("word9", tool_calls=calls, reasoning_content="Hm."),
        *(make_tool_result(call["id"], f"word1{index}") for index, call in enumerate(calls)),
        make_user_message("word12"),
        make_assistant_message(""),
        {"role": "system", "content": "word13"},
        make_user_message("word14"),
    ]
    for length in (4, 6, 9, 10, 13):
        prompt = harness.render_prompt(messages[:length])
        words = [f"word{index}" for index in range(1, 15) if f"word{index}" in str(messages[:length])]
        assert [word for word in words if word not in prompt] == []


def test_irregular_tool_schemas_are_rendered_and_compiled(harness):
    properties = {
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "tree": {"type": ["array", "null"], "items": {"$ref": "#"}},
        "-A": {},
    }
    tools = [Tool("word1", "", {}), Tool("word2", "", {"type": "object", "properties": properties})]
    prompt = harness.render_prompt([QUESTION], tools=tools, requires_tool_call=True)
    assert [word for word in ("word1", "word2", *properties) if word not in prompt] == []


def test_added_tokens_in_untrusted_text_stay_text(harness):
    added_tokens = harness.tokenizer.added_tokens_decoder

    def list_added_ids(text):
        call = build_call("call_0", "write", json.dumps({"body": text}))
        messages = [
            make_user_message(text),
            make_assistant_message("", tool_calls=[call]),
            make_tool_result("call_0", text),
        ]
        tools = [Tool("write", text.replace("/think", ""))]  # SmolLM3's template reads that as a switch.
        token_ids = harness.create_processor(messages, tools).engine_request.token_ids
        return [token_id for token_id in token_ids if token_id in added_tokens]

    assert list_added_ids(" ".join(token.content for token in added_tokens.values())) == list_added_ids("Text.")


@pytest.mark.parametrize(
    ("output", "expected", "is_allowed"),
    [
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.write_all "
            "<|constrain|>json<|message|>{}<|call|>",
            ("Hm.", "", [CALLS[1]]),
            True,
        ),
        (
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.write_all<|message|>{}<|call|>",
            ("", "So.", [CALLS[1]]),
            False,
        ),
        ("<|channel|>final<|message|>Send to=functions.a<|return|>", ("", "Send to=functions.a", []), True),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", ("Hm.", "", []), True),
    ],
)
def test_harmony_messages_that_the_template_does_not_render(module, output, expected, is_allowed):
    harness = Harness(module, "openai-gpt-oss-120b")
    reply_ids = harness.tokenizer.encode(output)
    assert join_deltas(process_tokens(harness.create_processor(), reply_ids)) == expected
    assert harness.is_allowed(reply_ids, tools=STRICT_TOOLS) == is_allowed


@pytest.mark.parametrize("template_name", ["meta-llama-Llama-3.2-3B-Instruct", "openai-gpt-oss-120b"])
def test_conversation_keeps_its_date_after_midnight_and_a_restart(module, template_name, monkeypatch):
    def set_year(year):
        clock = Mock(wraps=datetime, now=lambda: datetime(year, 1, 1))
        monkeypatch.setattr(conversation_dates, "datetime", clock)

    def start_server():
        harness = Harness(module, template_name)
        block_store = BlockStore(DiskCache(get_default_cache_directory(), 2**20))
        harness.llm.engine.block_store = block_store
        harness.client = LocalClient(harness.llm.engine, harness.llm.template)
        return harness, block_store

    history = [QUESTION, make_assistant_message("Done."), make_user_message("Next.")]
    private_history = [make_user_message("Private."), *history[1:]]
    harness, block_store = start_server()
    set_year(2031)
    first_prompt = harness.render_prompt(history[:1])
    harness.render_prompt(private_history[:1], store=False)
    set_year(2032)
    assert "2031" in first_prompt
    assert harness.render_prompt(history).startswith(first_prompt)
    assert "2031" in harness.render_prompt(private_history, store=False)
    assert "2032" in harness.render_prompt(history[:1])
    block_store._writer.shutdown()
    harness, _ = start_server()
    assert harness.render_prompt([*history, *history[1:]]).startswith(first_prompt)
    assert "2032" in harness.render_prompt(private_history)
