"""Fingerprints and lineages keep the values of release 0.3.0, by which stored compactors identify their model."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.settings import DEFAULT_MODEL
from tests.support import tiny

FIXTURE_PATH = Path(__file__).with_name("fingerprints-0.3.0.json")
EXPECTED = json.loads(FIXTURE_PATH.read_text())


def build_model(family):
    """Derive the weights from their names, so that they depend on no random number generator or initializer."""
    module = tiny.build_hf_model(family)
    for name, weight in module.named_parameters():
        content = bytearray(hashlib.shake_128(name.encode()).digest(weight.numel()))
        weight.data.copy_(torch.frombuffer(content, dtype=torch.int8).view_as(weight) / 512)
    return tiny.wrap_model(module)


def describe_model(model):
    sample_digest = hashlib.sha256(json.dumps(model.lineage.sample).encode()).hexdigest()
    return {"fingerprint": model.fingerprint, "norms": model.lineage.norms, "sample_sha256": sample_digest}


@pytest.mark.parametrize("family", [name for name in EXPECTED if name != DEFAULT_MODEL])
def test_tiny_model_fingerprint_and_lineage_match_release_0_3_0(family):
    assert describe_model(build_model(family)) == EXPECTED[family]


@pytest.mark.real_model
def test_default_model_fingerprint_and_lineage_match_release_0_3_0():
    assert describe_model(TransformersModel.load(DEFAULT_MODEL, dtype="float32")) == EXPECTED[DEFAULT_MODEL]


def test_fingerprint_depends_on_rope_but_not_on_dtype(tmp_path):
    tiny.build_hf_model().bfloat16().save_pretrained(tmp_path)
    dtypes = ("float32", "bfloat16", "float16")
    fingerprints = {TransformersModel.load(str(tmp_path), dtype=dtype).fingerprint for dtype in dtypes}
    assert len(fingerprints) == 1
    assert tiny.wrap_model(tiny.build_hf_model("llama3 rope")).fingerprint not in fingerprints
