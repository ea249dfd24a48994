"""The tasks of Lost in the Middle (Liu et al., arXiv 2307.03172): retrieval from a list of similar entries."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain

from kvcompact.errors import InputError
from kvcompact.evals.filler import generate_filler_text
from kvcompact.evals.matching import contains_answer
from kvcompact.evals.tasks.base import TaskInstance, TaskSpec
from kvcompact.evals.tasks.needle_values import OBJECT_NOUNS, generate_uuid, sample_names
from kvcompact.evals.tasks.sources import RetrievalExample
from kvcompact.inputs import EvalExample

MAX_ANSWER_TOKENS = 32
_TOWN_PREFIXES = "Ash Brack Cold Dun Elm Fair Glen Hart Ives Kirk Lark Mor Nether Oak Pen Ros Stan Thorn Up Wend"
_TOWN_SUFFIXES = "bridge combe dale field ford gate haven holm mere minster stead thorpe wold worth"


def build_key_value_retrieval(spec: TaskSpec) -> TaskInstance:
    """Build a JSON object from the pairs in `spec.sources`, or from random UUIDs, and query one key per depth."""
    rng = spec.rng
    pairs: Iterator[tuple[str, str]]
    if source_pairs := spec.sources.key_value_pairs:
        pairs = iter(rng.sample(source_pairs, min(len(source_pairs), spec.length)))
    else:
        pairs = ((generate_uuid(rng), generate_uuid(rng)) for _ in range(spec.length))
    # If `pairs` is exhausted here, `_arrange_entries` raises the error.
    gold_pairs = [next(pairs, ("", "")) for _ in spec.depths]

    def format_pair(pair: tuple[str, str]) -> str:
        return "\n " + json.dumps(dict([pair]), ensure_ascii=False)[1:-1] + ","

    lines = _arrange_entries(spec, [*map(format_pair, gold_pairs)], map(format_pair, pairs), "pairs")
    context = "Here is a JSON object.\n{" + "".join(lines).removesuffix(",") + "\n}"
    examples = [
        spec.create_example(context, f'Which value does the key "{key}" have?', [value], f'The entry is "{key}":')
        for key, value in gold_pairs
    ]
    return TaskInstance(examples)


def build_multi_document_qa(spec: TaskSpec) -> TaskInstance:
    """Build a list of documents with one gold passage per depth.

    The selected questions' distractors are used first, and then other questions' passages, which are easier.
    """
    rng = spec.rng
    candidates: Iterator[RetrievalExample]
    if source_examples := spec.sources.retrieval_examples:
        candidates = iter(rng.sample(source_examples, min(len(source_examples), spec.length)))
    else:
        candidates = _generate_retrieval_examples(spec)
    # If `candidates` is exhausted here, `_arrange_entries` raises the error.
    selected = [next(candidates, RetrievalExample("", (), "")) for _ in spec.depths]
    hard_distractors = [passage for example in selected for passage in example.distractors]
    easy_distractors = (example.gold_passage for example in candidates)
    answers = [answer for example in selected for answer in example.answers]
    heading = "\n\nDocument: "
    distractors = (
        heading + passage
        for passage in chain(rng.sample(hard_distractors, len(hard_distractors)), easy_distractors)
        if not any(contains_answer(passage, answer) for answer in answers)
    )
    gold_documents = [heading + example.gold_passage for example in selected]
    documents = _arrange_entries(spec, gold_documents, distractors, "passages")
    context = "".join(documents).lstrip()
    examples = [
        EvalExample(
            context,
            f"\n\nAnswer from the documents: {example.question.rstrip('?')}?",
            example.answers,
            task=spec.task,
            max_new_tokens=MAX_ANSWER_TOKENS,
        )
        for example in selected
    ]
    return TaskInstance(examples, [document.strip() for document in documents], penalize_distractors=False)


def _generate_retrieval_examples(spec: TaskSpec) -> Iterator[RetrievalExample]:
    """Yield an infinite sequence of synthetic questions about towns. The first `len(spec.depths)` answers differ."""
    rng = spec.rng
    towns = [prefix + suffix for prefix in _TOWN_PREFIXES.split() for suffix in _TOWN_SUFFIXES.split()]
    founders = chain(sample_names(len(spec.depths), rng), iter(lambda: sample_names(1, rng)[0], None))
    for index, founder in enumerate(founders):
        epoch, town_index = divmod(index, len(towns))
        if town_index == 0:
            rng.shuffle(towns)
        town = f"{towns[town_index]} {epoch + 1}" if epoch else towns[town_index]
        passage = (
            f"{town}\n{town} is a market town of {rng.randint(2, 90)},{rng.randint(100, 999)} people. "
            f"It was founded by {founder} in {rng.randint(1100, 1890)}, "
            f"and its museum has a {rng.choice(OBJECT_NOUNS)}. "
        )
        passage += generate_filler_text(rng, 1)[:200].rpartition(" ")[0] + "."
        yield RetrievalExample(f"Who founded {town}", (founder,), passage)


def _arrange_entries(
    spec: TaskSpec, gold_entries: Sequence[str], distractors: Iterator[str], entry_type: str
) -> list[str]:
    """Take the number of `distractors` that comes closest to `spec.length`, and insert `gold_entries` by depth."""
    remaining_tokens = spec.count_haystack_tokens("".join(gold_entries))
    entries = []
    for distractor in distractors:
        num_tokens = len(spec.tokenizer.encode_text(distractor))
        if 2 * remaining_tokens < num_tokens:
            break
        remaining_tokens -= num_tokens
        entries.append(distractor)
    else:
        raise InputError(f"--data has too few {entry_type} for a context of {spec.length:,} tokens")
    indices = [round(depth / 100 * len(entries)) for depth in spec.depths]
    for index, gold_entry in reversed(list(zip(indices, gold_entries, strict=True))):
        entries.insert(index, gold_entry)
    return entries
