import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this variable at import, and transformers may import Triton.
    os.environ["TRITON_INTERPRET"] = "1"

from kvcompact.cli.main import main
from kvcompact.compactors.checkpoint import save_checkpoint
from tests.support import tiny

REPORTED_GPU_BYTES = 2**30
# Tests write to the default log, and empty it.
os.environ.pop("KVCOMPACT_STORE", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVCOMPACT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True, scope="session")
def limit_gpu_memory():
    """An engine's default pool takes nearly all free GPU memory, which would leave none for parallel tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device=None: (REPORTED_GPU_BYTES, REPORTED_GPU_BYTES))
        yield


@pytest.fixture(scope="session")
def model():
    return tiny.wrap_model(tiny.build_hf_model())


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def compactor_file(tmp_path_factory, model):
    """An untrained compactor for the weights of `model` and `model_directory`."""
    path = tmp_path_factory.mktemp("compactor") / "still.safetensors"
    save_checkpoint(path, tiny.create_checkpoint(model))
    return path


@pytest.fixture
def trainable_model_directory(tmp_path, monkeypatch):
    """A model whose held-out KL falls in a short training run, regardless of the seed and the examples.

    Under random weights, importance is not a function of a slot, so a short run only adds noise to the KL. Here every
    query is one constant vector, so a token's attention logit is the key channel with the lowest RoPE frequency.
    """
    # A random-weight teacher never predicts the true tokens, so mixing them into the target would raise the KL.
    monkeypatch.setattr("kvcompact.training.distillation.LABEL_WEIGHT", 0)
    module = tiny.build_hf_model(attention_bias=True).requires_grad_(False)
    for layer in module.model.layers:
        layer.self_attn.q_proj.weight.zero_()
        layer.self_attn.q_proj.bias.view(-1, module.config.head_dim)[:, -1] = 10
    model_directory = tmp_path / "trainable_model"
    module.save_pretrained(model_directory)
    tiny.build_tokenizer().save_pretrained(model_directory)
    return model_directory


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in this process, and returns its exit status and its output."""

    def run_cli(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run_cli
