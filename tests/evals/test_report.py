"""The `report` command."""

import csv
import json
import re

import pytest

from tests.support import tiny


@pytest.fixture
def create_run(cli, tmp_path, model_directory):
    rows = [
        {"context": tiny.generate_prose(900), "question": f" {index}?", "answer": "x", "max_new_tokens": 2}
        for index in range(3)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run_command(name, command, *options):
        sweep_options = ("--lengths", 300, "--depths", "0,100", "--samples", 1, "--task", "prose")
        command_options = sweep_options if command == "sweep" else (tmp_path / "rows.jsonl",)
        assert cli(command, *command_options, "--model", model_directory, "--out", tmp_path / name, *options)[0] == 0
        return tmp_path / name

    return run_command


def edit_results(run_directory, mutate_results):
    results = json.loads((run_directory / "results.json").read_text())
    mutate_results(results)
    (run_directory / "results.json").write_text(json.dumps(results))


def test_runs_are_paired_over_common_items(cli, create_run, tmp_path):
    baseline_run = create_run("<b>$a$", "sweep", "--kv", "none")
    same_items_run = create_run("same", "sweep", "--kv", "window")
    other_items_run = create_run("other", "sweep", "--kv", "none", "--seed", 1, "--depths", 50)
    full_cache_run = create_run("full", "eval", "--kv", "none")
    window_run = create_run("window", "eval", "--kv", "window")
    edit_results(same_items_run, lambda results: results["rows"][0].update(score=1))
    paths = (baseline_run, same_items_run, other_items_run, window_run, full_cache_run / "results.json")
    status, output = cli("report", *paths, "--out", tmp_path / "both")
    assert status == 0
    assert re.search(r"same: window 16x +<b>\$a\$: full cache +2 +within noise \(-54 to \+87\)", output)
    assert re.search(r"other: full cache +<b>\$a\$: full cache +0 *\n", output)
    assert re.search(r"all +window 16x +3 +1 +0% \(0-79\)† +within noise \(-65 to \+65\)", output)
    html = (tmp_path / "both/report.html").read_text()
    assert "<b>" not in html and html.count("<section") == 2 and (tmp_path / "both/eval-bytes.png").exists()
    with (tmp_path / "both/results.csv").open(newline="") as file:
        assert [row["command"] for row in csv.DictReader(file)] == ["sweep"] * 5 + ["eval"] * 6


def test_format_version_1_results_are_migrated(cli, create_run, tmp_path):
    def downgrade_to_version_1(results):
        results["format_version"] = 1
        del results["setup"]["hardware"]
        if results.pop("arm", None):
            del results["arms"]
        results.get("summary", {}).pop("kv_slots", None)
        for row in results["rows"]:
            del row["item"], row["context_id"]
            if results["command"] == "sweep":
                del row["score"]

    run_directories = [
        create_run(f"{command}{index}", command, "--kv", "none") for command in ("sweep", "eval") for index in range(2)
    ]
    for run_directory in run_directories:
        edit_results(run_directory, downgrade_to_version_1)
    status, output = cli("report", *run_directories, "--out", tmp_path / "both")
    assert status == 0 and re.search(r"sweep1: full cache +sweep0: full cache +2 ", output)
    assert re.search(r"eval1: full cache +3 .*within noise \(", output)


@pytest.mark.parametrize(
    ("mutate_results", "message"),
    [
        (lambda results: results.update(format_version=99), "upgrade kvcompact"),
        (lambda results: results.update(command="train"), "is from `train`"),
        (lambda results: results.clear(), "not the results.json"),
        (lambda results: results["arms"][0]["summary"].clear(), "incomplete or edited"),
    ],
)
def test_invalid_results_are_rejected(cli, create_run, tmp_path, mutate_results, message):
    run_directory = create_run("run", "eval", "--kv", "none")
    edit_results(run_directory, mutate_results)
    status, output = cli("report", run_directory, "--out", tmp_path / "both")
    assert status == 2 and message in output and not (tmp_path / "both/report.html").exists()


def test_report_rejects_a_run_directory_as_output_and_a_missing_input(cli, create_run, tmp_path):
    run_directory = create_run("run", "eval", "--kv", "none")
    assert "holds a run of its own" in cli("report", run_directory, "--out", run_directory)[1]
    assert "cannot read" in cli("report", tmp_path / "missing", "--out", tmp_path / "both")[1]
