"""Replay tau-bench's agent runs through `append`, and count the retained changes and the prefilled tokens.

Only a tokenizer runs. A change is a successful call of a tool in `--write-tools`. It counts as retained if the prompt
has its id on one line with the tool's name, or in the call or its result. A prompt's prefill is its tokens after the
prefix that it shares with the previous prompt.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from statistics import median

from kvcompact import Memory
from kvcompact.errors import CapacityError
from kvcompact.evals.profile.conversation import generate_conversation
from kvcompact.inputs import read_text
from kvcompact.memory.embedding import SentenceEncoder
from kvcompact.messages import Json, read_messages
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.serving.protocol import ChatInput
from kvcompact.settings import DEFAULT_EMBEDDER, DEFAULT_MODEL
from kvcompact.tokenization.chat import ChatTokenizer, get_common_prefix_length

RUN_TO_BUDGET_RATIO = 3
# The prefill count skips a run whose budget would exceed the system prompt by fewer tokens than this.
MIN_AVAILABLE_TOKENS = 400
ID_PATTERN = re.compile(r'"(?:reservation|order)_id": ?"([^"]+)"|(certificate_\d+) added')


def iter_requests(messages: list[Json]) -> Iterator[list[Json]]:
    """Yield the messages before each reply, and then all of them."""
    yield from (messages[:index] for index, message in enumerate(messages) if message["role"] == "assistant")
    if messages[-1]["role"] != "assistant":
        yield messages


def find_changes(messages: list[Json], write_tools: str) -> list[tuple[str, str]]:
    """Return the tool name and the id of each completed change."""
    return [
        (message["name"], match[1] or match[2])
        for message in messages
        if message["role"] == "tool" and re.match(write_tools, message["name"])
        if (match := ID_PATTERN.search(message["content"]))
    ]


def has_change(prompt: list[Json], name: str, change_id: str) -> bool:
    lines = []
    for message in read_messages(prompt):
        lines += [f"{call.name} {call.arguments}" for call in message.tool_calls]
        lines += [f"{message.name} {message.text}"] if message.role == "tool" else message.text.splitlines()
    return any(name in line and change_id in line for line in lines)


def count_changes(memory: Memory, runs: list[list[Json]], write_tools: str, is_replayed: bool) -> str:
    """Check every request of each run if `is_replayed`, and otherwise only the last."""
    counts: Counter[str] = Counter()
    for run in runs:
        for messages in iter_requests(run) if is_replayed else [run]:
            counts["requests"] += 1
            try:
                prompt = memory.prepare(messages, now=False, store=False).messages
            except CapacityError:
                counts["rejected"] += 1
                continue
            changes = find_changes(messages, write_tools)
            counts["changes"] += len(changes)
            counts["retained"] += sum(has_change(prompt, *change) for change in changes)
    return "{retained:,} of {changes:,} changes in {requests:,} requests, {rejected:,} rejected".format_map(counts)


def count_prefill(tokenizer: ChatTokenizer, prompts: Iterator[list[Json]]) -> list[int]:
    counts = []
    previous_ids: list[int] = []
    for prompt in prompts:
        token_ids = PromptRenderer(tokenizer).render_prompt(ChatInput(prompt), None).token_ids
        counts.append(len(token_ids) - get_common_prefix_length(previous_ids, token_ids))
        previous_ids = token_ids
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a JSON list of runs, each with its messages under `traj`")
    parser.add_argument("--runs", type=int, nargs=2, default=(0, None), metavar=("START", "END"))
    parser.add_argument("--budget", type=int, default=1500, help="for counting changes")
    parser.add_argument("--write-tools", default="book|cancel|update|send|modify|return|exchange", metavar="PATTERN")
    parser.add_argument("--chat-tokens", type=int, default=0, help="also replay a generated chat at a budget of 4,030")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--embedder", default="none", help=f"such as {DEFAULT_EMBEDDER}")
    options = parser.parse_args()
    runs = [run["traj"] for run in json.loads(read_text(options.file))[slice(*options.runs)]]
    tokenizer = ChatTokenizer.load(options.model)
    renderer = PromptRenderer(tokenizer)
    embedder = None if options.embedder == "none" else SentenceEncoder(options.embedder)

    def create_memory(budget: int) -> Memory:
        return Memory(budget, model=renderer, embedder=embedder, log=False)

    def count_memory_prefill(messages: list[Json], budget: int) -> list[int]:
        memory = create_memory(budget)
        return count_prefill(
            tokenizer, (memory.prepare(request, now=False).messages for request in iter_requests(messages))
        )

    for label, selected_runs in (("with", runs), ("without", [run[1:] for run in runs])):
        for mode, is_replayed in (("every step", True), ("whole run at once", False)):
            summary = count_changes(create_memory(options.budget), selected_runs, options.write_tools, is_replayed)
            print(f"{label} the system prompt, {mode}: {summary}", flush=True)
    joined_runs = [[*group[0], *(message for run in group[1:] for message in run[1:])] for group in batched(runs, 5)]
    for label, selected_runs in (("single", runs), ("joined", joined_runs)):
        ratios = []
        for run in selected_runs:
            budget = renderer.count_prompt(run, ()) // RUN_TO_BUDGET_RATIO
            if budget - renderer.count_prompt(run[:2], ()) >= MIN_AVAILABLE_TOKENS:
                full_tokens = sum(count_prefill(tokenizer, iter_requests(run)))
                ratios.append(sum(count_memory_prefill(run, budget)) / full_tokens)
        if ratios:
            print(
                f"prefill relative to a cached full prompt, {len(ratios)} {label} runs: "
                f"median {median(ratios):.2f}, maximum {max(ratios):.2f}",
                flush=True,
            )
    if options.chat_tokens:
        counts = count_memory_prefill(generate_conversation(renderer, options.chat_tokens, 0), 4030)
        print(f"chat of {len(counts)} turns: median prefill {median(counts):,.0f} tokens, total {sum(counts):,}")


if __name__ == "__main__":
    main()
