"""The input and output types of a task builder."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from kvcompact.errors import ConfigError
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.inputs import EvalExample
from kvcompact.tokenization.chat import ChatTokenizer

# Tokens that a prediction may use beyond the reference answer, so that a distractor after the answer is detected.
EXTRA_ANSWER_TOKENS = 8


@dataclass(frozen=True)
class TaskSpec:
    tokenizer: ChatTokenizer
    task: str
    length: int  # The context length in tokens, including the chat template's header.
    depths: Sequence[float]  # Needle positions, as percentages of the context.
    sources: TaskSources
    rng: random.Random

    def count_haystack_tokens(self, needle_text: str) -> int:
        """Return the number of tokens of `length` that remain after `needle_text`."""
        num_needle_tokens = len(self.tokenizer.encode_context(needle_text).token_ids)
        if num_needle_tokens >= self.length:
            raise ConfigError(
                f"--lengths {self.length} is too short: the needles of {self.task} take {num_needle_tokens} tokens; "
                "increase --lengths or use fewer --depths"
            )
        return self.length - num_needle_tokens

    def create_example(self, context: str, question: str, answers: Sequence[str], answer_prefix: str) -> EvalExample:
        max_new_tokens = len(self.tokenizer.encode_text(", and ".join(answers))) + EXTRA_ANSWER_TOKENS
        return EvalExample(context, "\n\n" + question, tuple(answers), answer_prefix, self.task, max_new_tokens)


@dataclass(frozen=True)
class TaskInstance:
    examples: list[EvalExample]  # All with the same context.
    atomic_segments: Sequence[str] = ()  # Substrings of the context that are never split between messages.
    user_role_only: bool = False  # Whether the atomic segments must be in user messages.
    metric: str = "any"
    penalize_distractors: bool = True  # Whether a prediction that contains another example's answer scores 0.
    has_depths: bool = True  # Whether there is one example for each of the spec's depths.
    is_conversation: bool = False  # Whether the examples are consecutive turns, instead of independent questions.
