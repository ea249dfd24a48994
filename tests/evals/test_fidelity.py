"""KL and greedy agreement, and the prefill that arms share."""

import json
import math

import pytest
import torch

from kvcompact.core.sampling import SamplingParams
from kvcompact.evals import sweep
from kvcompact.evals.fidelity import LogitsRecorder, RecordedOutput, measure_fidelity, pack_logits
from kvcompact.evals.summary import summarize_rows
from kvcompact.worker.model_runner import ModelRunner
from tests.support import tiny


@pytest.fixture(scope="module")
def long_model_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture
def run_sweep(cli, tmp_path, long_model_directory):
    def run_command(name, *options):
        common_options = ("--model", long_model_directory, "--lengths", 2300, "--depths", 50, "--task", "number")
        status, output = cli("sweep", *common_options, "--no-sparse-prefill", "--out", tmp_path / name, *options)
        assert status == 0, output
        return json.loads((tmp_path / name / "results.json").read_text())

    return run_command


def test_fidelity_matches_its_definition():
    reference_logits = torch.tensor([[0.8, 0.2, 0], [0.1, 0.9, 0]]).log()
    logits = torch.tensor([[0.4, 0.5, 0.1], [0.1, 0.9, 0]]).log()
    assert measure_fidelity(RecordedOutput([0, 1], pack_logits(reference_logits)), pack_logits(logits)) == {
        "kl": pytest.approx((0.8 * math.log(2) + 0.2 * math.log(0.4)) / 2, abs=1e-3),
        "top1_agreement": 0.5,
        "reference_tokens": 2,
    }


def test_summary_weights_rows_by_their_tokens_and_skips_unmeasured_rows():
    rows = [
        {"score": 1, "context_id": 0, "kl": kl, "top1_agreement": kl, "reference_tokens": num_tokens}
        for kl, num_tokens in ((1, 1), (0, 9), (None, None))
    ]
    assert summarize_rows(rows).items() >= {"kl": 0.1, "top1_agreement": 0.1, "reference_tokens": 10}.items()


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_forced_tokens_get_the_logits_of_transformers_despite_rejected_drafts(model, overlap_scheduling):
    engine = tiny.create_engine(model, overlap_scheduling=overlap_scheduling)
    engine.forward_hook = recorder = LogitsRecorder()
    prompt = tiny.create_prompt(60)
    forced_ids = [*prompt.token_ids[:20], 1, *prompt.token_ids[30:45], 7]
    request = recorder.watch_request(engine.add_prompt(prompt, SamplingParams(37, ignore_eos=True)), forced_ids)
    engine.run_until_finished([request])
    output = recorder.pop_output(request)
    with torch.no_grad():
        expected = tiny.build_hf_model()(torch.tensor([prompt.token_ids + forced_ids])).logits[0, 59:-1]
    assert output.token_ids == forced_ids
    assert 0 < engine.get_stats().num_accepted_tokens < engine.get_stats().num_draft_tokens
    torch.testing.assert_close(output.logits.float().log_softmax(-1), expected.log_softmax(-1), atol=0.01, rtol=0)


def test_offload_has_the_kl_of_its_retrieval_although_its_prefill_is_exact(run_sweep):
    exact, sparse = (
        run_sweep("out", "--kv", "offload", "--samples", 1, "--fetch-threshold", threshold)["arms"][0]["kl"]
        for threshold in (0, 1)
    )
    assert exact < 1e-5 and sparse > 1e-3


def test_shared_prefill_saves_tokens_and_changes_no_result(run_sweep, monkeypatch):
    execute_model = ModelRunner.execute_model
    token_counts = []

    def count_tokens(runner, output, *arguments):
        token_counts[-1] += sum(len(request.token_ids) for request in output.requests)
        return execute_model(runner, output, *arguments)

    monkeypatch.setattr(ModelRunner, "execute_model", count_tokens)
    runs = []
    for num_timed_contexts in (2, 1):
        monkeypatch.setattr(sweep, "NUM_TIMED_CONTEXTS", num_timed_contexts)
        token_counts.append(0)
        runs.append(run_sweep(f"out{num_timed_contexts}", "--kv", "none,offload,snapkv,int4,int8", "--samples", 2))
    separate, shared = runs
    for row, expected in zip(shared["rows"], separate["rows"], strict=True):
        assert row == expected | {"kl": pytest.approx(expected["kl"], abs=1e-4)}
    assert [context["kv_bytes"] for context in shared["contexts"]] == [
        context["kv_bytes"] for context in separate["contexts"]
    ]
    # `int8` compacts its first span after about 1,024 tokens, and computes the rest itself.
    assert token_counts[0] - token_counts[1] == pytest.approx(3 * 2300 + 1024, abs=60)
    assert [arm["lengths"][0]["timed_contexts"] for arm in shared["arms"]] == [1] * 5
