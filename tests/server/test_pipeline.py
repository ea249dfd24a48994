"""The request pipeline's streaming and cleanup, called through ASGI with a stub `GenerationClient`."""

import asyncio
import json

import pytest

from kvcompact.server.admission import ServerLimits
from kvcompact.server.app import create_app
from kvcompact.serving.protocol import ChoiceDelta


class StubGenerationClient:
    """Acts as its own stream, which yields `first_text` and then raises `error`, or without one never ends."""

    def __init__(self, error=None, first_text="some"):
        self.error = error
        self.first_text = first_text
        self.is_closed = False

    def get_settings(self):
        return {}

    def collect_metrics(self):
        return []

    async def start_generation(self, request):
        return self

    async def __aiter__(self):
        yield ChoiceDelta(0, self.first_text)
        while not self.error:
            await asyncio.sleep(0)
            yield ChoiceDelta(0, "more")
        raise self.error

    def close(self):
        self.is_closed = True


def send_request(client, stream, max_messages=None):
    """Return the ASGI messages that the application sends to a caller that stops reading after `max_messages`."""
    sent_messages = []

    async def send(message):
        if len(sent_messages) == max_messages:
            await asyncio.Future()
        sent_messages.append(message)

    async def call_app():
        request_messages = asyncio.Queue()
        body = json.dumps({"prompt": "x", "stream": stream}).encode()
        request_messages.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
        await create_app(client, ["m"], ServerLimits(client_timeout=0.1), None)(scope, request_messages.get, send)

    asyncio.run(call_app())
    return sent_messages


@pytest.mark.parametrize("max_messages", [0, 3])
def test_generation_is_closed_when_the_caller_stops_reading(max_messages):
    client = StubGenerationClient()
    assert len(send_request(client, stream=True, max_messages=max_messages)) == max_messages
    assert client.is_closed


@pytest.mark.parametrize("stream", [False, True])
def test_failure_during_generation_returns_an_error_without_its_details(stream):
    client = StubGenerationClient(RuntimeError("private detail"))
    start_message, *body_messages = send_request(client, stream)
    body = b"".join(message["body"] for message in body_messages)
    assert start_message["status"] == (200 if stream else 500)
    assert client.is_closed
    assert b'"server_error"' in body
    assert b"private detail" not in body


def test_unicode_line_separators_stay_within_one_event_line():
    text = "a\u2028b\u2029c\x85d\r\ne"
    _, first_message, *_ = send_request(StubGenerationClient(RuntimeError(), text), stream=True)
    data_line, empty_line = first_message["body"].decode().splitlines()
    assert json.loads(data_line.removeprefix("data: "))["choices"][0]["text"] == text
    assert not empty_line
