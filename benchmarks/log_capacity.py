"""Measure the round trips, waiting time and storage of a PostgreSQL log. $KVCOMPACT_STORE names an empty database."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from memory_speed import generate_messages

from kvcompact import Memory
from kvcompact.memory.embedding import Vectors
from kvcompact.memory.log_copy import COPIED_COLUMNS
from kvcompact.memory.postgres_pool import TimeoutConnection
from kvcompact.memory.resume_points import generate_id
from kvcompact.messages import Json

NUM_TURNS = 100


class RandomEmbedder:
    """Has the default embedder's dimensions, without its cost."""

    name = "random"

    def __call__(self, texts: Sequence[str]) -> Vectors:
        return np.random.default_rng(0).standard_normal((len(texts), 384), np.float32) / np.float32(384**0.5)


def time_round_trips(operation: Callable[[], object]) -> list[float]:
    """Return the duration in seconds of each wait for the database during `operation`. A batch waits 3 times."""
    durations = []
    wait = TimeoutConnection.wait

    def record_wait(*arguments: Any, **options: Any) -> Any:
        start_time = time.perf_counter()
        result = wait(*arguments, **options)
        durations.append(time.perf_counter() - start_time)
        return result

    with patch.object(TimeoutConnection, "wait", record_wait):
        operation()
    return durations


def print_medians(label: str, samples: list[list[float]]) -> None:
    milliseconds = 1000 * statistics.median(map(sum, samples))
    print(
        f"  {label}: at most {statistics.median(map(len, samples)):g} round trips, {milliseconds:,.0f} ms", flush=True
    )


def run_turn(memory: Memory, messages: list[Json]) -> None:
    memory.record(memory.prepare(messages[:-1], owner=generate_id("resp")), messages[-1])


def get_table_bytes(memory: Memory) -> int:
    sql = "SELECT sum(pg_total_relation_size(name)) FROM unnest(CAST(? AS regclass[])) AS name"
    return int(memory.log.execute_sql(sql, list(COPIED_COLUMNS))[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[200, 5000])
    options = parser.parse_args()
    replicas = [Memory("4k", embedder=RandomEmbedder()) for _ in range(2)]
    log = replicas[0].log
    if not log.database.is_remote or log.list_sessions():
        parser.error("KVCOMPACT_STORE must be the URL of an empty PostgreSQL database")
    for length in options.lengths:
        print(f"A conversation of {length:,} messages")
        messages = generate_messages(length + 2 * NUM_TURNS + 2, random.Random(length))
        samples = []
        table_bytes = []
        for turn in range(NUM_TURNS + 2):
            samples.append(time_round_trips(partial(run_turn, replicas[turn % 2], messages[: length + 2 * turn])))
            table_bytes.append(get_table_bytes(replicas[0]))
        print_medians("import", samples[:1])
        print_medians("first turn on another replica", samples[1:2])
        print_medians(f"median of {NUM_TURNS} alternating turns", samples[2:])
        text_bytes = sum(len(message["content"].encode()) for message in messages[-2 * NUM_TURNS :])
        stored_bytes = table_bytes[-1] - table_bytes[1]
        print(f"  storage per turn: {stored_bytes // NUM_TURNS:,} bytes, for {text_bytes // NUM_TURNS} bytes of text")
        print_medians("deletion", [time_round_trips(partial(log.delete_sessions, log.get_owner_sessions()))])
        log.execute_sql(f"VACUUM FULL {', '.join(COPIED_COLUMNS)}")


if __name__ == "__main__":
    main()
