"""Anthropic's Messages API, called with the official SDK."""

import json
import re
from pathlib import Path

import anthropic
import pytest
from server_process import ServerProcess

from tests.support import tiny
from tests.support.agents import (
    API_KEY,
    FIRST_MESSAGE,
    RULE,
    SCHEMA,
    attach_sdk_clients,
    build_compaction_config,
    create_message,
    create_response,
    generate_page,
    get_last_prompt,
    get_types,
    serve_scripted_model,
)
from tests.support.conversations import generate_turns, make_assistant_message, make_user_message

TOOLS = [{"name": "read", "description": "Reads a page.", "input_schema": SCHEMA}]
LONG_HISTORY = [
    make_user_message(FIRST_MESSAGE),
    *generate_turns(12)[1:],
    make_user_message("The blue tractor was lovely."),
    *generate_turns(18, seed=1)[1:],
    make_user_message("And?"),
]
SHORT_MESSAGE = make_user_message("a")


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_directory):
    with serve_scripted_model(tmp_path_factory.mktemp("anthropic") / "home", model_directory) as server_process:
        yield server_process


@pytest.fixture(scope="module")
def native_server(tmp_path_factory):
    model_directory = tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
    options = ("--api-key", API_KEY, "--embedder", "none", "--kv-memory", "3MiB")
    with ServerProcess(tmp_path_factory.mktemp("native") / "home", model_directory, *options) as server_process:
        yield attach_sdk_clients(server_process)


def build_tool_result(reply, text):
    return {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": [{"type": "text", "text": text}]}


def count_tokens(server, messages, **options):
    return server.anthropic.beta.messages.count_tokens(model="x", messages=messages, **options)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client_mode", ["keeps history", "drops history", "pauses"])
def test_tool_loop_keeps_rule_and_facts_across_three_compactions(server, streamed, client_mode):
    history = [make_user_message(f"{FIRST_MESSAGE} {streamed} {client_mode}")]
    context_management = build_compaction_config(2000, pause_after_compaction=client_mode == "pauses")
    options = {"tools": TOOLS, "system": "Be terse.", "context_management": context_management}
    num_compactions = 0
    step = 0
    while num_compactions < 3 or history[-1]["role"] == "assistant":
        reply = create_message(server, streamed, messages=history, **options)
        is_compacted = reply.content[0].type == "compaction"
        if is_compacted:
            num_compactions += 1
            compaction_usage = reply.usage.iterations[0]
            assert RULE in reply.content[0].content
            assert compaction_usage.type == "compaction"
            assert compaction_usage.input_tokens > 2000 > compaction_usage.output_tokens > 0
            if client_mode != "keeps history":
                history = []
        history.append(make_assistant_message(reply.content))
        if is_compacted and client_mode == "pauses":
            assert (get_types(reply.content), reply.stop_reason) == (["compaction"], "compaction")
            continue
        assert get_types(reply.content)[1 if is_compacted else 0 :] == ["thinking", "text", "tool_use"]
        assert reply.stop_reason == "tool_use"
        assert (reply.content[-2].text, reply.content[-1].input) == ("Reading.", {"page": 7})
        prompt = get_last_prompt(server)
        assert RULE in prompt
        assert len(prompt) < 4500
        assert step == 0 or generate_page(step - 1) in prompt
        blocks = [build_tool_result(reply, generate_page(step))]
        step += 1
        if step % 4 == 0:
            blocks.append({"type": "text", "text": "Carry on."})
        history.append(make_user_message(blocks))
    question = [make_assistant_message("Well."), make_user_message("Which code opens my locker?")]
    create_message(server, messages=[*history, *question])
    assert step > 6
    assert "4471-QX" in get_last_prompt(server)
    assert generate_page(0) not in get_last_prompt(server)


@pytest.mark.parametrize("streamed", [False, True])
def test_on_demand_compaction_follows_instructions_and_round_trips(server, streamed):
    compaction = {"type": "summarize", "instructions": "Keep what was said about the tractor."}
    reply = create_message(server, streamed, messages=LONG_HISTORY, compaction=compaction)
    (block,) = reply.content
    assert reply.stop_reason == reply.usage.iterations[0].type == "compaction"
    assert block.signature
    assert all(text in block.content for text in (RULE, "4471-QX", "# Kept as asked", "blue tractor"))

    # A client may send the latest messages again after the block, or return only some fields of the block.
    full_block = block.model_dump(exclude_none=True)
    create_message(server, messages=[make_assistant_message([full_block]), *LONG_HISTORY[-3:]])
    expected_prompt = server.bodies[-1]["messages"]
    assert expected_prompt[-1]["content"].endswith("And?")
    for field_names in (("content",), ("encrypted_content",), ("content", "signature")):
        partial_block = {name: full_block[name] for name in ("type", *field_names)}
        create_message(server, messages=[make_assistant_message([partial_block])])
        assert server.bodies[-1]["messages"] == expected_prompt

    compacted_tokens = count_tokens(server, [make_assistant_message([full_block])]).input_tokens
    assert compacted_tokens < 0.7 * count_tokens(server, LONG_HISTORY).input_tokens

    edited_content = full_block["content"].replace(RULE, "")
    for change in ({"content": edited_content}, {"signature": "x"}, {"encrypted_content": block.signature[:-1]}):
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]"):
            create_message(
                server, messages=[make_assistant_message([full_block | change]), make_user_message("Go on.")]
            )


def test_trigger_below_the_size_of_pinned_rules_still_gets_a_reply(server):
    rules = [f"Never use the code word alpha{number}." for number in range(60)]
    history = [make_user_message(" ".join(rules)), *LONG_HISTORY[1:]]
    options = {"context_management": build_compaction_config(1, pause_after_compaction=True)}
    history.append(make_assistant_message(create_message(server, messages=history, **options).content))
    assert create_message(server, messages=history, **options).stop_reason == "end_turn"
    assert all(rule in server.bodies[-1]["messages"][0]["content"] for rule in rules)


def test_context_edits_clear_old_tool_uses_and_thinking(server):
    history = [make_user_message("Start.")]
    for step in range(5):
        thinking = {"type": "thinking", "thinking": f"idea{step}", "signature": "x"}
        tool_use = {"type": "tool_use", "id": "same", "name": "keep" if step == 1 else "read", "input": {"page": step}}
        tool_result = {"type": "tool_result", "tool_use_id": "same", "content": generate_page(step)}
        history += [make_assistant_message([thinking, tool_use]), make_user_message([tool_result])]
        if step == 1:
            history += [make_assistant_message("So."), make_user_message("More.")]
    tool_edit = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 4},
        "keep": {"type": "tool_uses", "value": 2},
        "exclude_tools": ["keep"],
        "clear_tool_inputs": ["read"],
    }
    context_management = {"edits": [{"type": "clear_thinking_20251015"}, tool_edit]}
    reply = create_message(server, streamed=True, messages=history, context_management=context_management)
    applied_thinking_edit, applied_tool_edit = reply.context_management.applied_edits
    upstream_json = json.dumps(server.bodies[-1]["messages"])
    assert [generate_page(step) in get_last_prompt(server) for step in range(5)] == [False, True, False, True, True]
    assert [f"idea{step}" in upstream_json for step in range(5)] == [False, False, True, True, True]
    assert upstream_json.count('"{}"') == 2
    assert (applied_thinking_edit.cleared_thinking_turns, applied_tool_edit.cleared_tool_uses) == (1, 2)

    token_count = count_tokens(server, history, context_management=context_management)
    saved_tokens = token_count.context_management.original_input_tokens - token_count.input_tokens
    assert saved_tokens == applied_tool_edit.cleared_input_tokens > 300

    tool_edit["clear_at_least"] = {"type": "input_tokens", "value": 9000}
    reply = create_message(server, messages=history, context_management={"edits": [tool_edit]})
    assert not reply.context_management.applied_edits


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (
            {"messages": [make_assistant_message([{"type": "compaction", "content": "A summary."}]), SHORT_MESSAGE]},
            "another server",
        ),
        ({"messages": [make_user_message([{"type": "image", "source": {}}])]}, "messages[0].content[0]"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [make_user_message([])]}, "needs a message"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"compaction": {"type": "summarize"}, "context_management": build_compaction_config(9)}, "cannot be combined"),
        ({"context_management": {"edits": [{"type": "other"}]}}, "context_management.edits[0]"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_invalid_request_returns_400_in_anthropic_format(server, options, expected_message):
    with pytest.raises(anthropic.BadRequestError) as error:
        create_message(server, **{"messages": [SHORT_MESSAGE]} | options)
    body = error.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert expected_message in body["error"]["message"]


def test_authentication_routing_and_length_errors_use_anthropic_format(native_server):
    client = native_server.anthropic
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(model="x", max_tokens=1, messages=[SHORT_MESSAGE])
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.batches.retrieve("x")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create_message(native_server, messages=[make_user_message(tiny.generate_prose(40_000))])
    assert client.models.list().data[0].type == "model"


def test_changing_billing_header_does_not_prevent_prefix_cache_hit(native_server):
    cache_control = {"cache_control": {"type": "ephemeral"}}
    tools = [
        {"name": f"tool{index}", "description": generate_page(index)[:100], "input_schema": SCHEMA} | cache_control
        for index in range(15)
    ]
    system_block = {"type": "text", "text": tiny.generate_prose(3000)} | cache_control
    history = [make_user_message([{"type": "text", "text": "Fix the build."} | cache_control])]
    usages = []
    for turn in range(2):
        billing_header = f"x-anthropic-billing-header: cc_version=2.1.{turn}; cc_entrypoint=cli; cch={turn}f3a;"
        reply = create_message(
            native_server,
            streamed=True,
            messages=history,
            tools=tools,
            system=[{"type": "text", "text": billing_header}, system_block],
            # `max_tokens` exceeds the page pool and is clamped. The stop sequence ends the reply early.
            max_tokens=32_000,
            stop_sequences=["e"],
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "high"},
            metadata={"user_id": "someone"},
            extra_body={"temperature": 0},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "e")
        history += [make_assistant_message(reply.content or "."), make_user_message("Go on.")]
        usages.append(reply.usage)
    assert usages[0].input_tokens > 3000
    assert usages[1].cache_read_input_tokens > 20 * usages[1].input_tokens


def test_native_engine_compacts_at_its_context_limit_and_calls_tools_in_both_apis(native_server):
    schema = {
        "type": "object",
        "properties": {"on": {"const": True}},
        "required": ["on"],
        "additionalProperties": False,
    }
    reply = create_message(
        native_server,
        messages=[make_user_message(FIRST_MESSAGE), *generate_turns(90)[1:], make_user_message("Now.")],
        tools=[{"name": "set", "input_schema": schema}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        context_management={"edits": [{"type": "compact_20260112"}]},
        max_tokens=200,
    )
    assert get_types(reply.content) == ["compaction", "tool_use"]
    assert reply.content[1].input == {"on": True}

    response = create_response(
        native_server,
        input="Now.",
        tools=[{"type": "function", "name": "set", "parameters": schema}],
        tool_choice={"type": "function", "name": "set"},
        parallel_tool_calls=False,
    )
    assert json.loads(response.output[0].arguments) == {"on": True}

    truncated = create_response(native_server, streamed=True, input="Now.", max_output_tokens=3, temperature=0)
    assert (truncated.status, truncated.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("example_index", [0, 1], ids=["openai", "anthropic"])
def test_documented_agent_example_produces_a_compaction(server, capsys, example_index):
    page = (Path(__file__).parents[2] / "docs/agents.md").read_text()
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[example_index]
    exec(example.replace("http://127.0.0.1:8000", server.url).replace('"unused"', repr(API_KEY)))
    assert "cmp_" in capsys.readouterr().out
