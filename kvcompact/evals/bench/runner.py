"""Runs a workload on an engine, and records the arrival time of every token."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import psutil
import torch

from kvcompact.errors import CapacityError
from kvcompact.evals.bench.engines import TimedEngine
from kvcompact.evals.bench.workloads import Conversation, PromptGenerator, Workload
from kvcompact.evals.results import Results
from kvcompact.settings import BENCH_MAX_ROUNDS, BENCH_WORKLOAD_SECONDS
from kvcompact.tokenization.prompt import Prompt

WARM_UP_OUTPUT_TOKENS = 4

_request_ids = itertools.count()


@dataclass
class _RunningTurn:
    conversation_index: int
    turn_index: int
    token_ids: list[int]  # The prompt, and the output so far.
    start_time: float = field(default_factory=lambda: time.perf_counter())
    token_times: list[float] = field(default_factory=list)

    def create_row(self, num_cached_tokens: int) -> Results:
        gaps = [end - start for start, end in itertools.pairwise(self.token_times)]
        return {
            "conversation": self.conversation_index,
            "turn": self.turn_index + 1,
            "prompt_tokens": len(self.token_ids) - len(self.token_times),
            "cached_tokens": num_cached_tokens,
            "output_tokens": len(self.token_times),
            "ttft_s": self.token_times[0] - self.start_time,
            "itl_s": sum(gaps) / len(gaps),
            "max_itl_s": max(gaps),
        }


def run_workload(
    engine: TimedEngine, workload: Workload, generator: PromptGenerator, num_rounds: int | None, device_type: str
) -> Iterator[tuple[float, Results | None]]:
    """Yield the completed fraction of `workload` after its warm-up, and after each round with that round's record.

    Without `num_rounds`, rounds stop at BENCH_MAX_ROUNDS, or once they have taken BENCH_WORKLOAD_SECONDS.
    """
    if workload.sequence_tokens > engine.max_sequence_tokens:
        raise CapacityError(
            f"a sequence of {workload.sequence_tokens:,} tokens exceeds the {engine.max_sequence_tokens:,} "
            "that the context limit and the pool allow"
        )
    max_rounds = num_rounds or BENCH_MAX_ROUNDS
    first_turns = [
        Conversation(conversation.turn_inputs[:1], conversation.num_prefix_tokens)
        for conversation in generator.create_conversations(workload, 0)
    ]
    run_conversations(engine, first_turns, min(WARM_UP_OUTPUT_TOKENS, workload.output_tokens))
    engine.pop_peak_usage()
    yield 1 / (max_rounds + 1), None
    total_seconds = 0.0
    for round_index in range(1, max_rounds + 1):
        conversations = generator.create_conversations(workload, round_index)
        initial_cpu_seconds = _get_other_cpu_seconds()
        start_time = time.perf_counter()
        rows = run_conversations(engine, conversations, workload.output_tokens)
        seconds = time.perf_counter() - start_time
        total_seconds += seconds
        is_timed_out = not num_rounds and total_seconds >= BENCH_WORKLOAD_SECONDS
        record = {"seconds": seconds, "other_cpu_seconds": _get_other_cpu_seconds() - initial_cpu_seconds, "rows": rows}
        record |= engine.pop_peak_usage() | _measure_memory(device_type)
        yield 1 if is_timed_out else (round_index + 1) / (max_rounds + 1), record
        if is_timed_out:
            return


def run_conversations(engine: TimedEngine, conversations: Sequence[Conversation], output_tokens: int) -> list[Results]:
    """Return one row per request. Each conversation sends its next turn as soon as its reply is complete."""
    running_turns: dict[int, _RunningTurn] = {}
    rows = []

    def start_turn(conversation_index: int, turn_index: int, history_ids: list[int]) -> None:
        conversation = conversations[conversation_index]
        if turn_index < len(conversation.turn_inputs):
            request_id = next(_request_ids)
            token_ids = history_ids + conversation.turn_inputs[turn_index]
            running_turns[request_id] = _RunningTurn(conversation_index, turn_index, list(token_ids))
            engine.add_request(request_id, Prompt(token_ids, conversation.num_prefix_tokens), output_tokens)

    for index in range(len(conversations)):
        start_turn(index, 0, [])
    while running_turns:
        outputs = engine.step()
        arrival_time = time.perf_counter()
        for request_id, token_ids, num_cached_tokens in outputs:
            turn = running_turns[request_id]
            turn.token_ids += token_ids
            turn.token_times += [arrival_time] * len(token_ids)
            if len(turn.token_times) == output_tokens:
                rows.append(running_turns.pop(request_id).create_row(num_cached_tokens))
                start_turn(turn.conversation_index, turn.turn_index + 1, turn.token_ids)
    return rows


def _list_own_processes() -> list[psutil.Process]:
    process = psutil.Process()
    return [process, *process.children(recursive=True)]


def _get_other_cpu_seconds() -> float:
    """Return the CPU time that the machine has spent outside this process and its subprocesses."""
    machine_times = psutil.cpu_times()
    own_times = [process.cpu_times() for process in _list_own_processes()]
    return machine_times.user + machine_times.system - sum(times.user + times.system for times in own_times)


def _measure_memory(device_type: str) -> Results:
    """Both sizes include the subprocesses of an engine. The GPU's also includes other programs."""
    memory = {"process_bytes": sum(process.memory_info().rss for process in _list_own_processes())}
    if device_type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        memory["device_bytes"] = total_bytes - free_bytes
    return memory
