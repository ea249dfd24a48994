"""Chat templates drop no part of a conversation, and markers in untrusted text are escaped."""

import itertools
import json
import random
from unittest.mock import Mock

import pytest

from kvcompact import LLM
from kvcompact.errors import CapacityError, InputError
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.serving.protocol import ChatInput, Tool
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny
from tests.support.conversations import make_assistant_message, make_tool_result, make_user_message

MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
TOOLS = "{% for t in tools or [] %}{{ t | string }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}"
FIRST_CALL = "{% if m.tool_calls %}<tool_call>{{ m.tool_calls[0].function | tojson }}{% else %}TEXT{% endif %}"
ALTERNATION = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
)


def build_template(condition="true", body="TEXT" + CALLS, header=TOOLS):
    turn = "<|start|>{{ m.role }}\n" + body.replace("TEXT", "{{ m.content }}") + "<|end|>"
    loop = "{% for m in messages %}{% if " + condition + " %}" + turn + "{% endif %}{% endfor %}"
    return header + loop + "<|start|>assistant\n"


# Every template but "complete" reproduces one defect of a published template.
TEMPLATES = {
    "complete": build_template(),
    "first instruction only": build_template("loop.first or m.role not in ('system', 'developer')"),
    "no developer role": build_template("m.role != 'developer'"),
    "no system role": build_template("m.role not in ('system', 'developer') or raise_exception('no system role')"),
    "system before a final user turn": build_template("m.role != 'system' or messages[-1].role == 'user'"),
    "no calls": build_template(body="TEXT{# <tool_call> #}"),
    "no results": build_template("m.role != 'tool'"),
    "no definitions": build_template(header=""),
    "first call only": build_template(body=FIRST_CALL),
    "no tools": tiny.CHAT_TEMPLATE,
    "no template": None,
}


def build_chat_tokenizer(template):
    tokenizer = tiny.build_tokenizer(template)
    tokenizer.add_tokens([*MARKERS, "<b>", "    "])
    return ChatTokenizer(tokenizer)


def make_system_message(text, role="system"):
    return {"role": role, "content": text}


def build_call(call_id, name, value):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps({"key": value})}}


def generate_conversation(seed):
    """Return a random conversation, and the unique words in it."""
    rng = random.Random(seed)
    words = []

    def create_word():
        words.append(f"word{len(words)}z")
        return words[-1]

    def create_instructions():
        return [
            make_system_message(create_word(), rng.choice(["system", "developer"])) for _ in range(rng.randint(0, 2))
        ]

    tools = [Tool(create_word(), create_word())]
    messages = [*create_instructions(), make_user_message(create_word()), *create_instructions()]
    for _ in range(rng.randint(0, 4)):
        calls = [build_call(f"call{len(words):05}", create_word(), create_word()) for _ in range(rng.randint(0, 3))]
        messages.append(make_assistant_message(create_word(), tool_calls=calls))
        messages += [make_tool_result(call["id"], create_word()) for call in calls] or [
            make_user_message(create_word())
        ]
        messages += create_instructions()
    return ChatInput(messages, tools, tools), words


def assert_nothing_is_dropped(chat_tokenizer):
    renderer = PromptRenderer(chat_tokenizer)
    for seed in range(30):
        conversation, words = generate_conversation(seed)
        token_ids = renderer.render_prompt(conversation, None).token_ids
        text = chat_tokenizer.decode(token_ids)
        assert [word for word in words if word not in text] == []
        assert renderer.count_tokens(conversation) == len(token_ids)


def assert_markers_are_escaped(chat_tokenizer):
    renderer = PromptRenderer(chat_tokenizer)
    marker_ids = chat_tokenizer.tokenizer.convert_tokens_to_ids([*MARKERS, chat_tokenizer.tokenizer.eos_token])

    def count_markers(untrusted_text, reply="Done."):
        request = make_assistant_message(reply, tool_calls=[build_call("call00000", "look", "value")])
        messages = [make_user_message(untrusted_text), request, make_tool_result("call00000", untrusted_text)]
        token_ids = renderer.render_prompt(ChatInput(messages, [Tool("look", untrusted_text)]), None).token_ids
        assert chat_tokenizer.tokenizer.decode(token_ids).count(untrusted_text) == 3
        return [token_ids.count(marker_id) for marker_id in marker_ids]

    expected = count_markers("Plain text.")
    assert expected[0] > 0
    assert count_markers(" ".join([*MARKERS, chat_tokenizer.tokenizer.eos_token])) == expected
    assert count_markers("Plain text.", "<think>Done.")[4] == expected[4] + 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_prompt_contains_every_part_of_the_conversation(name):
    assert_nothing_is_dropped(build_chat_tokenizer(TEMPLATES[name]))


@pytest.mark.parametrize("name", ["complete", "no calls", "no tools"])
def test_markers_in_untrusted_text_are_escaped(name):
    assert_markers_are_escaped(build_chat_tokenizer(TEMPLATES[name]))


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"])
def test_published_template_drops_nothing_and_escapes_markers(name):
    chat_tokenizer = ChatTokenizer.load(name)
    assert_nothing_is_dropped(chat_tokenizer)
    assert_markers_are_escaped(chat_tokenizer)


def test_added_tokens_that_are_not_markers_keep_their_ids():
    chat_tokenizer = build_chat_tokenizer(TEMPLATES["complete"])
    assert chat_tokenizer.encode_text("<b>bold    text") == chat_tokenizer.tokenizer.encode("<b>bold    text")


def test_complete_template_receives_unmodified_messages():
    chat_tokenizer = build_chat_tokenizer(TEMPLATES["complete"])
    messages = [
        make_system_message("A \n"),
        make_system_message("B", "developer"),
        make_user_message("C"),
        make_assistant_message("D"),
        make_system_message("E"),
        make_user_message("F"),
    ]
    prompt = chat_tokenizer.encode_messages(messages)
    assert prompt.token_ids == chat_tokenizer.tokenizer.apply_chat_template(messages, return_dict=False)
    assert chat_tokenizer.decode(prompt.token_ids[: prompt.prefix_length]) == "system\nA \ndeveloper\nB" + "user\n"


def test_tool_call_text_is_rendered_under_strict_role_alternation():
    chat_tokenizer = build_chat_tokenizer(build_template(body=FIRST_CALL, header=TOOLS + ALTERNATION))
    request = make_assistant_message("Checking.", tool_calls=[build_call("call00000", "look", "value")])
    messages = [
        make_user_message("Go"),
        request,
        make_tool_result("call00000", "Found"),
        make_assistant_message("Done"),
        make_user_message("Next"),
    ]
    assert "tool\nassistant: Checking.\n\nFound" in chat_tokenizer.decode(
        chat_tokenizer.encode_messages(messages).token_ids
    )


def test_llm_chat_merges_system_messages_and_rejects_a_dropped_role(model):
    template = build_template("m.role in ('user', 'assistant') or (loop.first and m.role == 'system')")
    llm = LLM((model, ChatTokenizer(tiny.build_tokenizer(template))), kv_memory="8MiB")
    repaired = llm.chat(
        [make_system_message("A"), make_system_message("B"), make_user_message("C"), make_system_message("D")],
        max_tokens=3,
    )
    expected = llm.chat([make_system_message("A\n\nB"), make_user_message("C\n\nsystem: D")], max_tokens=3)
    assert (repaired.prompt_tokens, repaired.tokens) == (expected.prompt_tokens, expected.tokens)
    with pytest.raises(InputError, match="would drop the narrator message 'Later'"):
        llm.template.encode_messages([make_user_message("C"), make_system_message("Later", "narrator")])


def test_repaired_conversation_is_rendered_twice_and_its_text_once(monkeypatch):
    chat_tokenizer = build_chat_tokenizer(TEMPLATES["first instruction only"])
    messages = [make_system_message("A"), make_user_message("Question"), make_system_message("B")]
    chat_tokenizer.encode_messages(messages)
    render = Mock(wraps=chat_tokenizer.tokenizer.apply_chat_template)
    monkeypatch.setattr(chat_tokenizer.tokenizer, "apply_chat_template", render)
    chat_tokenizer.encode_messages(messages)
    assert ["Question" in str(call) for call in render.call_args_list] == [False, True]


def test_long_history_is_counted_exactly_in_chunks_and_rejected_after_the_first_chunk(monkeypatch):
    chat_tokenizer = build_chat_tokenizer(tiny.CHAT_TEMPLATE)
    renderer = PromptRenderer(chat_tokenizer)
    message_factories = itertools.islice(itertools.cycle([make_user_message, make_assistant_message]), 11)
    conversation = ChatInput([make_message(tiny.generate_prose(100_000)) for make_message in message_factories])
    expected = len(renderer.render_prompt(conversation, None).token_ids)
    encode = Mock(wraps=chat_tokenizer.tokenizer.encode)
    monkeypatch.setattr(chat_tokenizer.tokenizer, "encode", encode)
    assert renderer.count_tokens(conversation) == expected
    assert max(len(call.args[0]) for call in encode.call_args_list) < 70_000
    encode.reset_mock()
    with pytest.raises(CapacityError, match="beyond the limit of 1,000"):
        renderer.count_tokens(conversation, limit=1000)
    assert encode.call_count == 1
