"""An OpenAI-compatible server on loopback whose responses come from a function, for the benchmarks and the tests."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from kvcompact.messages import Json

MockResponse = tuple[int, Any]  # A status code, and either a JSON body or a list of server-sent events.


@contextmanager
def run_mock_upstream(build_response: Callable[[Json], MockResponse]) -> Iterator[tuple[str, list[Json]]]:
    """Answer each POST with `build_response(body)`. Yield the base URL and the list of received request bodies."""
    request_bodies: list[Json] = []

    class MockRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.write_response(200, {"data": [{"id": "upstream-model"}]})

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request_bodies.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            self.write_response(*build_response(body))

        def write_response(self, status_code: int, payload: Any) -> None:
            if isinstance(payload, list):
                content_type = "text/event-stream"
                content = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in payload)
            else:
                content_type = "application/json"
                content = json.dumps(payload)
            self.send_response(status_code)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(content.encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), MockRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", request_bodies
        finally:
            server.shutdown()


def build_completion_response(message: Json, finish_reason: str = "stop") -> MockResponse:
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}], "usage": usage}
