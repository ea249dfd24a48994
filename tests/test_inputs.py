"""Parsing of input files and of token and byte quantities."""

import gzip
import json
import random

import pytest

from kvcompact.errors import InputError, KvcompactError
from kvcompact.inputs import EvalExample, read_examples
from kvcompact.settings import parse_bytes, parse_token_count

LINE = '{"context": "서울\u2028x", "question": "q?", "answer": "a"}'
EXAMPLE = EvalExample("서울\u2028x", "q?", ("a",))


@pytest.fixture
def parse_examples(tmp_path):
    def write_and_read(content, name="rows.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("template", ["{0}\n{0}", "\ufeff{0}\r\n{0}\r\n", "\n{0}\n  \n{0}\n\n", "{0}\r{0}\r"])
def test_line_endings_bom_blank_lines_and_gzip_are_accepted(parse_examples, template):
    content = template.format(LINE).encode()
    assert parse_examples(content) == parse_examples(gzip.compress(content), "rows.jsonl.gz") == [EXAMPLE, EXAMPLE]


def test_pandas_and_lost_in_the_middle_records_are_accepted(parse_examples):
    line = (
        '{"context": "c", "question": "q", "answer": [7, 1.50], "answer_prefix": null, "max_new_tokens": 32.0, "id": 1}'
    )
    assert parse_examples(line) == [EvalExample("c", "q", ("7", "1.50"), max_new_tokens=32)]
    retrieval_record = {"question": "q", "answers": ["a"], "ctxs": [{"title": "T", "text": "body"}]}
    assert parse_examples(json.dumps(retrieval_record)) == [EvalExample("T\nbody\n\n", "q", ("a",))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINE + "\n\n{oops", "line 3: not JSON"),
        (f"[{LINE}]", "line 1: expected one JSON object"),
        ('{"question": "q", "answer": "a"}', '"context" is missing'),
        ('{"context": ["c"], "question": "q", "answer": "a"}', r'"context" must be a string, not \[.c.\]'),
        ('{"context": "c", "question": "q", "answer": []}', '"answer" must be'),
        ('{"context": "c", "question": "q", "answer": " "}', '"answer" must be'),
        ('{"context": "\\ud83d", "question": "q", "answer": "a"}', "surrogate"),
        (LINE[:-1] + ', "max_new_tokens": 0}', "positive integer"),
        ("[" * 100_000, "nested too deeply"),
        (LINE.encode("utf-16"), "not UTF-8"),
        ('{"context": "c"}'.encode("utf-16-le"), "UTF-16"),
        ("\n \n", "is empty"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_reports_the_cause(parse_examples, content, message):
    with pytest.raises(InputError, match=message):
        parse_examples(content)


def test_fuzzed_input_parses_or_raises_a_kvcompact_error(parse_examples):
    rng = random.Random(0)
    outcomes = set()
    fragments = ["", '"', "[", "]", "{}", "null", "true", "1e999", "-", "\\", "\n", ",", ".", "k", "²", "9" * 5000]
    for _ in range(1500):
        parse, text = rng.choice(
            [(parse_examples, LINE[:-1] + ', "max_new_tokens": 5}'), (parse_token_count, "1.5k"), (parse_bytes, "4GiB")]
        )
        start = rng.randrange(len(text))
        try:
            parse(text[:start] + rng.choice(fragments) + text[start + rng.randrange(4) :])
            outcomes.add("parsed")
        except KvcompactError:
            outcomes.add("rejected")
    assert outcomes == {"parsed", "rejected"}


def test_token_and_byte_quantities_parse_units():
    assert [parse_token_count(text) for text in ("8k", "1.5K", " 512", 7, "1.001k")] == [8000, 1500, 512, 7, 1001]
    assert [parse_bytes(text) for text in ("4GiB", "1.5 gb", "512MiB")] == [4 * 2**30, 1_500_000_000, 2**29]
