"""Serve 16 concurrent conversations from a KV pool that fits 5 uncompacted, and ask each for its needle."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from server_process import ServerProcess

from kvcompact.evals.matching import contains_answer
from kvcompact.evals.tasks.items import build_sweep_item
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.inputs import EvalExample
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.settings import DEFAULT_MODEL, format_bytes, parse_token_count
from kvcompact.tokenization.chat import ChatTokenizer

NUM_CONVERSATIONS = 16
POOL_CAPACITY_CONVERSATIONS = 5
# Tokens per conversation for the questions and the replies.
DIALOGUE_TOKENS = 150
# A conversation counts as resident if more than this fraction of its next prompt is a prefix cache hit.
MIN_CACHED_FRACTION = 0.95
ARM_FLAGS = (("--kv", "none"), ("--ratio", "16", "--window", "256"))


def request_reply(server: ServerProcess, messages: list[dict[str, str]]) -> tuple[str, float]:
    """Return the reply and the fraction of prompt tokens that were a prefix cache hit."""
    body = {"messages": messages, "max_tokens": 48, "temperature": 0}
    response = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    usage = response["usage"]
    cached_fraction = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    return response["choices"][0]["message"]["content"], cached_fraction


def measure_two_turns(server: ServerProcess, examples: list[EvalExample]) -> str:
    conversations = [[{"role": "user", "content": example.context + example.question}] for example in examples]
    with ThreadPoolExecutor(len(examples)) as executor:
        first_turn_start = time.monotonic()
        max_running = 0.0
        futures = [executor.submit(request_reply, server, messages) for messages in conversations]
        while wait(futures, 0.2).not_done:
            max_running = max(max_running, server.get_metrics()["requests_running"])
        second_turn_start = time.monotonic()
        replies = [future.result()[0] for future in futures]
        for messages, reply in zip(conversations, replies, strict=True):
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Are you sure?"}]
        second_replies = executor.map(partial(request_reply, server), conversations)
        num_resident = sum(cached_fraction > MIN_CACHED_FRACTION for _, cached_fraction in second_replies)
    second_turn_seconds = time.monotonic() - second_turn_start
    num_found = sum(
        contains_answer(reply, example.answers[0]) for reply, example in zip(replies, examples, strict=True)
    )
    return (
        f"{max_running:.0f} concurrent, {server.get_metrics()['preemptions_total']:.0f} preemptions, "
        f"{num_found} needles found in {second_turn_start - first_turn_start:.0f} s; "
        f"{num_resident} resident at the next turn, which took {second_turn_seconds:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=parse_token_count, default="4k")
    parser.add_argument("--haystack", type=Path)
    options = parser.parse_args()
    tokenizer = ChatTokenizer.load(options.model)
    sources = TaskSources.from_files(options.haystack, ())
    examples = []
    for index in range(NUM_CONVERSATIONS):
        depth = 100 * (index + 0.5) / NUM_CONVERSATIONS
        item = build_sweep_item(tokenizer, "number", options.tokens, [depth], sources, 0, index)
        examples.append(item.instance.examples[0])
    conversation_bytes = TransformersModel.load(options.model).get_uncompacted_bytes(options.tokens + DIALOGUE_TOKENS)
    pool_bytes = POOL_CAPACITY_CONVERSATIONS * conversation_bytes
    print(f"{NUM_CONVERSATIONS} conversations of {options.tokens:,} tokens in {format_bytes(pool_bytes)}")
    for flags in ARM_FLAGS:
        arguments = (options.model, *flags, "--kv-memory", pool_bytes, "--no-disk-cache")
        with tempfile.TemporaryDirectory() as directory, ServerProcess(Path(directory, "home"), *arguments) as server:
            print(f"{' '.join(flags)}: {measure_two_turns(server, examples)}", flush=True)


if __name__ == "__main__":
    main()
