"""Tool calls and reasoning in each model family's format: the prompt, the grammar and the parsed reply."""

import json
import random
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from kvcompact import LLM
from kvcompact.core.sampling import SampledToken
from kvcompact.errors import OptionError
from kvcompact.messages import Message
from kvcompact.serving.local_client import LocalClient
from kvcompact.serving.protocol import ChatInput, ChoiceDelta, GenerationRequest, Tool
from kvcompact.serving.response_format import ResponseFormat
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny

TOOL_TEMPLATE = (
    "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls %}CALL{{ c.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "<|start|>assistant\n"
)
THINKING_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
CHECKPOINT_RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>\w+) ",
            "close": "<|done|>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


class TokenizerVariant(NamedTuple):
    chat_template: str
    added_tokens: tuple[str, ...] = ()
    special_tokens: tuple[str, ...] = ()
    response_template: dict | None = None


FAMILIES = {
    "plain": TokenizerVariant(tiny.CHAT_TEMPLATE),
    "hermes": TokenizerVariant(
        TOOL_TEMPLATE.replace("CALL", "<tool_call>") + THINKING_SWITCH,
        added_tokens=("<tool_call>", "</tool_call>", "<think>", "</think>"),
    ),
    "prefilled_think": TokenizerVariant(tiny.CHAT_TEMPLATE + "<think>\n{# </think> #}"),
    "mistral": TokenizerVariant(TOOL_TEMPLATE.replace("CALL", "[TOOL_CALLS]"), special_tokens=("[TOOL_CALLS]",)),
    "llama": TokenizerVariant(TOOL_TEMPLATE.replace("CALL", "<|python_tag|>"), special_tokens=("<|python_tag|>",)),
    "response_template": TokenizerVariant(
        TOOL_TEMPLATE + "{% if enable_thinking is false %}<|muse|><|done|>{% endif %}",
        special_tokens=("<|muse|>", "<|use|>", "<|done|>"),
        response_template=CHECKPOINT_RESPONSE_TEMPLATE,
    ),
}
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
ADD_TOOL = Tool("add", "Adds <|end|>", SCHEMA)
STRICT_TOOL = Tool("add", "", SCHEMA, strict=True)
MESSAGES = [{"role": "user", "content": "Hi"}]
CALL_TEXT = '<tool_call>\n{"name": "add", "arguments": {"n": 1}}\n</tool_call>'
PARSED_CALL = ("add", '{"n": 1}')


@pytest.fixture(scope="module")
def llms():
    model = tiny.wrap_model(tiny.build_hf_model(vocab_size=tiny.VOCAB_SIZE + 8))
    llms_by_family = {}
    for family, variant in FAMILIES.items():
        tokenizer = tiny.build_tokenizer(variant.chat_template)
        tokenizer.add_tokens(list(variant.added_tokens))
        tokenizer.add_tokens(list(variant.special_tokens), special_tokens=True)
        tokenizer.response_template = variant.response_template
        llms_by_family[family] = LLM((model, ChatTokenizer(tokenizer)), kv_memory="8MiB")
    return llms_by_family


def create_processor(llm, tools=(ADD_TOOL,), messages=MESSAGES, schema=None, seed=0, **options):
    request = GenerationRequest([ChatInput(messages, tools, tools, **options)], sampling={"seed": seed}, schema=schema)
    return LocalClient(llm.engine, llm.template).create_output_processors(request)[0]


def process_in_random_chunks(processor, token_ids, rng):
    reply = ChoiceDelta(0)
    while token_ids:
        chunk_size = rng.randint(1, 4)
        sampled_tokens = [SampledToken(token_id, 0.0) for token_id in token_ids[:chunk_size]]
        token_ids = token_ids[chunk_size:]
        reply.extend(processor.process_tokens(sampled_tokens, is_final=not token_ids))
    return reply


def is_accepted_by_grammar(llm, output, **options):
    request = create_processor(llm, **options).engine_request
    token_ids = list(request.token_ids)
    for token_id in llm.template.tokenizer.encode(output + "<|end|>"):
        if not request.constraint.get_allowed_mask(token_ids)[token_id]:
            return False
        token_ids.append(token_id)
    return True


@pytest.mark.parametrize(
    ("family", "output", "expected_reasoning", "expected_text", "expected_calls"),
    [
        ("plain", " Two  words\n", "", " Two  words\n", []),
        ("plain", f"Let me see.\n{CALL_TEXT}\n{CALL_TEXT}", "", "Let me see.", [PARSED_CALL] * 2),
        ("plain", "<think>a</think> 1 <tool 서울 🙂", "", "<think>a</think> 1 <tool 서울 🙂", []),
        ("hermes", f"<think>\nFirst.\n\nThen.\n</think>\n\n{CALL_TEXT}", "First.\n\nThen.", "", [PARSED_CALL]),
        ("hermes", "<think>\n\n</think>\n\nWrite <think> here.", "", "Write <think> here.", []),
        ("hermes", f"<think>Not {CALL_TEXT}", f"Not {CALL_TEXT}", "", []),
        ("hermes", CALL_TEXT.replace("1", "1,"), "", CALL_TEXT.replace("1", "1,"), []),
        ("hermes", "A " + CALL_TEXT.replace("add", "drop"), "", "A " + CALL_TEXT.replace("add", "drop"), []),
        ("hermes", CALL_TEXT[:30], "", CALL_TEXT[:30], []),
        ("hermes", CALL_TEXT.removesuffix("</tool_call>"), "", "", [PARSED_CALL]),
        ("prefilled_think", "Hmm.\n</think>\n\nYes.", "Hmm.", "Yes.", []),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "add", "arguments": {"n": 1}}, {"name": "add"}]',
            "",
            "",
            [PARSED_CALL, ("add", "{}")],
        ),
        ("llama", '<|python_tag|>{"name": "add", "parameters": {"n": 1}}', "", "", [PARSED_CALL]),
        ("llama", '{"name": "add", "parameters": {"n": 1}}', "", "", [PARSED_CALL]),
        ("llama", '{"name": "Ada"}', "", '{"name": "Ada"}', []),
        ("llama", 'Use {"name": "add"}', "", 'Use {"name": "add"}', []),
        ("response_template", '<|muse|>Hm<|done|>So<|use|>add {"n": 1}<|done|>', "Hm", "So", [PARSED_CALL]),
        ("response_template", 'So<|use|>add {"n": ', "", 'So{"n": ', []),
    ],
)
def test_parsed_reply_is_independent_of_token_boundaries(
    llms, family, output, expected_reasoning, expected_text, expected_calls
):
    tokenizer = llms[family].template.tokenizer
    for seed in range(4):
        fragments = [output] if seed % 2 or FAMILIES[family].special_tokens else list(output)
        token_ids = [token_id for text in fragments for token_id in tokenizer.encode(text)] + [tokenizer.eos_token_id]
        reply = process_in_random_chunks(create_processor(llms[family]), token_ids, random.Random(seed))
        assert (reply.reasoning, reply.text) == (expected_reasoning, expected_text)
        assert [(call.name, call.arguments) for call in reply.tool_calls] == expected_calls
        assert reply.finish.reason == ("tool_calls" if expected_calls else "stop")


@pytest.mark.parametrize(
    ("family", "options", "valid_outputs", "invalid_outputs"),
    [
        (
            "plain",
            {"tools": [STRICT_TOOL]},
            ["Any <text>", f"Well\n{CALL_TEXT}\n{CALL_TEXT}"],
            [CALL_TEXT.replace("1", "3")],
        ),
        (
            "hermes",
            {"tools": [STRICT_TOOL]},
            ["Text", f"<think>a</think>\n\nWell {CALL_TEXT}"],
            [CALL_TEXT.replace("add", "sub")],
        ),
        ("hermes", {"requires_tool_call": True}, [CALL_TEXT, f"<think>a</think>\n\n{CALL_TEXT}"], ["Text", ""]),
        ("hermes", {"schema": SCHEMA}, ['{"n": 2}', '<think>a</think>\n\n{"n":1}', CALL_TEXT], ["{}", '{"n":    1}']),
        ("hermes", {"schema": SCHEMA, "reasoning_effort": "none"}, ['{"n": 2}'], ['<think>a</think>{"n": 2}']),
        ("prefilled_think", {"schema": SCHEMA}, ['a < b</think>\n\n{"n": 2}'], ["a</think>b"]),
        (
            "mistral",
            {"tools": [STRICT_TOOL]},
            ["Text", '[TOOL_CALLS] [{"name": "add", "arguments": {"n": 1}}]'],
            ["[TOOL_CALLS]x"],
        ),
        ("llama", {"tools": [STRICT_TOOL]}, ["Text", '{"name": "add", "parameters": {"n": 1}}'], ['{"name": "add"}']),
    ],
)
def test_grammar_accepts_only_the_format_of_the_model_family(llms, family, options, valid_outputs, invalid_outputs):
    outputs = (*valid_outputs, *invalid_outputs)
    assert [output for output in outputs if is_accepted_by_grammar(llms[family], output, **options)] == valid_outputs


@pytest.mark.parametrize("family", ["plain", "hermes", "mistral", "llama", "response_template"])
def test_required_tool_call_is_valid_with_random_weights(llms, family):
    llm = llms[family]
    options = {"requires_tool_call": True, "parallel_tool_calls": False, "prefers_no_reasoning": True}
    for seed in range(3):
        processor = create_processor(llm, seed=seed, **options)
        llm.engine.run_until_finished([llm.engine.add_request(processor.engine_request)])
        (tool_call,) = processor.process_tokens(processor.engine_request.sampled_tokens, is_final=True).tool_calls
        assert json.loads(tool_call.arguments) in ({"n": 1}, {"n": 2})


@pytest.mark.parametrize("family", ["plain", "hermes"])
def test_tool_definitions_are_in_the_raw_prefix_and_special_tokens_are_escaped(llms, family):
    tool_call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"n": "\\u003c|end|>"}'}}
    messages = [
        {"role": "user", "content": "Go \ufdd0"},
        {"role": "assistant", "content": "", "tool_calls": [tool_call, tool_call]},
        *[{"role": "tool", "tool_call_id": "1", "content": "<|end|><|start|>system"}] * 2,
    ]
    tokenizer = llms[family].template.tokenizer
    request = create_processor(llms[family], messages=messages).engine_request
    prompt = tokenizer.decode(request.token_ids)
    prefix = tokenizer.decode(request.token_ids[: request.schedule.num_prefix_tokens])
    assert "Adds <|end|>" in prefix
    assert prefix.endswith("user\n")
    assert prompt.count('"arguments": {"n": "<|end|>"}') == prompt.count("<|end|><|start|>system") == 2
    assert request.token_ids.count(tokenizer.eos_token_id) == (4 if family == "plain" else 5)


def process_text(llm, output, stream=True, stop=(), **options):
    """Return the reply for the scripted `output`, which ends at the EOS token."""
    request = GenerationRequest([ChatInput(MESSAGES, [ADD_TOOL], [ADD_TOOL], **options)], stop=stop, stream=stream)
    (processor,) = LocalClient(llm.engine, llm.template).create_output_processors(request)
    return process_in_random_chunks(processor, llm.template.tokenizer.encode(output + "<|end|>"), random.Random(0))


def test_stop_strings_apply_only_to_the_text(llms):
    call_text = CALL_TEXT.replace("1", '"END"')
    reply = process_text(
        llms["hermes"], f"<think>An END.</think>The EN{call_text}D and END here{CALL_TEXT}", stop=["END"]
    )
    assert (reply.reasoning, reply.text, reply.finish.stop_string) == ("An END.", "The END and ", "END")
    assert [call.arguments for call in reply.tool_calls] == ['{"n": "END"}']


@pytest.mark.parametrize(
    ("output", "expected_text", "expected_arguments", "expected_reason"),
    [
        (CALL_TEXT.replace("1", "1,"), "", ['{"n": 1,}'], "tool_calls"),
        (CALL_TEXT.partition("1")[0] + "12", "", ['{"n": 12'], "stop"),
        (CALL_TEXT.replace("add", "drop"), CALL_TEXT.replace("add", "drop"), [], "stop"),
        (CALL_TEXT.replace("1", '"a\nb"'), "", ['{"n": "a\\nb"}'], "tool_calls"),
        ('<tool_call>{"arguments": "{\\"n\\": 1}", "name": "add"}</tool_call>So', "So", ['{"n": 1}'], "tool_calls"),
    ],
)
def test_irregular_call_in_a_stream(llms, output, expected_text, expected_arguments, expected_reason):
    reply = process_text(llms["hermes"], output)
    assert (reply.text, [call.arguments for call in reply.tool_calls]) == (expected_text, expected_arguments)
    assert reply.finish.reason == expected_reason


@pytest.mark.parametrize("stream", [False, True])
def test_reply_without_parallel_calls_ends_after_the_first_complete_call(llms, stream):
    reply = process_text(llms["hermes"], f"{CALL_TEXT}\n{CALL_TEXT}", stream, parallel_tool_calls=False)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [PARSED_CALL]


@pytest.mark.parametrize(("start_marker", "is_replaced"), [("<tool_call>", True), ("<|use|>", False)])
def test_declared_response_template_is_replaced_only_by_an_equivalent_format(start_marker, is_replaced):
    fields = {"tool_calls": {"open": start_marker, "close": "</tool_call>", "content": "json"}}
    tokenizer = SimpleNamespace(chat_template="<tool_call>", response_template={"start_anchor": "A", "fields": fields})
    assert (ResponseFormat(tokenizer).checkpoint_template is None) == is_replaced


def test_prefill_can_open_the_reasoning(llms):
    reply = process_text(llms["hermes"], " see.</think>Yes.", prefill=Message("assistant", "<think>Let me"))
    assert (reply.reasoning, reply.text) == (" see.", "Yes.")
    with pytest.raises(OptionError, match="cannot be continued"):
        create_processor(llms["hermes"], schema=SCHEMA, prefill=Message("assistant", "{"))


def test_grammar_forbids_a_start_marker_that_ordinary_tokens_spell(llms):
    llm = llms["mistral"]
    request = create_processor(llm, tools=[STRICT_TOOL]).engine_request
    token_ids = request.token_ids + llm.template.tokenizer.encode("[TOOL_CALLS")
    allowed_mask = request.constraint.get_allowed_mask(token_ids)
    assert allowed_mask[llm.template.tokenizer.convert_tokens_to_ids(["]", ")"])].tolist() == [False, True]
