"""The `copy` task: a long output that must equal a part of the context."""

from kvcompact.evals.tasks.base import TaskInstance, TaskSpec
from kvcompact.evals.tasks.haystack import insert_needles
from kvcompact.evals.tasks.needle_values import sample_names, sample_values

COPY_TOKENS = 500


def build_copy_task(spec: TaskSpec) -> TaskInstance:
    """Insert a ledger at a random depth, and ask for a copy. Its random entries cannot be predicted without it."""
    rng = spec.rng
    lines: list[str] = []
    while len(lines) < 2 or spec.tokenizer.count_text_tokens("\n".join(lines[1:])) < min(COPY_TOKENS, spec.length / 4):
        (noun,) = sample_values("prose", 1, rng)
        lines.append(f"{sample_names(1, rng)[0]} paid {rng.randint(100, 99_999)} for the {noun}.")
    ledger = "\n".join(["\nLedger:", *lines, "End of the ledger.\n"])
    context = insert_needles(spec, [ledger], [rng.uniform(0, 100)])
    # The answer prefix extends into the second line, so that the model copies instead of commenting.
    first_name, remainder = "\n".join(lines[1:]).split(" ", 1)
    question = "Copy the ledger above exactly, with all of its lines."
    example = spec.create_example(context, question, [remainder], f"Ledger:\n{lines[0]}\n{first_name}")
    return TaskInstance([example], [ledger], metric="prefix", has_depths=False)
