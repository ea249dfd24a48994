"""Measure the time and memory that `kvcompact serve` needs to reject oversized requests. Linux only.

The script starts a server on loopback and passes unknown arguments to `serve`. For each request, it prints the wall
time, the server's CPU time, and the server's peak resident memory above idle. It exits with 1 if a request is not
rejected within MAX_SECONDS of CPU time and MAX_MEGABYTES. Wall time is not checked: it depends on other processes.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from server_process import ServerProcess

from kvcompact.settings import DEFAULT_MODEL

MAX_SECONDS = 2
MAX_MEGABYTES = 300
CHAT_PATH = "/v1/chat/completions"
PROMPT_FIELDS = {
    CHAT_PATH: "messages",
    "/v1/completions": "prompt",
    "/v1/responses": "input",
    "/v1/responses/compact": "input",
    "/v1/responses/input_tokens": "input",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
}


class RequestMeasurement(NamedTuple):
    status_code: int
    wall_seconds: float
    cpu_seconds: float
    megabytes: float


def build_body(path: str, text: str = "Hello", count: int = 1) -> dict[str, Any]:
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index in range(count)]
    field = PROMPT_FIELDS[path]
    token_option = "max_output_tokens" if field == "input" else "max_tokens"
    return {field: [text] * count if field == "prompt" else messages, token_option: 1}


def generate_oversized_bodies(path: str, settings: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    base = build_body(path)
    unknown_keys = dict.fromkeys(map(str, range(900_000)), 0)
    yield "3,000,000 words", build_body(path, "word " * 3_000_000)
    yield "900,000 unknown keys", base | unknown_keys
    yield "900,000 nested keys", base | {"stream_options": unknown_keys}
    yield "4,000,000 empty lists", base | {"metadata": [[]] * 4_000_000}
    yield (
        "415,000 objects, 215,000 arrays",
        base | {"metadata": [{"a": {"a": {"a": {"a": {"a": 0}}}}}] * 83_000 + [[0]] * 215_000},
    )
    yield "nesting of 300 levels", base | {"metadata": json.loads("[" * 300 + "]" * 300)}
    yield "300,000 messages or prompts", build_body(path, "a", 300_000)
    yield "100,000 tools", base | {"tools": [{"type": "function", "name": "look"}] * 100_000}
    yield "1,000,000 stop strings", base | {"stop_sequences" if "messages" in path else "stop": ["a"] * 1_000_000}
    yield "a body of 20 MB", build_body(path, "word " * 4_000_000)
    if "max_model_len" not in settings:
        return
    yield "1,500,000 words", build_body(path, "word " * 1_500_000)
    yield "3,000,000 emoji", build_body(path, "\U0001f642" * 3_000_000)
    # Where the history can be compacted, these are valid requests.
    if "memory" not in settings and not path.endswith("/compact"):
        yield "3,000,000 words in 101 messages", build_body(path, "word " * 30_000, 101)
        yield "199,999 messages or prompts", build_body(path, "a", 199_999)


def read_megabytes(process_id: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())[0]) * 1024 / 1e6


def read_cpu_seconds(process_id: int) -> float:
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_request(
    server: ServerProcess, path: str, body: dict[str, Any], idle_megabytes: float
) -> RequestMeasurement:
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    process_id = server.process.pid
    Path(f"/proc/{process_id}/clear_refs").write_text("5")  # Resets VmHWM.
    cpu_start = read_cpu_seconds(process_id)
    wall_start = time.perf_counter()
    status_code = server.http.post(path, content=content).status_code
    wall_seconds = time.perf_counter() - wall_start
    cpu_seconds = read_cpu_seconds(process_id) - cpu_start
    return RequestMeasurement(
        status_code, wall_seconds, cpu_seconds, read_megabytes(process_id, "VmHWM") - idle_megabytes
    )


def print_measurement(path: str, name: str, measurement: RequestMeasurement) -> None:
    status_code, wall_seconds, cpu_seconds, megabytes = measurement
    print(f"{path:28}{name:34}{status_code:4}{wall_seconds:7.2f} s wall{cpu_seconds:7.2f} s CPU{megabytes:6.0f} MB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options, serve_arguments = parser.parse_known_args()
    refusals = []
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(Path(directory) / "home", options.model, *serve_arguments) as server,
    ):
        settings = server.http.get("/v1/models").json()["data"][0]
        for path in (CHAT_PATH, "/v1/messages/count_tokens"):
            server.http.post(path, json=build_body(path)).raise_for_status()
        # A large refusal trims the heap, so memory freed after the model's loading is not counted as idle.
        server.http.post(CHAT_PATH, content=b" " * 2**21)
        idle_megabytes = read_megabytes(server.process.pid, "VmRSS")
        for path in PROMPT_FIELDS:
            for name, body in generate_oversized_bodies(path, settings):
                refusals.append(measure_request(server, path, body, idle_megabytes))
                print_measurement(path, name, refusals[-1])
        schema = {"enum": [f"value-{index}" for index in range(29_500)]}
        response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = build_body(CHAT_PATH) | {"n": 128, "response_format": response_format}
        accepted = measure_request(server, CHAT_PATH, body, read_megabytes(server.process.pid, "VmRSS"))
        print_measurement(CHAT_PATH, "431 kB enum, n=128 (accepted)", accepted)
    worst = RequestMeasurement(*map(max, zip(*refusals, strict=True)))
    print_measurement("maximum", f"of {len(refusals)} refusals", worst)
    all_refused = all(refusal.status_code in (400, 413) for refusal in refusals)
    return int(not (all_refused and worst.cpu_seconds <= MAX_SECONDS and worst.megabytes <= MAX_MEGABYTES))


if __name__ == "__main__":
    sys.exit(main())
