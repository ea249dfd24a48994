"""The workloads of `kvcompact bench`. Prompts are token ids, so every engine receives the same input."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from kvcompact.evals.filler import generate_filler_text
from kvcompact.tokenization.chat import ChatTokenizer

# The new tokens of a `batch` request, after its cached context.
QUESTION_TOKENS = 32
# Each text starts with this many random tokens, so that no other text is a prefix cache hit for it.
RANDOM_PREFIX_TOKENS = 8
MIN_CORPUS_TOKENS = 20_000
CHARACTERS_PER_TOKEN = 6


@dataclass(frozen=True)
class Conversation:
    """The prompt of a turn is the previous prompt, then the engine's reply to it, then the turn's input."""

    turn_inputs: list[list[int]]
    num_prefix_tokens: int  # The chat header and any system prompt, which are never compacted.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The field names are keys in results.json."""

    kind: str
    context_tokens: int  # The prompt of `single`, each cached context of `batch`, or the system prompt of `agent`.
    output_tokens: int
    concurrency: int = 1
    turns: int = 1
    turn_tokens: int = 0  # The mean number of new tokens per turn, after the context.

    @property
    def name(self) -> str:
        if self.kind == "agent":
            return f"agent, {self.concurrency} x {self.turns} turns"
        count = f"{self.concurrency} x " if self.kind == "batch" else ""
        return f"{self.kind}, {count}{self.context_tokens:,} tokens"

    @property
    def sequence_tokens(self) -> int:
        """The length of each conversation after its last reply."""
        return self.context_tokens + self.turns * (self.turn_tokens + self.output_tokens)


@dataclass(frozen=True)
class PromptGenerator:
    corpus_ids: list[int]
    header_ids: list[int]
    reply_start_ids: list[int]
    reply_end_ids: list[int]
    seed: int

    @classmethod
    def from_tokenizer(cls, tokenizer: ChatTokenizer, workloads: Sequence[Workload], seed: int) -> Self:
        num_tokens = max(MIN_CORPUS_TOKENS, *(workload.sequence_tokens for workload in workloads))
        corpus_ids = tokenizer.encode_text(generate_filler_text(random.Random(seed), CHARACTERS_PER_TOKEN * num_tokens))
        return cls(corpus_ids, tokenizer.encode_context("").token_ids, *tokenizer.turn_separators, seed)

    def create_conversations(self, workload: Workload, round_index: int) -> list[Conversation]:
        """Return the conversations of one round. Round 0 is the warm-up, which caches what the later rounds reuse."""
        return [self._create_conversation(workload, round_index, index) for index in range(workload.concurrency)]

    def _create_conversation(self, workload: Workload, round_index: int, index: int) -> Conversation:
        # The warm-up of `single` has the first context of `batch`, which saves one prefill per length.
        context_key = {"single": f"single {round_index}" if round_index else "0", "batch": index, "agent": "system"}
        context_rng = random.Random(f"{self.seed} {workload.context_tokens} {context_key[workload.kind]}")
        context_end_ids = self.reply_start_ids if workload.kind == "single" else []
        context_ids = self._sample_tokens(context_rng, workload.context_tokens, self.header_ids, context_end_ids)
        num_prefix_tokens = len(context_ids) if workload.kind == "agent" else len(self.header_ids)
        rng = random.Random(f"{self.seed} {workload.name} {round_index} {index}")
        turn_inputs = [
            self._sample_tokens(rng, length, self.reply_end_ids if turn else [], self.reply_start_ids)
            for turn, length in enumerate(_sample_turn_lengths(workload, rng))
        ]
        turn_inputs[0] = context_ids + turn_inputs[0]
        return Conversation(turn_inputs, min(num_prefix_tokens, len(context_ids)))

    def _sample_tokens(self, rng: random.Random, length: int, start_ids: list[int], end_ids: list[int]) -> list[int]:
        """Return exactly `length` tokens: `start_ids`, prose from a random offset of the corpus, and `end_ids`."""
        offset = rng.randrange(len(self.corpus_ids))
        prose_ids = [self.corpus_ids[(offset + index) % len(self.corpus_ids)] for index in range(length)]
        token_ids = start_ids + rng.choices(self.corpus_ids, k=RANDOM_PREFIX_TOKENS) + prose_ids
        return (token_ids[: max(0, length - len(end_ids))] + end_ids)[:length]


def _sample_turn_lengths(workload: Workload, rng: random.Random) -> list[int]:
    """Return lengths from 0.5 to 1.5 times `turn_tokens` whose mean is `turn_tokens`, so that agents desynchronize."""
    deviations = [rng.randint(0, workload.turn_tokens // 2) for _ in range(workload.turns // 2)]
    deviations += [-deviation for deviation in deviations] + [0] * (workload.turns % 2)
    rng.shuffle(deviations)
    return [workload.turn_tokens + deviation for deviation in deviations]
