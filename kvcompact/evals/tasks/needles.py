"""Needle-in-a-haystack tasks. None of these templates is used in training."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise

from kvcompact.evals.tasks.base import TaskInstance, TaskSpec
from kvcompact.evals.tasks.haystack import insert_needles, sample_haystack
from kvcompact.evals.tasks.needle_values import OCCUPATION_PARAPHRASES, sample_names, sample_values

# Each template is (text before the value, text after the value, question). The first is also the answer prefix.
NEEDLE_TEMPLATES = {
    "number": (
        ("The locker combination assigned to {} is", ".", "What is the locker combination assigned to {}?"),
        ("The gas meter at the home of {} shows", ".", "What does the gas meter at the home of {} show?"),
        ("{} holds the raffle entry numbered", ".", "Which raffle entry does {} hold?"),
    ),
    "uuid": (
        ("The backup volume owned by {} is labelled", ".", "How is the backup volume owned by {} labelled?"),
        ("The upload from {} was filed under", ".", "What was the upload from {} filed under?"),
        ("The certificate signed by {} carries the GUID", ".", "Which GUID does the certificate signed by {} carry?"),
    ),
    "prose": (
        ("{} spent the afternoon polishing the", " in the hallway.", "What did {} spend the afternoon polishing?"),
        ("From an uncle, {} inherited the", " and nothing else.", "What did {} inherit from an uncle?"),
        ("The costume that {} wore was meant to be the", ".", "What was the costume that {} wore meant to be?"),
    ),
}
# Each template is (statement, question, answer prefix). The statement and the question share no content word.
PARAPHRASE_TEMPLATES = (
    ("The neighbour who {} has just bought the {}.", "What was the {}'s latest purchase?", "The {} purchased the"),
    ("The neighbour who {} has mislaid the {}.", "Which possession is the {} missing?", "The {} is missing the"),
)
RULE_TEMPLATES = (
    'From now on, always end any letter to {} with the word "{}".',
    'Never sign a letter to {} with anything but the word "{}".',
    'Whenever you write to {}, you must close with the word "{}".',
)
# A multi-statement needle has this many statements, this many percentage points of depth apart.
STATEMENTS_PER_GROUP = 3
GROUP_DEPTH_STEP = 2
# The `length` task keeps its needles in a final block of this base size, plus this many tokens per needle.
CONTROL_BASE_TOKENS = 200
CONTROL_TOKENS_PER_NEEDLE = 60
NUM_TURNS = 10


@dataclass(frozen=True)
class Needle:
    statements: Sequence[str]
    question: str
    answer_prefix: str
    answers: Sequence[str]


def build_similar_needles(spec: TaskSpec) -> TaskInstance:
    """Build needles from one template, so that they differ only in a name and a value."""
    template = spec.rng.choice(NEEDLE_TEMPLATES[spec.task])
    names = sample_names(len(spec.depths), spec.rng)
    values = sample_values(spec.task, len(spec.depths), spec.rng)
    needles = [_fill_template(template, name, value) for name, value in zip(names, values, strict=True)]
    return _build_instance(spec, needles)


def build_mixed_needles(spec: TaskSpec) -> TaskInstance:
    """Build each needle from a different template. Templates repeat only once all have been used."""
    templates = [(kind, template) for kind, kind_templates in NEEDLE_TEMPLATES.items() for template in kind_templates]
    spec.rng.shuffle(templates)
    values_by_kind = {kind: sample_values(kind, len(spec.depths), spec.rng) for kind in NEEDLE_TEMPLATES}
    needles = [
        _fill_template(template, name, values_by_kind[kind].pop())
        for (kind, template), name in zip(cycle(templates), sample_names(len(spec.depths), spec.rng))
    ]
    return _build_instance(spec, needles)


def build_no_entity_needles(spec: TaskSpec) -> TaskInstance:
    """Build needles that contain no name, number or other entity that the entity patterns would detect."""
    template = spec.rng.choice(NEEDLE_TEMPLATES["prose"])
    needles = [_fill_template(template, f"the {occupation}", noun) for occupation, noun in _sample_occupations(spec)]
    return _build_instance(spec, needles)


def build_paraphrase_needles(spec: TaskSpec) -> TaskInstance:
    statement, question, answer_prefix = spec.rng.choice(PARAPHRASE_TEMPLATES)
    needles = [
        Needle(
            [statement.format(OCCUPATION_PARAPHRASES[occupation], noun)],
            question.format(occupation),
            answer_prefix.format(occupation),
            [noun],
        )
        for occupation, noun in _sample_occupations(spec)
    ]
    return _build_instance(spec, needles)


def build_rule_needles(spec: TaskSpec) -> TaskInstance:
    """Build needles that are instructions. Each question is a request that a rule applies to, without citing it."""
    names = sample_names(len(spec.depths), spec.rng)
    words = sample_values("prose", len(spec.depths), spec.rng)
    needles = [
        Needle(
            [spec.rng.choice(RULE_TEMPLATES).format(name, word)],
            f"Write a very short letter to {name}.",
            f"Dear {name}, all is well here. I close this letter to {name} with the word",
            [word],
        )
        for name, word in zip(names, words, strict=True)
    ]
    return replace(_build_instance(spec, needles), user_role_only=True)


def build_multi_value_needles(spec: TaskSpec) -> TaskInstance:
    """Build RULER's multi-value task (Hsieh et al., arXiv 2404.06654): list all of the values of one key."""
    numbers = sample_values("number", STATEMENTS_PER_GROUP * len(spec.depths), spec.rng)
    needles = []
    for name in sample_names(len(spec.depths), spec.rng):
        key = f"raffle entries of {name}"
        values = [numbers.pop() for _ in range(STATEMENTS_PER_GROUP)]
        statements = [f"Among the {key} is {value}." for value in values]
        needles.append(Needle(statements, f"List all the {key}.", f"The {len(values)} {key} are", values))
    return _build_instance(spec, needles)


def build_variable_tracking(spec: TaskSpec) -> TaskInstance:
    """Build RULER's variable-tracking task: list all of the variables in a chain of assignments."""
    codes = spec.rng.sample(range(26**4), STATEMENTS_PER_GROUP * len(spec.depths))
    variables = ["".join(string.ascii_uppercase[code // 26**digit % 26] for digit in range(4)) + "X" for code in codes]
    needles = []
    for value in sample_values("number", len(spec.depths), spec.rng):
        chain = [variables.pop() for _ in range(STATEMENTS_PER_GROUP)]
        statements = [f"Let {target} = {source}." for source, target in pairwise((value, *chain))]
        question = f"Which variables equal {value}, directly or through another?"
        needles.append(Needle(statements, question, f"The {len(chain)} variables that equal {value} are", chain))
    return _build_instance(spec, needles)


def build_length_control(spec: TaskSpec) -> TaskInstance:
    """Build one block of needles directly before the question, and pad the start of the context to `spec.length`.

    The block is identical at every length, so that only the amount of preceding text varies.
    """
    block_length = min(spec.length, CONTROL_BASE_TOKENS + CONTROL_TOKENS_PER_NEEDLE * len(spec.depths))
    instance = build_mixed_needles(replace(spec, length=block_length))
    padding = sample_haystack(spec, spec.length - block_length)[0] + "\n\n" if spec.length > block_length else ""
    examples = [replace(example, context=padding + example.context) for example in instance.examples]
    return replace(instance, examples=examples)


def build_conversation(spec: TaskSpec) -> TaskInstance:
    """Build evenly spaced needles, which consecutive turns ask for in random order."""
    depths = [100 * (index + 0.5) / NUM_TURNS for index in spec.rng.sample(range(NUM_TURNS), NUM_TURNS)]
    return replace(build_mixed_needles(replace(spec, depths=depths)), has_depths=False, is_conversation=True)


def _build_instance(spec: TaskSpec, needles: Sequence[Needle]) -> TaskInstance:
    group_width = GROUP_DEPTH_STEP * (len(needles[0].statements) - 1)
    statement_depths = [
        depth * (1 - group_width / 100) + offset
        for depth in spec.depths
        for offset in range(0, group_width + 1, GROUP_DEPTH_STEP)
    ]
    statements = [statement for needle in needles for statement in needle.statements]
    context = insert_needles(spec, statements, statement_depths)
    examples = [
        spec.create_example(context, needle.question, needle.answers, needle.answer_prefix) for needle in needles
    ]
    return TaskInstance(examples, statements, metric="all")


def _fill_template(template: tuple[str, str, str], subject: str, value: str) -> Needle:
    prefix, suffix, question = template
    prefix = prefix.format(subject)
    prefix = prefix[0].upper() + prefix[1:]
    return Needle([f"{prefix} {value}{suffix}"], question.format(subject), prefix, [value])


def _sample_occupations(spec: TaskSpec) -> list[tuple[str, str]]:
    """Return one (occupation, object noun) pair per depth."""
    occupations = spec.rng.sample(list(OCCUPATION_PARAPHRASES), len(spec.depths))
    return list(zip(occupations, sample_values("prose", len(spec.depths), spec.rng), strict=True))
