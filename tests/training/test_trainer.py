"""Complete training runs, through `train_compactor` and through the CLI."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from kvcompact import LLM
from kvcompact.compactors.checkpoint import get_install_path, load_checkpoint
from kvcompact.errors import CompactorError
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.training import validation
from kvcompact.training.corpus import Corpus
from kvcompact.training.distillation import DistillationExample, DistillationMetrics
from kvcompact.training.loop import TrainingConfig
from kvcompact.training.trainer import train_compactor
from tests.support import tiny

PLUGIN_METHOD = f"{Path(__file__).parents[2] / 'examples/linear_score.py'}:LinearScore"


@pytest.fixture(autouse=True)
def reduce_held_out_spans(monkeypatch):
    monkeypatch.setattr(validation, "HELD_OUT_SPANS", 3)


def train_on_prose(model, tokenizer, num_steps):
    corpus = Corpus(tiny.generate_prose(9000))
    return train_compactor(model, tokenizer, corpus, TrainingConfig(steps=num_steps), lambda *_: None)


def load_installed_checkpoint(model):
    return load_checkpoint(get_install_path("still", model.fingerprint), model)


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_text())


@pytest.mark.parametrize("family", tiny.REPRESENTATIVE_FAMILIES)
def test_trained_compactor_compacts_in_both_modes(family, tokenizer):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    checkpoint = train_on_prose(model, tokenizer, num_steps=4).checkpoint
    assert 0 < checkpoint.held_out_kl < 20
    assert checkpoint.weights["trunk_readout"].abs().sum() > 0
    text = tiny.generate_prose(2500)
    with LLM((model, tokenizer), kv="still", window=0).read(text) as context:
        assert context.kv_slots < model.config.get_uncompacted_slots(context.tokens) / 6
    with LLM((model, tokenizer), kv="still", window=0, uniform=True, ratio=8).read(text) as context:
        assert context.kv_slots < model.config.get_uncompacted_slots(context.tokens) / 4


def test_bfloat16_model_trains_compactor(tokenizer):
    result = train_on_prose(tiny.wrap_model(tiny.build_hf_model().bfloat16()), tokenizer, num_steps=4)
    assert result.installed_path
    assert result.checkpoint.weights["latent_query"].abs().sum() > 0


def test_compactor_stays_uncalibrated_if_teacher_has_no_correct_answers(model, tokenizer):
    checkpoint = train_on_prose(model, tokenizer, num_steps=2).checkpoint
    assert checkpoint.training["auto"]["calibrated"] is False
    assert checkpoint.weights["dense_share"] == 0


def test_compactor_is_calibrated_if_student_is_as_accurate_as_teacher(model, tokenizer, monkeypatch):
    metrics = DistillationMetrics(kl=1.0, num_teacher_correct=5, num_student_correct=5)
    monkeypatch.setattr(DistillationExample, "evaluate_student", lambda *_: metrics)
    train_on_prose(model, tokenizer, num_steps=2)
    assert load_installed_checkpoint(model).training["auto"] == {
        "dense_ratio": 3,
        "prose_answers": [15, 15],
        "dense_answers": [15, 15],
        "calibrated": True,
        "sparing": True,
    }
    compactor = LLM((model, tokenizer), kv="still", ratio="auto").engine.compactor
    assert compactor.calibrated
    assert compactor.minimize_position_scale


def test_uniform_flag_trains_only_uniform_weights(cli, model, model_directory, compactor_file, text_path):
    with pytest.raises(CompactorError, match=r"no weights for a uniform cache.*--uniform"):
        LLM(model_directory, kv="still", uniform=True, compactor=compactor_file)
    options = ("--data", text_path, "--steps", 2, "--uniform", "--compactor", compactor_file)
    assert cli("train", model_directory, *options)[0] == 0
    initial_checkpoint = load_checkpoint(compactor_file, model)
    trained_checkpoint = load_installed_checkpoint(model)
    torch.testing.assert_close(trained_checkpoint.weights, initial_checkpoint.weights, rtol=0, atol=0)
    assert not trained_checkpoint.uniform["embed"].equal(initial_checkpoint.weights["embed"])


@pytest.mark.parametrize("method", ["latent", PLUGIN_METHOD], ids=["latent", "plug-in"])
def test_train_lowers_kl_and_sweep_uses_the_result(
    cli, trainable_model_directory, text_path, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(validation, "HELD_OUT_SPANS", 24)
    kls = []
    for num_steps in (1, 60):
        options = ("--data", text_path, "--kv", method, "--steps", num_steps, "--out", tmp_path / "train")
        assert cli("train", trainable_model_directory, *options)[0] == 0
        kls.append(read_results(tmp_path / "train")["summary"]["held_out_kl"])
    assert kls[1] < kls[0]
    options = ("--lengths", 600, "--samples", 1, "--depths", 50, "--out", tmp_path / "sweep")
    assert cli("sweep", "--model", trainable_model_directory, *options, "--kv", f"none,{method}")[0] == 0
    uncompacted, compacted = (arm["lengths"][0] for arm in read_results(tmp_path / "sweep")["arms"])
    assert compacted["kv_slots"] < uncompacted["kv_slots"] / 10


def test_higher_kl_does_not_replace_installed_compactor(cli, trainable_model_directory, text_path, tmp_path):
    model = TransformersModel.load(str(trainable_model_directory), "cpu", "float32")
    install_path = get_install_path("still", model.fingerprint)
    command = ("train", trainable_model_directory, "--data", text_path)
    assert cli(*command, "--steps", 80)[0] == 0
    installed_bytes = install_path.read_bytes()
    status, output = cli(*command, "--steps", 1, "--out", tmp_path / "out")
    summary = read_results(tmp_path / "out")["summary"]
    assert status == 0
    assert "that one stays" in output
    assert summary["installed"] is None
    assert summary["previous_held_out_kl"] < summary["held_out_kl"]
    assert install_path.read_bytes() == installed_bytes
    assert load_checkpoint(tmp_path / "out/compactor.safetensors", model).training["steps"] == 1


def test_killed_run_resumes_from_saved_state(cli, model, model_directory, text_path, private_home):
    arguments = ["train", str(model_directory), "--data", str(text_path)]
    with subprocess.Popen([sys.executable, "-m", "kvcompact", *arguments, "--steps", "100000"]) as process:
        try:
            while not list(private_home.glob("training/*/state.pt")):
                assert process.poll() is None
                time.sleep(0.05)
            status, output = cli(*arguments, "--steps", 3)
            assert status == 2
            assert "another kvcompact process" in output
        finally:
            process.kill()
    status, output = cli(*arguments, "--steps", 3)
    assert status == 0
    assert "resuming 100%: from step" in output
    assert get_install_path("still", model.fingerprint).exists()
    assert not list(private_home.glob("training/*"))


def test_run_without_data_generates_its_corpus(cli, model, model_directory):
    status, output = cli("train", model_directory, "--minutes", 0.01)
    assert status == 0
    assert "generating" in output
    assert load_installed_checkpoint(model).training["data"] == "generated"


@pytest.mark.parametrize(("limit", "min_steps"), [(("--steps", "3"), 3), (("--minutes", "0.02"), 1)])
def test_two_processes_train_one_compactor(model, model_directory, text_path, limit, min_steps):
    """A process that stopped at a different step would block the other one in a collective operation."""
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        free_port = server_socket.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "kvcompact", "train", model_directory, *limit, "--device", "cpu"]
    processes = [
        subprocess.Popen([*command, "--data", text_path], env=environment | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    assert [process.wait(120) for process in processes] == [0, 0]
    training_metadata = load_installed_checkpoint(model).training
    assert training_metadata["processes"] == 2
    assert training_metadata["steps"] >= min_steps
