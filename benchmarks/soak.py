"""Send one server a mix of conversations, cancellations and invalid requests, then check for page and memory leaks."""

import argparse
import json
import random
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from server_process import ServerProcess

from kvcompact.evals.filler import generate_filler_text
from kvcompact.settings import DEFAULT_MODEL, format_bytes

CHAT_PATH = "/v1/chat/completions"
NUM_CLIENTS = 8
MAX_TURNS = 10
SERVER_FLAGS = ("--ratio", 16, "--window", 128, "--kv-memory", "192MiB", "--disk-cache-size", "256MiB")
INVALID_BODIES = (
    b'{"messages": [',
    b"[" * 10_000,
    b'{"messages": []}',
    b'{"messages": [{"role": "user"}], "top_p": 7}',
)
REQUEST_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"n": 2, "temperature": 0.8, "top_p": 0.9},
    {"stop": " the", "logprobs": True, "top_logprobs": 5},
    {"response_format": {"type": "json_object"}},
)
# Mean resident memory may grow by this fraction from the second quarter of the requests to the last.
MAX_MEMORY_GROWTH = 0.05


def run_client(server: ServerProcess, num_requests: int, seed: int) -> tuple[Counter[str], list[float]]:
    """Return the number of requests with each outcome, and the server's resident memory after each request."""
    rng = random.Random(seed)
    outcomes = Counter[str]()
    memory_samples = []
    history: list[dict[str, str]] = []
    for _ in range(num_requests):
        random_value = rng.random()
        if len(history) >= 2 * MAX_TURNS or random_value > 0.95:
            # Start a new conversation, or branch from an earlier turn.
            del history[2 * rng.choice((0, rng.randrange(MAX_TURNS))) :]
        messages = [*history, {"role": "user", "content": generate_filler_text(rng, rng.choice((50, 300, 1500)))}]
        body = {"messages": messages, "max_tokens": rng.randint(1, 10)} | rng.choice(REQUEST_OPTIONS)
        if random_value < 0.2:
            assert server.http.post(CHAT_PATH, content=rng.choice(INVALID_BODIES)).status_code == 400
            outcomes["invalid"] += 1
        elif random_value < 0.4:
            send_and_disconnect(server, body | {"max_tokens": 500, "stream": rng.random() < 0.5}, rng.uniform(0.01, 1))
            outcomes["cancelled"] += 1
        else:
            response = server.http.post(CHAT_PATH, json=body).raise_for_status().json()
            history = [*messages, response["choices"][0]["message"]]
            outcomes["answered"] += 1
            outcomes["of them compacted"] += response["compaction"]["kv_tokens"] > 0
            outcomes["of them reused KV"] += response["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        memory_samples.append(server.get_metrics()["process_resident_memory_bytes"])
    return outcomes, memory_samples


def send_and_disconnect(server: ServerProcess, body: dict[str, Any], timeout: float) -> None:
    """Disconnect after the first line of the response, or after `timeout` seconds without data."""
    with (
        suppress(httpx.ReadTimeout),
        server.http.stream("POST", CHAT_PATH, json=body, timeout=httpx.Timeout(60, read=timeout)) as response,
    ):
        next(response.raise_for_status().iter_lines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=1000)
    options = parser.parse_args()
    requests_per_client = options.requests // NUM_CLIENTS
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(Path(directory, "home"), options.model, *SERVER_FLAGS) as server,
    ):
        with ThreadPoolExecutor(NUM_CLIENTS) as executor:
            results = list(executor.map(partial(run_client, server, requests_per_client), range(NUM_CLIENTS)))
        server.wait_for_metrics(lambda metrics: metrics["kv_pages_used"] == metrics["disk_cache_pending"] == 0)
        metrics = server.get_metrics()
        exit_status = server.stop()
        output = server.output
    print(json.dumps(sum((outcomes for outcomes, _ in results), Counter[str]())))
    print(f"{metrics['preemptions_total']:.0f} preemptions; {format_bytes(metrics['disk_cache_bytes'])} on disk")
    quarter_length = requests_per_client // 4
    quarter_means = [
        statistics.fmean(sample for _, samples in results for sample in samples[start : start + quarter_length])
        for start in range(0, 4 * quarter_length, quarter_length)
    ]
    print("Resident memory by quarter:", ", ".join(map(format_bytes, quarter_means)))
    print(output.splitlines()[-1])
    assert exit_status == 0 and "page audit clean, 0 in use" in output and "Traceback" not in output, output
    growth = quarter_means[3] / quarter_means[1] - 1
    assert growth <= MAX_MEMORY_GROWTH, f"resident memory grew by {growth:.1%}; the limit is {MAX_MEMORY_GROWTH:.0%}"


if __name__ == "__main__":
    main()
