"""Time the import of a long conversation and the memory layer's overhead per turn, in Python and over HTTP."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from mock_upstream import build_completion_response, run_mock_upstream
from server_process import ServerProcess

from kvcompact import Memory
from kvcompact.evals.filler import generate_filler_text
from kvcompact.messages import Json

NUM_TURNS = 40


def generate_messages(num_messages: int, rng: random.Random) -> list[Json]:
    return [
        {"role": ("user", "assistant")[index % 2], "content": generate_filler_text(rng, rng.randint(60, 240))}
        for index in range(num_messages)
    ]


def time_turns(send_turn: Callable[[list[Json]], object], messages: list[Json], history_length: int) -> str:
    """Return a latency summary. The first turn imports `history_length` messages, and each later turn adds two."""
    durations = []
    for end_index in range(history_length + 1, len(messages), 2):
        start_time = time.perf_counter()
        send_turn(messages[:end_index])
        durations.append(time.perf_counter() - start_time)
    import_seconds, *turn_seconds = durations
    return (
        f"first turn {import_seconds:.1f} s; then median {1000 * statistics.median(turn_seconds):.0f} ms, "
        f"maximum {1000 * max(turn_seconds):.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--budget", default="4k")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "home", "conversations.sqlite3")
        memory = Memory(options.budget, log=log_path)

        def record_turn(history: list[Json]) -> None:
            memory.record(memory.prepare(history), "Yes.")

        for length in options.lengths:
            messages = generate_messages(length + 4 * NUM_TURNS, random.Random(length))
            summary = time_turns(record_turn, messages[: -2 * NUM_TURNS], length)
            print(f"{length:6,} messages, Python: {summary}", flush=True)
        with (
            run_mock_upstream(lambda _: build_completion_response({"content": "Yes."})) as (url, _),
            ServerProcess(
                log_path.parent, "--backend", url, "--memory", "append", "--budget", options.budget
            ) as server,
        ):

            def post_turn(history: list[Json]) -> None:
                server.http.post("/v1/chat/completions", json={"messages": history, "model": "any"}).raise_for_status()

            summary = time_turns(post_turn, messages, length + 2 * NUM_TURNS)
            print(f"{length:6,} messages, HTTP after a restart: {summary}")


if __name__ == "__main__":
    main()
