"""Granite's real weights complete a tool loop in their own format, through each API's official SDK."""

import json
import os

import pytest
from server_process import ServerProcess

from tests.support.agents import attach_sdk_clients
from tests.support.conversations import make_tool_result, make_user_message

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(
        not os.environ.get("KVCOMPACT_TEST_LARGE_MODELS"), reason="takes a minute; set KVCOMPACT_TEST_LARGE_MODELS=1"
    ),
]
MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = make_user_message("What is the temperature in Oslo?")
RESULT = "17 degrees"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "get_temperature", "description": "Get the temperature in a city."}
OPTIONS = {"model": MODEL, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ("--kv", "none", "--kv-memory", "128MiB", "--embedder", "none")
    with ServerProcess(tmp_path_factory.mktemp("granite") / "home", MODEL, *options) as server_process:
        yield attach_sdk_clients(server_process)


def run_chat_loop(server, is_strict):
    """Each loop returns the streamed fragments of the call's arguments, the call's name, and the final answer."""
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA, "strict": is_strict}}]
    options = OPTIONS | {"tools": tools, "max_tokens": 40}
    chunks = list(server.openai.chat.completions.create(messages=[QUESTION], stream=True, **options))
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    fragments = [call.function.arguments for call in calls]
    function = {"name": calls[0].function.name, "arguments": "".join(fragments)}
    request = {"role": "assistant", "tool_calls": [{"id": calls[0].id, "type": "function", "function": function}]}
    messages = [QUESTION, request, make_tool_result(calls[0].id, RESULT)]
    reply = server.openai.chat.completions.create(messages=messages, **options)
    return fragments, function["name"], reply.choices[0].message.content


def run_responses_loop(server, is_strict):
    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": is_strict}]
    options = OPTIONS | {"tools": tools, "max_output_tokens": 40}
    with server.openai.responses.stream(input=[QUESTION], **options) as stream:
        fragments = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    (call,) = response.output
    assert call.arguments == "".join(fragments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    reply = server.openai.responses.create(input=[result], previous_response_id=response.id, **options)
    return fragments, call.name, reply.output_text


def run_messages_loop(server, is_strict):
    options = OPTIONS | {"tools": [TOOL | {"input_schema": SCHEMA, "strict": is_strict}], "max_tokens": 40}
    with server.anthropic.messages.stream(messages=[QUESTION], **options) as stream:
        fragments = [event.partial_json for event in stream if event.type == "input_json"]
        message = stream.get_final_message()
    (call,) = message.content
    assert (message.stop_reason, call.input) == ("tool_use", json.loads("".join(fragments)))
    result = make_user_message([{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}])
    messages = [QUESTION, {"role": "assistant", "content": message.content}, result]
    return fragments, call.name, server.anthropic.messages.create(messages=messages, **options).content[0].text


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("run_loop", [run_chat_loop, run_responses_loop, run_messages_loop])
def test_granite_completes_a_tool_loop(server, run_loop, is_strict):
    fragments, name, answer = run_loop(server, is_strict)
    assert len(fragments) > 2
    assert (name, json.loads("".join(fragments))) == (TOOL["name"], {"city": "Oslo"})
    assert "17" in answer
