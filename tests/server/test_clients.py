"""The request shapes and error formats that specific clients depend on. scripts/check_clients.py runs real clients."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from mock_upstream import build_completion_response, run_mock_upstream
from starlette.testclient import TestClient

from kvcompact.errors import CapacityError
from kvcompact.memory.context_management import ContextManagementService
from kvcompact.memory.memory import Memory
from kvcompact.memory.policies import OnRequest
from kvcompact.messages import ToolCall
from kvcompact.server.admission import ServerLimits
from kvcompact.server.app import create_app
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.serving.protocol import ChoiceDelta, FinishInfo
from kvcompact.serving.remote_client import RemoteClient
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support.agents import SCHEMA
from tests.support.conversations import make_assistant_message, make_user_message

QUESTION = make_user_message("What is a weir?")
MINIMAL_BODIES = {
    "chat/completions": {"messages": [QUESTION]},
    "responses": {"input": [QUESTION]},
    "messages": {"messages": [QUESTION], "max_tokens": 5},
}
HISTORY_FIELDS = {"chat/completions": "messages", "responses": "input", "messages": "messages"}
IMAGE_PARTS = {
    "chat/completions": {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    "responses": {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
}
IMAGE_PLACEHOLDER = "[image omitted: this model reads only text]"
FUNCTION_TOOL = {"type": "function", "name": "read", "parameters": SCHEMA}
CUSTOM_TOOL = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
NAMESPACE_TOOL = {"type": "namespace", "name": "notes", "description": "A notebook.", "tools": [FUNCTION_TOOL]}


@pytest.fixture(scope="module")
def renderer(model_directory):
    return PromptRenderer(ChatTokenizer.load(str(model_directory)))


@pytest.fixture
def build_app(renderer):
    def load_context_service():
        return ContextManagementService(Memory(4000, OnRequest, model=renderer, embedder=None)), renderer

    return lambda client: create_app(client, ["m"], ServerLimits(), load_context_service)


@pytest.fixture
def proxy(build_app):
    """An application in front of a mock upstream server, which answers with `proxy.upstream_response`."""
    state = SimpleNamespace(upstream_response=build_completion_response(make_assistant_message("Done.")))
    with run_mock_upstream(lambda _: state.upstream_response) as (url, state.bodies):
        http = TestClient(build_app(RemoteClient(url, "m", None, 60)), base_url="http://127.0.0.1")
        # `json.dumps` escapes a lone surrogate, as JavaScript does.
        state.post = lambda path, **options: http.post(
            f"/v1/{path}", content=json.dumps(MINIMAL_BODIES.get(path, {}) | options)
        )
        yield state


class StubGenerationClient:
    """Acts as its own stream. It awaits `wait_for_keepalive` before it accepts a request, and before its output."""

    def __init__(self, settings=None, wait_for_keepalive=None, error=None):
        self.settings = settings or {}
        self.wait_for_keepalive = wait_for_keepalive or (lambda: asyncio.sleep(0))
        self.error = error
        self.requests = []

    def get_settings(self):
        return self.settings

    def collect_metrics(self):
        return []

    async def start_generation(self, request):
        self.requests.append(request)
        await self.wait_for_keepalive()
        if self.error:
            raise self.error
        return self

    async def __aiter__(self):
        await self.wait_for_keepalive()
        yield ChoiceDelta(0, "Done.", finish=FinishInfo("stop", 1, 0, 1))

    def close(self):
        pass


def read_events(text):
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: {")]


def build_functions(count):
    return [{"type": "function", "name": f"f{index}"} for index in range(count)]


def get_tool_names(upstream_body):
    return [tool["function"]["name"] for tool in upstream_body["tools"]]


def set_upstream_call(proxy, name, arguments):
    message = {"role": "assistant", "tool_calls": [ToolCall("c1", name, json.dumps(arguments)).openai_record]}
    proxy.upstream_response = build_completion_response(message, "tool_calls")


def build_tool_turn(path, result_parts):
    if path == "responses":
        call = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c1", "output": result_parts}]
    if path == "messages":
        call = make_assistant_message([{"type": "tool_use", "id": "c1", "name": "read", "input": {}}])
        return [call, make_user_message([{"type": "tool_result", "tool_use_id": "c1", "content": result_parts}])]
    call = {"role": "assistant", "tool_calls": [ToolCall("c1", "read", "{}").openai_record]}
    return [call, {"role": "tool", "tool_call_id": "c1", "content": result_parts}]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("is_input_item", [False, True])
@pytest.mark.parametrize(
    ("function_name", "arguments", "expected_fields"),
    [
        ("read", {"page": 1}, {"type": "function_call", "name": "read", "arguments": '{"page": 1}'}),
        ("notes__read", {"page": 1}, {"type": "function_call", "name": "read", "namespace": "notes"}),
        ("patch", {"input": 'a\n"é"'}, {"type": "custom_tool_call", "name": "patch", "input": 'a\n"é"'}),
    ],
)
def test_responses_tool_types_round_trip_as_functions(
    proxy, is_streamed, is_input_item, function_name, arguments, expected_fields
):
    tools = [FUNCTION_TOOL, NAMESPACE_TOOL, CUSTOM_TOOL, {"type": "web_search"}]
    history = [{"type": "additional_tools", "role": "developer", "tools": tools}] * is_input_item + [QUESTION]
    options = {} if is_input_item else {"tools": tools}
    set_upstream_call(proxy, function_name, arguments)
    response = proxy.post("responses", input=history, stream=is_streamed, **options)
    (item,) = (read_events(response.text)[-1]["response"] if is_streamed else response.json())["output"]
    assert item.items() >= expected_fields.items()
    assert get_tool_names(proxy.bodies[-1]) == ["read", "notes__read", "patch"]
    assert all(text in json.dumps(proxy.bodies[-1]["tools"]) for text in ("A notebook.", "a+"))

    result = {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Result."}
    proxy.post("responses", input=[*history, item, result], **options).raise_for_status()
    *_, call_message, result_message = proxy.bodies[-1]["messages"]
    function = call_message["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == (function_name, arguments)
    assert result_message["content"] == "Result."


def test_responses_tool_search_defines_tools_in_its_result(proxy):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    set_upstream_call(proxy, "tool_search", {"query": "notes"})
    (search,) = proxy.post("responses", tools=tools).json()["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "notes"})
    result = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [NAMESPACE_TOOL]}
    set_upstream_call(proxy, "notes__read", {"page": 1})
    (call,) = proxy.post("responses", tools=tools, input=[QUESTION, search, result]).json()["output"]
    assert (call["namespace"], call["name"]) == ("notes", "read")
    assert '"name": "notes__read"' in proxy.bodies[-1]["messages"][-1]["content"]


def test_deferred_tool_is_defined_where_it_is_loaded_until_it_is_removed(build_app):
    client = StubGenerationClient()
    http = TestClient(build_app(client), base_url="http://127.0.0.1")
    tools = [{"name": name, "input_schema": SCHEMA, "defer_loading": name != "read"} for name in ("read", "a", "b")]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
    ]
    search_turn = build_tool_turn("messages", [{"type": "tool_reference", "tool_name": "a"}])
    messages = [QUESTION, *search_turn, {"role": "system", "content": changes}]
    http.post("/v1/messages", json={"messages": messages, "tools": tools, "max_tokens": 5}).raise_for_status()
    (chat_input,) = client.requests[0].prompts
    assert [tool.name for tool in chat_input.tools] == ["read"]
    assert [tool.name for tool in chat_input.allowed_tools] == ["read", "b"]
    assert '"name": "a"' in chat_input.messages[-2]["content"]
    assert '"name": "b"' in chat_input.messages[-1]["content"]


@pytest.mark.parametrize(("settings", "expected_index"), [({}, 1), ({"ratio": 8}, 0), ({"memory": "append"}, 0)])
def test_initial_system_message_joins_the_system_prompt_if_the_server_compacts(build_app, settings, expected_index):
    client = StubGenerationClient(settings)
    messages = [QUESTION, {"role": "system", "content": "Directory: /src"}, make_assistant_message("A dam."), QUESTION]
    body = {"system": "Be terse.", "messages": messages, "max_tokens": 5}
    TestClient(build_app(client), base_url="http://127.0.0.1").post("/v1/messages", json=body).raise_for_status()
    contents = [message["content"] for message in client.requests[0].prompts[0].messages]
    assert [index for index, content in enumerate(contents) if "/src" in content] == [expected_index]


@pytest.mark.parametrize("path", MINIMAL_BODIES)
def test_image_is_a_placeholder_except_in_the_message_to_answer(proxy, path):
    image_message = make_user_message([IMAGE_PARTS[path]])
    tool_turn = build_tool_turn(path, [IMAGE_PARTS[path]])
    for history in (
        [image_message, make_assistant_message("A logo."), QUESTION],
        [image_message, QUESTION],
        [QUESTION, *tool_turn],
        [QUESTION, *build_tool_turn(path, "See the image."), image_message],
    ):
        proxy.post(path, **{HISTORY_FIELDS[path]: history}).raise_for_status()
        prompt = json.dumps(proxy.bodies[-1]["messages"])
        assert IMAGE_PLACEHOLDER in prompt
        assert "AAAA" not in prompt
    response = proxy.post(path, **{HISTORY_FIELDS[path]: [image_message]})
    assert response.status_code == 400
    assert "[0].content[0] is not supported: could not process image" in response.text


def test_history_with_an_image_can_be_compacted(proxy):
    history = [QUESTION, *build_tool_turn("responses", [IMAGE_PARTS["responses"]])]
    (item,) = proxy.post("responses/compact", input=history).json()["output"]
    proxy.post("responses", input=[item, QUESTION]).raise_for_status()
    assert IMAGE_PLACEHOLDER in json.dumps(proxy.bodies[-1]["messages"])


@pytest.mark.parametrize("path", MINIMAL_BODIES)
def test_lone_surrogate_becomes_a_replacement_character(proxy, path):
    history = [make_user_message("a\ud83d \ude00 😀\ud83d😀 \\ud83d \\\ud83d")]
    proxy.post(path, **{HISTORY_FIELDS[path]: history}).raise_for_status()
    assert proxy.bodies[-1]["messages"][0]["content"] == "a\ufffd \ufffd 😀\ufffd😀 \\ud83d \\\ufffd"


@pytest.mark.parametrize(
    ("path", "options", "expected_upstream_options"),
    [
        (
            "responses",
            {"truncation": "auto", "text": {"verbosity": "low"}, "include": ["file_search_call.results"]},
            {},
        ),
        ("responses", {"input": [{"type": "configuration_update", "reasoning": {"effort": "low"}}, QUESTION]}, {}),
        ("responses", {"ignore_eos": True, "top_k": 5}, {"ignore_eos": True, "top_k": 5}),
        (
            "completions",
            {
                "repetition_penalty": 1.0,
                "logprobs": None,
                "ignore_eos": True,
                "stream_options": {"include_usage": True},
            },
            {"repetition_penalty": 1.0, "ignore_eos": True},
        ),
        ("chat/completions", {"verbosity": "low", "stream_options": {"continuous_usage_stats": True}}, {}),
        ("chat/completions", {"num_ctx": 2048, "keep_alive": "5m", "mirostat": 0, "tfs_z": 1.0, "num_beams": 1}, {}),
        ("chat/completions", {"repeat_penalty": 1.2, "repeat_last_n": 64}, {"repetition_penalty": 1.2}),
        ("chat/completions", {"repeat_penalty": 1.2, "repeat_last_n": 0}, {}),
        ("chat/completions", {"think": False}, {"reasoning_effort": "none"}),
        ("chat/completions", {"format": "json"}, {"response_format": {"type": "json_object"}}),
        ("chat/completions", {"max_tokens": 256, "max_new_tokens": 16}, {"max_tokens": 16}),
    ],
)
def test_client_option_is_converted_or_ignored(proxy, path, options, expected_upstream_options):
    prompt_options = {"prompt": "A weir is"} if path == "completions" else {}
    for request_options in (prompt_options, prompt_options | options):
        proxy.post(path, **request_options).raise_for_status()
    assert proxy.bodies[1] == proxy.bodies[0] | expected_upstream_options


@pytest.mark.parametrize(
    ("path", "options", "expected_param"),
    [
        ("chat/completions", {"mirostat": 2}, "mirostat"),
        ("chat/completions", {"num_beams": 10}, "num_beams"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"tools": [NAMESPACE_TOOL | {"tools": [NAMESPACE_TOOL]}]}, "tools[0].tools[0].type"),
        ("responses", {"tools": [NAMESPACE_TOOL, FUNCTION_TOOL | {"name": "notes__read"}]}, "tools"),
        ("responses", {"tools": [NAMESPACE_TOOL | {"name": "n" * 129}]}, "tools[0].name"),
        ("responses", {"tools": [NAMESPACE_TOOL | {"tools": build_functions(1025)}]}, "tools"),
        ("responses", {"input": [{"type": "additional_tools", "tools": build_functions(1025)}, QUESTION]}, "tools"),
    ],
)
def test_option_that_cannot_be_honoured_returns_400(proxy, path, options, expected_param):
    response = proxy.post(path, stream=True, **options)
    assert (response.status_code, response.json()["error"]["param"]) == (400, expected_param)


@pytest.mark.parametrize(
    "upstream_error",
    [
        {"message": "Too many tokens.", "code": "context_length_exceeded"},
        {"message": "This model's maximum context length is 8192 tokens.", "code": 400},
        {"message": "Too many tokens.", "type": "exceed_context_size_error"},
    ],
)
@pytest.mark.parametrize("is_error_event", [False, True])
def test_upstream_overflow_is_reported_in_the_format_of_each_api(proxy, upstream_error, is_error_event):
    error_body = {"error": upstream_error}
    proxy.upstream_response = (200, [error_body]) if is_error_event else (400, error_body)
    for path in ("chat/completions", "responses"):
        response = proxy.post(path)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert proxy.post("messages").json()["error"]["message"].startswith("prompt is too long")
    first_event, *_, last_event = read_events(proxy.post("responses", stream=True).text)
    assert (first_event["type"], last_event["type"]) == ("response.created", "response.failed")
    assert last_event["response"]["error"]["code"] == "context_length_exceeded"


def test_other_upstream_error_is_not_an_overflow(proxy):
    proxy.upstream_response = (400, {"error": {"message": "The option context_size is unknown."}})
    response = proxy.post("responses", stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (400, None)


def test_anthropic_overflow_has_both_token_counts(build_app):
    http = TestClient(build_app(StubGenerationClient({"max_model_len": 100})), base_url="http://127.0.0.1")
    response = http.post("/v1/messages", json={"messages": [make_user_message("~" * 2_000_000)], "max_tokens": 5})
    assert re.match(r"prompt is too long: 2000000 tokens > 100 maximum", response.json()["error"]["message"])


@pytest.mark.parametrize("error", [None, CapacityError("too long")])
@pytest.mark.parametrize(
    ("path", "keepalive_pattern"),
    [("chat/completions", rb"\n\Z"), ("responses", rb"event: response.in_progress"), ("messages", rb"event: ping")],
)
def test_stream_sends_keepalives_before_and_during_generation(build_app, monkeypatch, path, keepalive_pattern, error):
    monkeypatch.setattr("kvcompact.server.event_stream.KEEPALIVE_INTERVAL_SECONDS", 0.01)
    chunks = []

    async def wait_for_keepalive():
        start_index = len(chunks)
        async with asyncio.timeout(60):
            while sum(bool(re.match(keepalive_pattern, chunk)) for chunk in chunks[start_index:]) < 3:
                await asyncio.sleep(0.01)

    async def send(message):
        chunks.append(message.get("body", b""))

    async def call_app():
        request_messages = asyncio.Queue()
        body = json.dumps(MINIMAL_BODIES[path] | {"stream": True}).encode()
        request_messages.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": "POST", "path": f"/v1/{path}", "headers": [], "query_string": b""}
        await build_app(StubGenerationClient({}, wait_for_keepalive, error))(scope, request_messages.get, send)

    asyncio.run(call_app())
    text = b"".join(chunks).decode()
    assert ("too long" if error else "Done.") in text
    if path == "responses":
        events = read_events(text)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert [index for index, event in enumerate(events) if event["type"] == "response.created"] == [0]
