"""RULER's tasks, scoring and data files."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pytest

from kvcompact.errors import ConfigError, InputError
from kvcompact.evals.scoring import METRICS
from kvcompact.evals.tasks.items import build_sweep_item, list_samples
from kvcompact.evals.tasks.ruler import NEEDLE_TASKS
from kvcompact.evals.tasks.ruler_rows import convert_ruler_row, get_default_metric
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.settings import RULER_TASK_NAMES
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny

LENGTH = 10_000


@pytest.fixture(scope="module")
def tokenizer():
    return ChatTokenizer(tiny.build_tokenizer())


@pytest.fixture(scope="module")
def data_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qa")

    def create_paragraph(number):
        questions = [
            {"question": f"What is fact {number}?", "answers": [{"text": f"value {number}."}] * 2},
            {"question": "Unanswerable?", "answers": [], "is_impossible": True},
        ]
        return {"context": f"Fact {number} is value {number}. {tiny.generate_prose(1, number)[:150]}", "qas": questions}

    articles = [{"paragraphs": [create_paragraph(10 * row + column) for column in range(10)]} for row in range(20)]
    (directory / "squad.json").write_text(json.dumps({"version": "v2.0", "data": articles}, indent=1))
    records = [
        {
            "question": f"What is fact {number}?",
            "answer": f"value {number}.",
            "context": [[f"Title {number}", ["Fact", f" {number} is value {number}."]], [f"Hop {number}", ["Text."]]],
        }
        for number in range(300)
    ]
    (directory / "hotpot.json").write_text(json.dumps(records))
    return [directory / "squad.json", directory / "hotpot.json"]


def build_example(tokenizer, task, sources=None, length=LENGTH, sample=0):
    (example,) = build_sweep_item(
        tokenizer, task, length, [50], sources or TaskSources(), sample=sample
    ).instance.examples
    return example


@pytest.mark.parametrize("task", RULER_TASK_NAMES)
def test_context_fills_the_length_and_is_determined_by_its_sample(tokenizer, data_paths, task):
    sources = TaskSources.from_files(None, data_paths)
    first, repeated, other = (build_example(tokenizer, task, sources, sample=sample) for sample in (0, 0, 1))
    assert first == repeated and first.context != other.context
    assert 0.97 * LENGTH < len(tokenizer.encode_context(first.context).token_ids) < LENGTH + 10
    assert all(
        answer in first.context and answer not in first.question + first.answer_prefix for answer in first.answers
    )
    with pytest.raises(ConfigError, match="too short"):
        build_example(tokenizer, task, sources, length=30)


@pytest.mark.parametrize(
    ("task", "num_needles", "num_answers"),
    zip(NEEDLE_TASKS, (1, 1, 1, 4, None, None, 4, 4), (1, 1, 1, 1, 1, 1, 4, 4), strict=True),
)
def test_needle_answers_are_the_values_of_the_queried_keys(tokenizer, task, num_needles, num_answers):
    example = build_example(tokenizer, task)
    needles = re.findall(r"for (\S+) is: (\S+)\.", example.context)
    assert sorted(example.answers) == sorted(
        value for key, value in needles if key in re.split(",? ", example.question)
    )
    assert len(example.answers) == num_answers
    assert len(needles) == (num_needles or example.context.count("\n")) == len(set(needles))
    assert len(example.answers[0]) == (36 if task.endswith("_3") else 7)


def test_variables_are_those_that_receive_the_value(tokenizer):
    example = build_example(tokenizer, "vt")
    chain = re.findall(r"\d{5}", example.question)
    for target, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", example.context):
        chain += [target] if source == chain[-1] else []
    assert len(example.answers) == 5 and tuple(chain[1:]) == example.answers


@pytest.mark.parametrize(("length", "common_count", "other_count"), [(LENGTH, 30, 3), (2500, 6, 1)])
def test_common_words_are_the_ten_that_repeat_most(tokenizer, length, common_count, other_count):
    example = build_example(tokenizer, "cwe", length=length)
    counts = Counter(re.findall(r"\d+\. (\S+)", example.context.splitlines()[-1]))
    assert [counts.pop(answer) for answer in example.answers] == [common_count] * 10
    assert set(counts.values()) == {other_count}


def test_frequent_words_follow_the_noise_in_zipf_order(tokenizer):
    example = build_example(tokenizer, "fwe")
    words, counts = zip(*Counter(example.context.split()).most_common(4), strict=True)
    assert words == ("...", *example.answers)
    assert [counts[0] / count for count in counts] == pytest.approx([1, 4, 9, 16], rel=0.02)


def test_qa_contexts_have_the_documents_of_their_question(tokenizer, data_paths):
    sources = TaskSources.from_files(None, data_paths)
    assert len(sources.squad_examples) == 200
    squad, hotpot = (build_example(tokenizer, task, sources, 2000) for task in ("qa_1", "qa_2"))
    squad_number, hotpot_number = (int(re.search(r"fact (\d+)", example.question)[1]) for example in (squad, hotpot))
    assert squad.answers == (f"value {squad_number}.",)
    assert all(f"Fact {squad_number // 10 * 10 + column} is" in squad.context for column in range(10))
    assert f"Title {hotpot_number}\nFact" in hotpot.context and f"Hop {hotpot_number}\n" in hotpot.context


@pytest.mark.parametrize(
    "record", [{"data": [{"paragraphs": [3]}]}, {"question": "?", "answer": "a", "context": [[1]]}]
)
def test_malformed_qa_file_is_rejected(tmp_path, record):
    (tmp_path / "qa.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"qa\.json, line 1"):
        TaskSources.from_files(None, [tmp_path / "qa.json"])


def test_scoring_counts_substrings_except_that_qa_needs_only_one():
    scores = [
        METRICS[get_default_metric(task)]("ABCD, 123", ["bc", "12", "x", "y"]) for task in ("vt", "qa_2", "other")
    ]
    assert scores == [0.5, 1, 0]


def test_published_row_takes_its_task_from_its_directory():
    record = {
        "input": "Use these.\n\nDocument 1:\nText.\n\nQuestion: Who?",
        "outputs": ["A"],
        "answer_prefix": " Answer:",
    }
    rows = [convert_ruler_row(Path(name) / "validation.jsonl", record) for name in ("vt", "data")]
    assert [(row["task"], row["max_new_tokens"]) for row in rows] == [("vt", 30), ("ruler_qa", 32)]
    assert (rows[0]["context"] + rows[0]["question"], rows[0]["answer_prefix"]) == (record["input"], "Answer:")


def test_samples_of_a_task_do_not_depend_on_the_other_tasks():
    assert set(list_samples(["vt", "cwe"], 4)) < set(list_samples(["qa_1", "cwe", "vt"], 9))


def test_sweep_skips_qa_without_its_file_and_reports_each_task(cli, tmp_path, data_paths):
    model_directory = tiny.save_model(tmp_path / "model", max_position_embeddings=4096)
    options = ("sweep", "--model", model_directory, "--kv", "none", "--lengths", 2400, "--out", tmp_path / "out")
    status, output = cli(*options, "--task", "ruler,turns", "--data", data_paths[0], "--samples-per-task", 1)
    assert status == 0 and "qa_2 is skipped" in output and "Accuracy by turn" in output
    with (tmp_path / "out/tables/ruler.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert list(row)[2:-2] == list(RULER_TASK_NAMES[:-1])
    assert cli(*options, "--task", "qa_2") == (
        2,
        "kvcompact: error: qa_2 is skipped: it needs --data with a file of HotpotQA.\n",
    )
