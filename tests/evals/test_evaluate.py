"""The `eval` command."""

import json
import math
import re

import pytest

from kvcompact.engine.native import NativeEngine
from tests.support import tiny


@pytest.fixture
def run_eval(cli, tmp_path, model_directory):
    """Return a function that runs `eval`, and returns its results or, if it fails, its output."""

    def run_command(records, *options):
        input_path = tmp_path / "rows.jsonl"
        input_path.write_text("\n".join(map(json.dumps, records)))
        status, output = cli("eval", input_path, "--model", model_directory, "--out", tmp_path / "out", *options)
        return json.loads((tmp_path / "out/results.json").read_text()) if status == 0 else output

    return run_command


def create_record(context, question=" Where?", **fields):
    return {"context": context, "question": question, "answer": "the weir", "max_new_tokens": 5, **fields}


def test_full_cache_nll_and_kv_size_match_transformers(run_eval):
    context = tiny.generate_prose(400)
    tokenizer = tiny.build_tokenizer()
    (row,) = run_eval([create_record(context, answer_prefix="At", answer=["the weir", "x"])], "--kv", "none")["rows"]
    prompt_ids = tokenizer.encode(f"<|start|>user\n{context} Where?<|end|>\n<|start|>assistant\nAt")
    answer_ids = tokenizer.encode(" the weir")
    logprobs = tiny.compute_hf_logprobs(tiny.build_hf_model(), prompt_ids + answer_ids)
    assert row["answer_nll"] == pytest.approx(-sum(logprobs[-len(answer_ids) :]), abs=1e-3)
    num_tokens = len(tokenizer.encode(f"<|start|>user\n{context}"))
    assert (row["context_tokens"], row["kv_slots"]) == (num_tokens, 4 * num_tokens)
    assert row["kv_bytes"] == 4 * math.ceil(num_tokens / 16) * 16 * (2 * 16 * 4)


def test_rows_keep_input_order_and_each_context_is_compacted_once_without_questions(
    run_eval, compactor_file, monkeypatch
):
    first_context = tiny.generate_prose(2000)
    second_context = tiny.generate_prose(1200, seed=1)
    add_context = NativeEngine.add_context
    added_contexts = []

    def record_context(engine, prompt, *arguments):
        added_contexts.append(tiny.build_tokenizer().decode(prompt.token_ids).removeprefix("<|start|>user\n"))
        return add_context(engine, prompt, *arguments)

    monkeypatch.setattr(NativeEngine, "add_context", record_context)
    records = [
        create_record(first_context, " One?", task="a"),
        create_record(second_context, " Two?", task="b"),
        create_record(first_context, " Three?", task="a"),
    ]
    results = run_eval(records, "--compactor", compactor_file, "--no-fidelity")
    # The first three calls are two capacity checks and the warm-up.
    assert added_contexts[3:] == [first_context, second_context]
    assert [row["question"] for row in results["rows"]] == [" One?", " Two?", " Three?"]
    assert results["summary"]["compact_s"] > 0
    assert results["summary"]["tasks"]["a"]["count"] == 2
    batched_row = results["rows"][2]
    (unbatched_row,) = run_eval(records[2:], "--compactor", compactor_file, "--no-fidelity")["rows"]
    assert unbatched_row == batched_row | {"answer_nll": pytest.approx(batched_row["answer_nll"], abs=1e-4)}


def test_accuracy_is_the_fraction_of_correct_rows(run_eval):
    record = create_record("The river rose.", max_new_tokens=12)
    prediction = run_eval([record], "--kv", "none")["rows"][0]["prediction"]
    results = run_eval([record | {"answer": prediction.upper()}, record], "--kv", "none")
    assert [row["correct"] for row in results["rows"]] == [True, False]
    assert results["summary"]["accuracy"] == 0.5


def test_context_over_the_length_limit_is_rejected_before_generation(run_eval, compactor_file):
    records = [create_record("short"), create_record(tiny.generate_prose(9000))]
    output = run_eval(records, "--kv", "none")
    assert "row 2" in output and "trained window of 1,024" in output
    assert "answering" not in output
    assert "--max-context of 2,000" in run_eval(records, "--compactor", compactor_file, "--max-context", "2k")
    short_row, long_row = run_eval(records, "--compactor", compactor_file)["rows"]
    assert long_row["context_tokens"] > 2 * 1024
    assert short_row["reference_tokens"] == 5 and long_row["kl"] is None


def test_lists_run_every_arm_on_every_row(run_eval, tmp_path):
    records = [create_record(tiny.generate_prose(1800, seed)) for seed in range(2)]
    results = run_eval(records, "--kv", "none,snapkv,int8,int4", "--ratio", "2,8")
    summaries = {arm["name"]: arm["summary"] for arm in results["arms"]}
    assert list(summaries) == ["full cache", "snapkv 2x", "snapkv 8x", "int8", "int4"]
    assert [row["arm"] for row in results["rows"]] == [name for name in summaries for _ in records]
    assert summaries["full cache"]["kl"] == 0 < 10 * summaries["int8"]["kl"] < summaries["int4"]["kl"]
    ratios = [summary["full_kv_bytes"] / summary["kv_bytes"] for summary in summaries.values()]
    assert ratios == pytest.approx([1, 1.9, 6.5, 3, 6.1], rel=0.2)
    assert [arm["calculated_bytes"] for arm in results["arms"]] == [False] * 4 + [True]
    html = (tmp_path / "out/report.html").read_text()
    assert "The KV size of int4 is calculated" in html and html.count("x, calculated)") == 1


def test_ruler_rows_get_its_scoring(run_eval):
    record = {"index": 0, "input": "The river rose.\nWhere?", "outputs": ["x"], "length": 9, "answer_prefix": " At"}
    (row,) = run_eval([record], "--kv", "none")["rows"]
    assert (row["question"], row["task"]) == ("\nWhere?", "ruler")
    outputs = [max(re.findall("[a-z]+", row["prediction"]), key=len)[1:].upper(), "absent answer"]
    assert run_eval([record | {"outputs": outputs}], "--kv", "none")["summary"]["accuracy"] == 0.5


def test_missing_compactor_error_suggests_the_train_command(run_eval, model_directory):
    assert f"kvcompact train {model_directory}" in run_eval([create_record("text")])


def test_memory_policy_keeps_the_context_within_the_budget(run_eval):
    records = [create_record(tiny.generate_prose(9000), " Who counted the sheep?")]
    (row,) = run_eval(records, "--kv", "none", "--memory", "rag", "--budget", 400, "--embedder", "none")["rows"]
    assert 200 < row["context_tokens"] < 400
    assert row["full_kv_bytes"] > 5 * row["kv_bytes"]
