"""Count the rules that remain verbatim in the prompt at least three compactions after the user stated them.

The rules and the other messages in data/ were written by a language model and were not used to build the detector.
The assistant never acknowledges a rule, and the last message has no terms for recall to search for.
"""

import argparse
import random
from itertools import batched
from pathlib import Path

from kvcompact import Memory
from kvcompact.evals.filler import generate_filler_text
from kvcompact.inputs import read_text
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.settings import DEFAULT_MODEL
from kvcompact.tokenization.chat import ChatTokenizer

DATA_DIRECTORY = Path(__file__).parent / "data"
MIN_COMPACTIONS = 3
# Each scenario is a number of rules per conversation and a token budget.
SCENARIOS = ((1, 1000), (10, 2000), (100, 4000), (100, 8000))


def count_retained_rules(
    memory: Memory, rules: tuple[str, ...], distractors: list[str], rng: random.Random
) -> tuple[int, int]:
    """Return how many of `rules` are in the compacted prompt, and how many are in its system message."""
    messages: list[dict[str, str]] = []

    def append_turn(user_text: str) -> None:
        messages.append({"role": "user", "content": user_text})
        messages.append({"role": "assistant", "content": generate_filler_text(rng, 200)})

    for rule in rules:
        append_turn(rng.choice(distractors))
        append_turn(rule)
    rules_end_index = len(messages)
    while True:
        append_turn(rng.choice(distractors))
        prepared = memory.prepare([*messages, {"role": "user", "content": "Go on."}])
        if sum(chunk.first > rules_end_index for chunk in prepared.chunks) >= MIN_COMPACTIONS:
            prompt_text = "\n".join(message["content"] for message in prepared.messages[:-1])
            system_text = "\n".join(message["content"] for message in prepared.messages if message["role"] == "system")
            return sum(rule in prompt_text for rule in rules), sum(rule in system_text for rule in rules)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rules", type=Path, default=DATA_DIRECTORY / "rules.txt")
    parser.add_argument("--others", type=Path, default=DATA_DIRECTORY / "not-rules.txt")
    options = parser.parse_args()
    rules = read_text(options.rules).splitlines()
    distractors = read_text(options.others).splitlines()
    token_counter = PromptRenderer(ChatTokenizer.load(options.model))
    for batch_size, budget in SCENARIOS:
        memory = Memory(budget, model=token_counter, embedder=None, log=False)
        rng = random.Random(0)
        counts = [count_retained_rules(memory, batch, distractors, rng) for batch in batched(rules, batch_size)]
        num_retained = sum(retained for retained, _ in counts)
        num_pinned = sum(pinned for _, pinned in counts)
        print(
            f"{batch_size:3} per conversation, budget {budget:,}: {num_retained} of {len(rules)} retained, "
            f"{num_pinned} of them pinned"
        )


if __name__ == "__main__":
    main()
