"""Print an input file for `kvcompact eval` on one kind of text. No question uses a phrasing from training.

`needles` inserts the sweep's needles into a book. `json` is a generated table. `tool` is real tool output from
tau-bench's published runs. `code` asks for the parameters of Python functions, and `quote` for the rest of a line.
"""

import argparse
import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from kvcompact.evals.tasks.items import build_sweep_item
from kvcompact.evals.tasks.needle_values import OBJECT_NOUNS, sample_names
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.inputs import EvalExample, read_text
from kvcompact.settings import DEFAULT_MODEL, parse_token_count
from kvcompact.tokenization.chat import ChatTokenizer

MIN_QUESTIONS_PER_CONTEXT = 7
MAX_QUESTIONS_PER_CONTEXT = 20
MAX_CANDIDATE_CONTEXTS = 20_000
NEEDLE_DEPTHS = [12.5 * index for index in range(9)]


class ExtractedQuestion(NamedTuple):
    text: str
    answer_prefix: str
    answer: str


ContextGenerator = Callable[[list[Path], random.Random], Iterator[str]]
QuestionExtractor = Callable[[str], Iterator[ExtractedQuestion]]


def extract_lookup_questions(context: str) -> Iterator[ExtractedQuestion]:
    """For each JSON object whose first value is unique in `context`, ask for its other string values."""
    for match in re.finditer(r"\{", context):
        try:
            (id_field, id_value), *other_items = json.JSONDecoder().raw_decode(context, match.start())[0].items()
        except ValueError:
            continue
        if not isinstance(id_value, str) or context.count(f'"{id_value}"') != 1:
            continue
        for field, value in other_items:
            if isinstance(value, str) and len(value) > 2:
                yield ExtractedQuestion(
                    f"Give the {field} that goes with {id_field} {id_value}.",
                    f'The "{field}" that goes with "{id_value}" is:',
                    value,
                )


def extract_badge_questions(context: str) -> Iterator[ExtractedQuestion]:
    """Ask for each employee's badge. The answer prefix copies the table's text, which a small model needs."""
    for answer_prefix, name, badge in re.findall(r'("employee": "([^"]+)",\s+"badge":) "(\w+)"', context):
        yield ExtractedQuestion(f"Give the badge of {name}.", answer_prefix, badge)


def extract_signature_questions(context: str) -> Iterator[ExtractedQuestion]:
    for name, first_parameter, other_parameters in re.findall(r"def (\w+)\((\w+,) ([^()\n]{8,90})\)", context):
        if context.count(f"def {name}(") == 1:
            yield ExtractedQuestion(
                f"Write out the signature of the function {name}.", f"def {name}({first_parameter}", other_parameters
            )


def extract_quote_questions(context: str) -> Iterator[ExtractedQuestion]:
    for line in map(str.strip, context.split("\n")[1:-1]):
        prefix = line[: len(line) // 2].rpartition(" ")[0].strip()
        if 30 <= len(line) <= 100 and len(prefix) > 5 and context.count(prefix) == 1:
            yield ExtractedQuestion(
                f"Quote, word for word, the line of the file that begins with: {prefix}",
                prefix,
                line[len(prefix) :].strip(),
            )


def generate_employee_tables(_: list[Path], rng: random.Random) -> Iterator[str]:
    while True:
        employees = [
            {
                "employee": name,
                "badge": str(rng.randrange(10**5, 10**6)),
                "desk": rng.randbytes(3).hex(),
                "mascot": rng.choice(OBJECT_NOUNS),
            }
            for name in sample_names(33, rng)
        ]
        yield json.dumps(employees, indent=rng.choice((None, 1)))


def sample_tool_outputs(paths: list[Path], rng: random.Random) -> Iterator[str]:
    messages = (message for path in paths for run in json.loads(read_text(path)) for message in run["traj"])
    contents = (message["content"] for message in messages if message["role"] == "tool")
    tool_results = list(dict.fromkeys(content for content in contents if "{" in content))
    while True:
        yield "\n".join(f"Tool result: {result}" for result in rng.sample(tool_results, 30))


def sample_file_excerpts(paths: list[Path], rng: random.Random) -> Iterator[str]:
    while True:
        path = rng.choice(paths)
        text = read_text(path)
        line_start = text.rfind("\n", 0, rng.randrange(len(text))) + 1
        yield f"Contents of {path.name}:\n{text[line_start:]}"


TEXT_KINDS: dict[str, tuple[ContextGenerator, QuestionExtractor]] = {
    "json": (generate_employee_tables, extract_badge_questions),
    "tool": (sample_tool_outputs, extract_lookup_questions),
    "code": (sample_file_excerpts, extract_signature_questions),
    "quote": (sample_file_excerpts, extract_quote_questions),
}


def generate_examples(
    kind: str, paths: list[Path], tokenizer: ChatTokenizer, num_tokens: int, seed: int
) -> Iterator[EvalExample]:
    if kind == "needles":
        sources = TaskSources(read_text(paths[0]))
        for sample_index in count():
            item = build_sweep_item(tokenizer, "mixed", num_tokens, NEEDLE_DEPTHS, sources, seed, sample_index)
            yield from item.instance.examples
    rng = random.Random(seed)
    generate_contexts, extract_questions = TEXT_KINDS[kind]
    used_questions: set[ExtractedQuestion] = set()
    for text in islice(generate_contexts(paths, rng), MAX_CANDIDATE_CONTEXTS):
        token_ids = tokenizer.encode_text(text[: 12 * num_tokens])
        if len(token_ids) < num_tokens:
            continue
        context = tokenizer.decode(token_ids[:num_tokens])
        questions = [question for question in extract_questions(context) if question not in used_questions]
        if len(questions) < MIN_QUESTIONS_PER_CONTEXT:
            continue
        for question in rng.sample(questions, min(len(questions), MAX_QUESTIONS_PER_CONTEXT)):
            used_questions.add(question)
            max_new_tokens = len(tokenizer.encode_text(question.answer)) + 4
            yield EvalExample(
                context, f"\n\n{question.text}", (question.answer,), question.answer_prefix, kind, max_new_tokens
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("needles", *TEXT_KINDS))
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--tokens", type=parse_token_count, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tokenizer = ChatTokenizer.load(DEFAULT_MODEL)
    examples = generate_examples(options.kind, options.files, tokenizer, options.tokens, options.seed)
    for record in map(asdict, islice(examples, options.rows)):
        print(json.dumps({"answer": record.pop("answers")} | record))


if __name__ == "__main__":
    main()
