"""RULER's 13 tasks (Hsieh et al., arXiv 2404.06654), with its structure, parameters and scoring.

The prompts are worded differently from RULER's, and the words come from the model's vocabulary.
"""

import math
import random
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import cycle, islice, pairwise
from typing import Literal

from kvcompact.errors import ConfigError, InputError
from kvcompact.evals.tasks.base import TaskInstance, TaskSpec
from kvcompact.evals.tasks.haystack import insert_needles
from kvcompact.evals.tasks.needle_values import OBJECT_NOUNS, sample_values
from kvcompact.evals.tasks.ruler_rows import get_default_metric, get_max_new_tokens
from kvcompact.inputs import EvalExample
from kvcompact.tokenization.chat import ChatTokenizer

NOISE_LINE = "The road is long. The sea is wide. The night is dark. On we walk. Over the hill and home."
NUM_ESSAY_DEPTHS = 40
CHAIN_LENGTH = 5
CHAIN_EXAMPLE_LINES = 15
NUM_COMMON_WORDS = 10
# Below this length, `cwe` repeats its words less often.
MIN_FULL_CWE_LENGTH = 4000
FWE_TOKENS_PER_WORD = 50
QA_INSTRUCTION = "Use the documents to answer the question. Reply with the answer alone."


@dataclass(frozen=True)
class NeedleTask:
    haystack: Literal["noise", "essay", "needles"]
    key_kind: Literal["words", "uuid"] = "words"
    value_kind: Literal["number", "uuid"] = "number"
    num_keys: int = 1
    values_per_key: int = 1
    num_queries: int = 1


NEEDLE_TASKS = {
    "niah_single_1": NeedleTask("noise"),
    "niah_single_2": NeedleTask("essay"),
    "niah_single_3": NeedleTask("essay", value_kind="uuid"),
    "niah_multikey_1": NeedleTask("essay", num_keys=4),
    "niah_multikey_2": NeedleTask("needles"),
    "niah_multikey_3": NeedleTask("needles", "uuid", "uuid"),
    "niah_multivalue": NeedleTask("essay", values_per_key=4),
    "niah_multiquery": NeedleTask("essay", num_keys=4, num_queries=4),
}


def build_needle_task(spec: TaskSpec) -> TaskInstance:
    task = NEEDLE_TASKS[spec.task]
    noun = task.value_kind
    # A line takes at least eight tokens, so there are enough distractors for any length.
    num_keys = task.num_keys + (spec.length // 8 if task.haystack == "needles" else 0)
    keys = _sample_word_pairs(spec, num_keys) if task.key_kind == "words" else sample_values("uuid", num_keys, spec.rng)
    entries = list(zip(cycle(keys), sample_values(noun, num_keys * task.values_per_key, spec.rng)))
    statements = [f"One of the registered {noun}s for {key} is: {value}." for key, value in entries]
    num_needles = task.num_keys * task.values_per_key
    needles = spec.rng.sample(statements[:num_needles], num_needles)
    distractors = statements[num_needles:] or [NOISE_LINE]
    *leading_keys, last_key = queried_keys = keys[: task.num_queries]
    query = f"{', '.join(leading_keys)}, and {last_key}" if leading_keys else last_key
    answers = [value for key, value in entries if key in queried_keys]
    subject, verb = (f"the registered {noun}s", "are") if len(answers) > 1 else (f"the registered {noun}", "is")
    introduction = f"Read the text below carefully. You will be asked about {subject} that it contains.\n"
    if task.haystack == "essay":
        depths = [100 * step / (NUM_ESSAY_DEPTHS - 1) for step in spec.rng.sample(range(NUM_ESSAY_DEPTHS), num_needles)]
        essay_spec = replace(spec, length=spec.length - spec.tokenizer.count_text_tokens(introduction))
        context = introduction + insert_needles(essay_spec, needles, depths)
    else:
        context = _fit_context(
            spec, lambda size, rng: introduction + _insert_lines(list(islice(cycle(distractors), size)), needles, rng)
        )
    question = f"\nWhat {verb}{' all' if len(answers) > 1 else ''} {subject} for {query} in the text above?"
    answer_prefix = f"T{subject[1:]} for {query} in the text above {verb}"
    return _build_instance(spec, context, question, answer_prefix, answers, needles)


def build_variable_tracking(spec: TaskSpec) -> TaskInstance:
    """Build one chain of four hops in lines of noise, after a solved example."""

    def sample_chain(name_length: int) -> tuple[list[str], list[str], str, str]:
        """Return the variables, their assignments, the question and the answer prefix."""
        names = [code.upper() for code in _sample_codes(spec.rng, CHAIN_LENGTH, name_length)]
        value = spec.rng.randint(10_000, 99_999)
        lines = [f"VAR {names[0]} = {value}", *(f"VAR {target} = VAR {source}" for source, target in pairwise(names))]
        question = f"\nQuestion: Which variables are assigned the value {value} in the text above?"
        answer_prefix = (
            f"Answer: By the chain in the text above, the {CHAIN_LENGTH} variables that get the value {value} are:"
        )
        return names, lines, question, answer_prefix

    introduction = "Follow the chain of variable assignments in the text below.\n\n"
    names, lines, question, answer_prefix = sample_chain(3)
    example_text = _insert_lines([NOISE_LINE] * min(CHAIN_EXAMPLE_LINES, spec.length // 250), lines, spec.rng)
    example = f"{introduction}{example_text}{question} {answer_prefix} {' '.join(names)}\n\n"
    names, lines, question, answer_prefix = sample_chain(5)
    context = _fit_context(
        spec, lambda size, rng: example + introduction + _insert_lines([NOISE_LINE] * size, lines, rng)
    )
    return _build_instance(spec, context, question, answer_prefix, names, lines)


def build_common_words(spec: TaskSpec) -> TaskInstance:
    """Build a numbered list in which ten words occur 30 times and the others 3 times, after a solved example."""
    is_full = spec.length >= MIN_FULL_CWE_LENGTH
    num_example_words, *example_repeats = (40, 10, 3) if is_full else (20, 3, 1)
    common_repeats, uncommon_repeats = (30, 3) if is_full else (6, 1)
    # An entry takes at least three tokens.
    num_words = num_example_words + NUM_COMMON_WORDS + spec.length // (3 * uncommon_repeats)
    vocabulary = _list_vocabulary_words(spec.tokenizer)
    all_words = (
        spec.rng.sample(vocabulary, num_words) if num_words <= len(vocabulary) else _sample_word_pairs(spec, num_words)
    )
    example_words = all_words[:num_example_words]
    words = all_words[num_example_words:]
    question = f"\nQuestion: Which {NUM_COMMON_WORDS} words occur most often in the list above?"
    answer_prefix = f"Answer: The {NUM_COMMON_WORDS} words that occur most often in the list are:"

    def format_entries(entries: Sequence[str]) -> str:
        return " ".join(f"{number}. {word}" for number, word in enumerate(entries, 1))

    def format_list(list_words: list[str], repeats: Sequence[int], rng: random.Random) -> str:
        entries = list_words[:NUM_COMMON_WORDS] * repeats[0] + list_words[NUM_COMMON_WORDS:] * repeats[1]
        rng.shuffle(entries)
        return (
            f"Some words in this numbered list occur more often than others. Remember those.\n{format_entries(entries)}"
        )

    example_list = format_list(example_words, example_repeats, spec.rng)
    example = f"{example_list}{question} {answer_prefix} {format_entries(example_words[:NUM_COMMON_WORDS])}\n"
    repeats = common_repeats, uncommon_repeats
    context = _fit_context(
        spec, lambda size, rng: example + format_list(words[: NUM_COMMON_WORDS + size], repeats, rng)
    )
    return _build_instance(spec, context, question, answer_prefix, words[:NUM_COMMON_WORDS])


def build_frequent_words(spec: TaskSpec) -> TaskInstance:
    """Build coded words whose counts follow Zipf's law with exponent 2. The most frequent one is the noise "..."."""
    words = ["...", *_sample_codes(spec.rng, max(4, spec.length // FWE_TOKENS_PER_WORD - 1), 6)]

    def build_context(size: int, rng: random.Random) -> str:
        counts = [int(size / rank**2 / (math.pi**2 / 6)) for rank in range(1, len(words) + 1)]
        entries = [word for word, count in zip(words, counts, strict=True) for _ in range(count)]
        rng.shuffle(entries)
        return f"Count each coded word in this text, and find the three most frequent. {' '.join(entries)}"

    # From this size on, the three answers and the next word all have different counts.
    context = _fit_context(spec, build_context, min_size=80)
    question = "\nQuestion: Ignoring the dots '...', which three coded words occur most often above? Do not explain."
    return _build_instance(spec, context, question, "Answer: The three most frequent coded words are:", words[1:4])


def build_question_answering(spec: TaskSpec) -> TaskInstance:
    """Shuffle one question's documents among others, which are first taken from the same article."""
    examples = spec.sources.get_qa_examples(spec.task)
    # A token has at least two characters on average, so these documents fit.
    candidates = [example for example in examples if sum(map(len, example.documents)) < 2 * spec.length]
    all_documents = dict.fromkeys(document for example in examples for document in example.documents)
    example = spec.rng.choice(candidates or examples)
    related = spec.rng.sample(example.related_documents, len(example.related_documents))
    others = spec.rng.sample(list(all_documents), min(len(all_documents), spec.length))
    distractors = [document for document in dict.fromkeys(related + others) if document not in example.documents]
    if not distractors:
        raise InputError(f"--data has no documents for {spec.task} besides those of one question")

    def build_context(size: int, rng: random.Random) -> str:
        documents = [*example.documents, *islice(cycle(distractors), size)]
        rng.shuffle(documents)
        return "\n\n".join(
            [QA_INSTRUCTION, *(f"Document {number}:\n{text}" for number, text in enumerate(documents, 1))]
        )

    question = f"\n\n{QA_INSTRUCTION}\n\nQuestion: {example.question}"
    return _build_instance(spec, _fit_context(spec, build_context), question, "Answer:", example.answers)


RULER_BUILDERS: dict[str, Callable[[TaskSpec], TaskInstance]] = {
    **dict.fromkeys(NEEDLE_TASKS, build_needle_task),
    "vt": build_variable_tracking,
    "cwe": build_common_words,
    "fwe": build_frequent_words,
    "qa_1": build_question_answering,
    "qa_2": build_question_answering,
}


def _build_instance(
    spec: TaskSpec, context: str, question: str, answer_prefix: str, answers: Sequence[str], needles: Sequence[str] = ()
) -> TaskInstance:
    example = EvalExample(context, question, tuple(answers), answer_prefix, spec.task, get_max_new_tokens(spec.task))
    return TaskInstance([example], needles, metric=get_default_metric(spec.task), has_depths=False)


def _fit_context(spec: TaskSpec, build_context: Callable[[int, random.Random], str], min_size: int = 0) -> str:
    """Return the result of `build_context` for about the largest size at which it has at most `spec.length` tokens."""
    seed = spec.rng.random()

    def count_tokens(size: int) -> int:
        return len(spec.tokenizer.encode_context(build_context(size, random.Random(seed))).token_ids)

    min_tokens = count_tokens(min_size)
    if min_tokens > spec.length:
        raise ConfigError(f"--lengths {spec.length} is too short: {spec.task} takes at least {min_tokens} tokens")
    extra_size = 16
    for _ in range(3):  # The token count is nearly linear in the size.
        extra_tokens = max(1, count_tokens(min_size + extra_size) - min_tokens)
        extra_size = math.ceil(extra_size * (spec.length - min_tokens) / extra_tokens)
    while count_tokens(min_size + extra_size) > spec.length:
        extra_size -= 1 + extra_size // 200
    return build_context(min_size + extra_size, random.Random(seed))


def _insert_lines(lines: list[str], needles: Sequence[str], rng: random.Random) -> str:
    """Join `lines` and `needles`, with the needles at random indices and in their given order."""
    for index, needle in zip(sorted(rng.sample(range(len(lines) + len(needles)), len(needles))), needles, strict=True):
        lines.insert(index, needle)
    return "\n".join(lines)


def _sample_codes(rng: random.Random, count: int, length: int) -> list[str]:
    """Return `count` distinct strings of `length` lowercase letters."""
    numbers = rng.sample(range(26**length), count)
    return ["".join(string.ascii_lowercase[number // 26**digit % 26] for digit in range(length)) for number in numbers]


def _sample_word_pairs(spec: TaskSpec, count: int) -> list[str]:
    """Return `count` distinct pairs of hyphenated words."""
    words = _list_vocabulary_words(spec.tokenizer)
    if count > len(words) ** 2:
        raise ConfigError(
            f"the tokenizer has {len(words)} English words, too few for {spec.task} at {spec.length:,} tokens"
        )
    index_pairs = (divmod(number, len(words)) for number in spec.rng.sample(range(len(words) ** 2), count))
    return [f"{words[first]}-{words[second]}" for first, second in index_pairs]


@lru_cache(maxsize=1)
def _list_vocabulary_words(tokenizer: ChatTokenizer) -> list[str]:
    """Return the lowercase tokens that are whole words, which is assumed if they also occur with a final "s"."""
    tokens = {token[1:] for token in tokenizer.tokenizer.get_vocab() if re.fullmatch("[Ġ▁][a-z]{5,}", token)}
    return sorted(
        {token for token in tokens if f"{token}s" in tokens} | {noun.replace(" ", "") for noun in OBJECT_NOUNS}
    )
