"""A server process in front of a scripted model, and helpers that call it with the OpenAI and Anthropic SDKs."""

import json
from contextlib import contextmanager

import anthropic
import openai
from mock_upstream import build_completion_response, run_mock_upstream
from server_process import ServerProcess

from tests.support import tiny

RULE = "Never mention the lighthouse."
FIRST_MESSAGE = f"{RULE} My locker code is 4471-QX. Please survey the valley."
SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
API_KEY = "secret"


def generate_scripted_reply(body):
    """Reply with reasoning, and then a call of the `read` tool, or the text `Done.` if `body` has no tools."""
    call_id = f"call{len(json.dumps(body['messages']))}"
    tool_call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": '{"page": 7}'}}
    reply = {"content": "Reading.", "tool_calls": [tool_call]} if body.get("tools") else {"content": "Done."}
    finish_reason = "tool_calls" if body.get("tools") else "stop"
    if not body.get("stream"):
        message = {"role": "assistant", "reasoning_content": "Let me see."} | reply
        return build_completion_response(message, finish_reason)
    deltas = [
        {"reasoning_content": "Let me "},
        {"reasoning_content": "see."},
        {"content": reply["content"][:3]},
        {"content": reply["content"][3:]},
    ]
    if body.get("tools"):
        functions = [{"name": "read", "arguments": '{"page"'}, {"arguments": ": 7}"}]
        deltas += [{"tool_calls": [tool_call | {"index": 0, "function": function}]} for function in functions]
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    return 200, [*chunks, {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]}]


@contextmanager
def serve_scripted_model(home, tokenizer, *options, script=generate_scripted_reply):
    """Yield a `ServerProcess` with SDK clients, its data directory `home`, and the upstream request `bodies`."""
    arguments = ("--tokenizer", tokenizer, "--embedder", "none", "--api-key", API_KEY, *options)
    with run_mock_upstream(script) as (url, bodies), ServerProcess(home, "--backend", url, *arguments) as server:
        server.bodies = bodies
        server.home = home
        yield attach_sdk_clients(server)


def attach_sdk_clients(server):
    client_options = {"api_key": API_KEY, "max_retries": 0, "_strict_response_validation": True}
    server.openai = openai.OpenAI(base_url=f"{server.url}/v1", **client_options)
    server.anthropic = anthropic.Anthropic(base_url=server.url, timeout=60, **client_options)
    return server


def generate_page(number):
    return f"Page {number}. {tiny.generate_prose(500, seed=number)[:500]}"


def get_last_prompt(server):
    """Return the joined message contents of the latest upstream request."""
    return "\n".join(message["content"] for message in server.bodies[-1]["messages"])


def create_response(server, streamed=False, **options):
    """Call the Responses API. If `streamed`, also check the events' sequence numbers and item ids."""
    options = {"model": "gpt-x"} | options
    if not streamed:
        return server.openai.responses.create(**options)
    with server.openai.responses.stream(**options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    finished_item_ids = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert finished_item_ids == [item.id for item in events[-1].response.output]
    return events[-1].response


def create_message(server, streamed=False, **options):
    options = {"model": "claude-x", "max_tokens": 50} | options
    if not streamed:
        return server.anthropic.beta.messages.create(**options)
    with server.anthropic.beta.messages.stream(**options) as stream:
        return stream.get_final_message()


def get_types(items):
    return [item.type for item in items]


def build_compaction_config(trigger_tokens, **edit_options):
    trigger = {"type": "input_tokens", "value": trigger_tokens}
    return {"edits": [{"type": "compact_20260112", "trigger": trigger, **edit_options}]}
