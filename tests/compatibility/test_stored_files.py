"""Compactors and results files that each release wrote (see `record.py`) open without loss."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from kvcompact import LLM
from tests.compatibility.inputs import generate_text, save_tiny_model, write_questions

RELEASES_DIRECTORY = Path(__file__).parent / "releases"
VERSIONS = ["0.1.0", "0.2.0", "0.3.0"]
RESULTS_FILES = [
    (version, command)
    for version in VERSIONS
    for command in ("eval", "sweep", "locomo", "profile")
    if (version, command) != ("0.1.0", "profile")
]


@pytest.fixture(scope="module")
def tiny_model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("compatibility_model"))


def read_json(path):
    return json.loads(path.read_text())


def get_stored_rows(results):
    """Return the answers or turns in `results`, in the order of results.csv."""
    if results["command"] == "profile":
        return [turn for arm in results["arms"] for turn in arm["turns"]]
    if results["command"] == "locomo":
        return [row for arm in results["arms"] for row in arm["rows"]]
    return results["rows"]


@pytest.mark.parametrize("version", VERSIONS)
def test_released_compactor_reproduces_release_scores(cli, tmp_path, tiny_model_directory, version):
    compactor_path = RELEASES_DIRECTORY / version / "compactor.safetensors"
    questions_path = write_questions(tmp_path / "questions.jsonl")
    options = ("--model", tiny_model_directory, "--device", "cpu", "--compactor", compactor_path, "--ratio", 8)
    status, output = cli("eval", questions_path, *options, "--out", tmp_path / "eval")
    assert status == 0, output
    expected_rows = read_json(RELEASES_DIRECTORY / version / "eval.json")["rows"]
    for row, expected_row in zip(read_json(tmp_path / "eval/results.json")["rows"], expected_rows, strict=True):
        assert row["answer_nll"] == pytest.approx(expected_row["answer_nll"], abs=1e-2)
        assert row["kv_slots"] == expected_row["kv_slots"]


@pytest.mark.parametrize("version", VERSIONS)
def test_released_compactor_is_found_where_it_was_installed(private_home, tiny_model_directory, version):
    compactor_path = RELEASES_DIRECTORY / version / "compactor.safetensors"
    fingerprint = read_json(RELEASES_DIRECTORY / version / "eval.json")["setup"]["fingerprint"]
    installed_path = private_home / f"compactors/still-{fingerprint[:16]}.safetensors"
    installed_path.parent.mkdir(parents=True)
    shutil.copy(compactor_path, installed_path)
    prompt = generate_text(16, "prompt")
    logprobs = [
        LLM(tiny_model_directory, window=32, **options).chat(prompt, max_tokens=2).logprobs
        for options in ({"kv": "still"}, {"kv": "still", "compactor": compactor_path}, {"kv": "none"})
    ]
    assert logprobs[0] == logprobs[1] != logprobs[2]


@pytest.mark.parametrize(("version", "command"), RESULTS_FILES)
def test_report_includes_every_row_of_released_results(cli, tmp_path, version, command):
    results_path = RELEASES_DIRECTORY / version / f"{command}.json"
    status, output = cli("report", results_path, "--out", tmp_path / "report")
    assert status == 0, output
    results = read_json(results_path)
    with (tmp_path / "report/results.csv").open(newline="", encoding="utf-8") as file:
        report_rows = list(csv.DictReader(file))
    for report_row, stored_row in zip(report_rows, get_stored_rows(results), strict=True):
        expected = {key: value for key, value in stored_row.items() if type(value) in (int, float)}
        assert expected
        assert {key: float(report_row[key]) for key in expected} == expected
    page = (tmp_path / "report/report.html").read_text(encoding="utf-8")
    assert all(arm["name"] in page for arm in results.get("arms", []))


def test_one_report_combines_all_releases(cli, tmp_path):
    paths = [RELEASES_DIRECTORY / version / f"{command}.json" for version, command in RESULTS_FILES]
    status, output = cli("report", *paths, "--out", tmp_path / "report")
    assert status == 0, output
    with (tmp_path / "report/results.csv").open(newline="", encoding="utf-8") as file:
        assert len(list(csv.DictReader(file))) == sum(len(get_stored_rows(read_json(path))) for path in paths)
