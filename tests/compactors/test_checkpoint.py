import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kvcompact import LLM
from kvcompact.compactors.base import hash_tensors
from kvcompact.compactors.checkpoint import BUNDLED_WEIGHTS_DIRECTORY, get_install_path, load_checkpoint
from kvcompact.errors import CompactorError
from tests.support import tiny


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def rewrite_metadata(path, **overrides):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, read_metadata(path) | overrides)


def test_checkpoint_round_trip_preserves_weights_and_metadata(model, compactor_file):
    checkpoint = load_checkpoint(compactor_file, model)
    expected_weights = tiny.build_still_compactor(model).cpu().state_dict()
    torch.testing.assert_close(checkpoint.weights, expected_weights, rtol=0, atol=0)
    assert checkpoint.held_out_kl == 1.0


@pytest.mark.parametrize("path", sorted(BUNDLED_WEIGHTS_DIRECTORY.glob("*.safetensors")), ids=lambda path: path.stem)
def test_bundled_checkpoint_loads_and_is_named_by_its_fingerprint(path):
    model = SimpleNamespace(name="", fingerprint=read_metadata(path)["fingerprint"], quantization_tolerance=0)
    checkpoint = load_checkpoint(path, model)
    assert checkpoint.lineage
    assert checkpoint.uniform.keys() == checkpoint.weights.keys()
    assert path.name == get_install_path(checkpoint.method, checkpoint.fingerprint).name
    assert 0 < checkpoint.held_out_kl < 1


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "corrupt or truncated"),
        (lambda path: path.write_bytes(b""), "corrupt or truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"), "checksum"),
        (lambda path: rewrite_metadata(path, format_version="4"), "format version 4.*upgrade"),
        (lambda path: rewrite_metadata(path, fingerprint="0" * 64, model="other/model"), "other weights.*other/model"),
        (lambda path: rewrite_metadata(path, method="latent"), "weights for latent, not for still"),
        (lambda path: save_file({"weight": torch.zeros(1)}, path), "not a kvcompact compactor"),
        (lambda path: path.unlink(), "cannot read"),
    ],
)
def test_invalid_file_raises_error_with_its_path(
    model_directory, compactor_file, tmp_path, corrupt_file, expected_message
):
    path = tmp_path / "invalid.safetensors"
    shutil.copy(compactor_file, path)
    corrupt_file(path)
    with pytest.raises(CompactorError, match=expected_message) as error:
        LLM(model_directory, kv="still", compactor=path)
    assert str(path) in str(error.value)


def test_format_version_1_loads_uncalibrated(model, model_directory, compactor_file, tmp_path):
    path = tmp_path / "version_1.safetensors"
    weights = load_file(compactor_file)
    for name in ("density_readout", "threshold", "dense_share"):
        del weights[name]
    metadata = {
        "format_version": "1",
        "method": "still",
        "model": "tiny",
        "fingerprint": model.fingerprint,
        "held_out_kl": "1",
        "training": "{}",
        "sha256": hash_tensors(weights),
    }
    save_file(weights, path, metadata)
    compactor = LLM(model_directory, kv="still", compactor=path).engine.compactor
    assert not compactor.calibrated
    assert torch.equal(compactor.embed.cpu(), weights["embed"])


def test_changing_model_weights_invalidates_installed_compactor(tmp_path, model, compactor_file):
    model_directory = tiny.save_model(tmp_path / "model")
    install_path = get_install_path("still", model.fingerprint)
    install_path.parent.mkdir(parents=True)
    shutil.copy(compactor_file, install_path)
    assert LLM(model_directory, kv="still").engine.compactor
    hf_model = tiny.build_hf_model()
    hf_model.model.layers[1].self_attn.k_proj.weight.data[3, 5] += 0.1
    hf_model.save_pretrained(model_directory)
    with pytest.raises(CompactorError, match=f"no still compactor.*kvcompact train {model_directory}"):
        LLM(model_directory, kv="still")
    with pytest.raises(CompactorError, match="other weights"):
        LLM(model_directory, kv="still", compactor=compactor_file)
