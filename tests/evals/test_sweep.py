"""The `sweep` command."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvcompact
from kvcompact.compactors.checkpoint import save_checkpoint
from kvcompact.evals import runner as runner_module
from tests.support import tiny


@pytest.fixture
def run_sweep(cli, tmp_path, model_directory, compactor_file):
    def run_command(*options, compactor=compactor_file):
        compactor_options = ("--compactor", compactor) if compactor else ()
        common_options = (
            "--model",
            model_directory,
            "--lengths",
            500,
            "--depths",
            "0,50,100",
            "--samples",
            2,
            "--task",
            "prose",
        )
        status, output = cli("sweep", *common_options, "--out", tmp_path / "out", *compactor_options, *options)
        return json.loads((tmp_path / "out/results.json").read_text()) if status == 0 else None, output

    return run_command


def test_arms_share_needles_and_the_report_is_self_contained(run_sweep, tmp_path):
    results, output = run_sweep("--kv", "none,still,window", "--ratio", "4,16")
    arms = {arm["name"]: arm["lengths"][0] for arm in results["arms"]}
    assert list(arms) == ["full cache", "still 4x", "still 16x", "window 4x", "window 16x"]
    question_sets = {
        tuple((row["question"], row["answer"]) for row in results["rows"] if row["arm"] == arm) for arm in arms
    }
    assert [len(questions) for questions in question_sets] == [6]
    assert arms["full cache"]["kv_bytes"] > 3 * arms["still 4x"]["kv_bytes"] > 6 * arms["still 16x"]["kv_bytes"]
    html = (tmp_path / "out/report.html").read_text()
    assert all(name in html and name in output for name in arms)
    assert re.findall(r'(?:src|href)="(.{15})', html) == ["data:image/png;"] * 3
    assert (tmp_path / "out/heatmaps.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "out/bytes.svg").read_text()
    assert (
        "still was trained on the kind of task of prose" in output and "still 4x‡" in html and "window 4x‡" not in html
    )
    assert arms["full cache"]["kl"] == 0 < arms["still 4x"]["kl"] and arms["still 4x"]["top1_agreement"] < 1
    with (tmp_path / "out/tables/accuracy.csv").open(newline="", encoding="utf-8") as file:
        table_rows = list(csv.DictReader(file))
    assert table_rows[1]["KL"] == f"{arms['still 4x']['kl']:.4f}"
    assert table_rows[1]["Difference (95% CI)"].startswith("within noise")
    assert r"500 & still 4x\ddag{} & 6 & 2 & 0\% (" in (tmp_path / "out/tables/accuracy.tex").read_text()


def test_distractor_in_a_prediction_scores_zero_and_predictions_are_escaped(run_sweep, monkeypatch, tmp_path):
    run_trial = runner_module.run_trial

    def run_scripted_trial(llm, questions, *arguments, **options):
        first, second, _ = (llm.template.decode(question.answer_token_ids).strip() for question in questions)
        trial = run_trial(llm, questions, *arguments, **options)
        for answer, text in zip(trial.answers, [first, f"{second} or {first}", "=1+<script>x</script>"], strict=True):
            answer["prediction"] = text
        return trial

    monkeypatch.setattr(runner_module, "run_trial", run_scripted_trial)
    results, _ = run_sweep()
    assert [(row["correct"], row["named_distractor"]) for row in results["rows"][:3]] == [
        (True, False),
        (False, True),
        (False, False),
    ]
    assert (results["arms"][0]["accuracy"], results["arms"][0]["depth_gap"]) == (pytest.approx(1 / 3), 1)
    html = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in html and "<script" not in html
    assert "0% (0-66)†" in html and "100% (34-100)†" not in html
    with (tmp_path / "out/results.csv").open(newline="") as file:
        assert [row["prediction"] for row in csv.DictReader(file)][2::3] == ["'=1+<script>x</script>"] * 4


def test_interrupted_sweep_resumes_from_cached_trials(run_sweep, monkeypatch, tmp_path):
    run_trial = runner_module.run_trial
    calls = []

    def interrupt_fourth_trial(*arguments, **options):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run_trial(*arguments, **options)

    monkeypatch.setattr(runner_module, "run_trial", interrupt_fourth_trial)
    assert "interrupted" in run_sweep()[1]
    next((tmp_path / "out/.progress").glob("*.json")).write_text('{"predic')
    resumed, _ = run_sweep()
    assert resumed["resumed_contexts"] == 2
    shutil.rmtree(tmp_path / "out")
    assert run_sweep()[0]["rows"] == resumed["rows"]


def test_changed_settings_or_source_code_invalidate_cached_trials(run_sweep, model, tmp_path, monkeypatch):
    def count_resumed(*options, **keywords):
        return run_sweep("--kv", "still", "--samples", 1, *options, **keywords)[0]["resumed_contexts"]

    assert (count_resumed(), count_resumed()) == (0, 1)
    (tmp_path / "haystack.txt").write_text(tiny.generate_prose(9000, seed=5))
    for changed_options in (("--seed", 1), ("--ratio", 8), ("--window", 32), ("--haystack", tmp_path / "haystack.txt")):
        assert count_resumed(*changed_options) == 0
    assert count_resumed("--kv", "window", compactor=None) == 0
    save_checkpoint(tmp_path / "other", tiny.create_checkpoint(model, seed=1))
    assert count_resumed(compactor=tmp_path / "other") == 0
    package_copy = shutil.copytree(Path(kvcompact.__file__).parent, tmp_path / "edited")
    monkeypatch.setattr(kvcompact, "__file__", str(package_copy / "__init__.py"))
    assert count_resumed() == 1
    with (package_copy / "compactors/still.py").open("a") as source_file:
        source_file.write("# edited\n")
    assert count_resumed() == 0


def test_unsupported_length_is_skipped_per_arm_and_fails_if_no_arm_supports_it(run_sweep):
    results, output = run_sweep("--lengths", "500,2k", "--samples", 1)
    assert [[summary["length"] for summary in arm["lengths"]] for arm in results["arms"]] == [[500], [500, 2000]]
    assert "full cache was not run at 2k" in output
    results, output = run_sweep("--lengths", "500,2k", "--kv", "none", compactor=None)
    assert results is None and re.search(r"has [12],\d{3} tokens.*trained window of 1,024", output)


def test_length_shorter_than_its_needles_is_rejected(run_sweep):
    assert "--lengths 20 is too short" in run_sweep("--lengths", 20)[1]


MEMORY_OPTIONS = ("--memory", "none,append", "--embedder", "none", "--budget", 450, "--lengths", 1000, "--samples", 1)


def test_kv_and_memory_arms_run_separately_and_combined(run_sweep):
    results, _ = run_sweep(*MEMORY_OPTIONS, "--lengths", 900, "--ratio", 8)
    arms = {arm["name"]: arm["lengths"][0] for arm in results["arms"]}
    assert list(arms) == ["full cache", "still 8x", "append", "append + still 8x"]
    assert len({tuple(row["item"] for row in results["rows"] if row["arm"] == arm) for arm in arms}) == 1
    sizes = [summary["kv_bytes"] for summary in arms.values()]
    assert (
        sizes[0] > 1.9 * sizes[2] > 2 * sizes[3] and len({summary["full_kv_bytes"] for summary in arms.values()}) == 1
    )
    assert [summary.get("paired", {}).get("count") for summary in arms.values()] == [None, 3, 3, 3]
    assert results["options"]["seed"] == 0 and results["setup"]["hardware"]["threads"] and results["setup"]["versions"]


def test_memory_arm_context_excludes_the_question(run_sweep, monkeypatch):
    run_trial = runner_module.run_trial
    prompts = []

    def record_prompts(llm, questions, *arguments, **options):
        decode = llm.template.decode
        prompts.extend(
            (decode(question.context.token_ids), decode(question.question_token_ids)) for question in questions
        )
        return run_trial(llm, questions, *arguments, **options)

    monkeypatch.setattr(runner_module, "run_trial", record_prompts)
    rows = run_sweep(*MEMORY_OPTIONS, "--kv", "still", "--memory", "append", "--lengths", "2k", "--budget", 900)[0][
        "rows"
    ]
    for row, (context, question) in zip(rows, prompts, strict=True):
        assert question.startswith(row["question"]) and row["question"] not in context
    assert any("# Recalled" in context for context, _ in prompts)


def test_anchor_positions_apply_only_to_policies_with_an_anchor(run_sweep):
    options = ("--kv", "none", "--memory", "append,truncate", "--anchor", "first,last", "--task", "rule")
    results, _ = run_sweep(*MEMORY_OPTIONS, *options, "--depths", 50, compactor=None)
    assert [arm["name"] for arm in results["arms"]] == ["append", "append (anchor last)", "truncate"]


def test_summary_policy_reports_spent_tokens(run_sweep):
    results, _ = run_sweep(
        *MEMORY_OPTIONS, "--kv", "none", "--memory", "summary", "--depths", 50, "--lengths", 600, compactor=None
    )
    assert results["arms"][0]["lengths"][0]["spent_tokens"] > 200


def test_memory_arm_over_capacity_is_skipped_and_other_arms_complete(run_sweep, tmp_path):
    results, output = run_sweep(*MEMORY_OPTIONS, "--lengths", "2k", "--budget", 1500, "--depths", 50)
    assert [len(arm["lengths"]) for arm in results["arms"]] == [0, 1, 0, 1]
    assert results["arms"][3]["lengths"][0]["versus"] == "still 16x" and "append was not run at 2k" in output
    assert "does not fit" in (tmp_path / "out/report.html").read_text()


def test_haystack_bom_and_line_endings_do_not_change_the_items(run_sweep, tmp_path):
    text = "서울에는 강이 흐른다. " * 30 + "\n\n" + tiny.generate_prose(3000)
    items = []
    for content in (text.encode(), b"\xef\xbb\xbf\r\n" + text.replace("\n", " \r\n\r\n").encode() + b"\r\n\r\n"):
        (tmp_path / "haystack.txt").write_bytes(content)
        items.append(run_sweep("--haystack", tmp_path / "haystack.txt", "--kv", "still")[0]["rows"])
    assert items[0] == items[1]
    (tmp_path / "haystack.txt").write_bytes(b"one\r\ntwo\r\nthr\xe9e\r\n")
    assert "haystack.txt, line 3" in run_sweep("--haystack", tmp_path / "haystack.txt")[1]


def test_sweep_imports_none_of_the_dependencies_of_serving_and_recall():
    """GPU images often lack them."""
    modules = "cli.main", "cli.sweep", "cli.arm_runner", "cli.reporting", "evals.sweep"
    source = (
        "import sys; sys.modules.update(dict.fromkeys(['pydantic', 'fastapi', 'llguidance', 'snowballstemmer'])); "
        f"import {', '.join(f'kvcompact.{module}' for module in modules)}"
    )
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
