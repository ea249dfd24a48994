"""kvpress arms, run by the real worker against a small stand-in for the library."""

import json
import sys

import pytest

from kvcompact.evals.kvpress.names import parse_press_specs
from tests.support import tiny

FAKE_KVPRESS = """
from contextlib import contextmanager
from dataclasses import dataclass

__all__ = ["NewestPress"]
KeyRerotationPress = RestoreKVPress = type(None)

@dataclass
class NewestPress:
    compression_ratio: float = 0.0

    @contextmanager
    def __call__(self, model):
        caches = []
        hook = model.model.register_forward_hook(lambda *call: caches.append(call[-1].past_key_values))
        yield
        hook.remove()
        for layer in caches[0].layers:
            start = round(layer.keys.shape[2] * self.compression_ratio)
            layer.keys, layer.values = layer.keys[:, :, start:], layer.values[:, :, start:]
"""


def test_options_belong_to_the_press_before_them():
    specs = parse_press_specs("kvpress:AdaKV:alpha_safeguard=0.1:KVzip:layerwise=true")
    assert specs == [("AdaKV", {"alpha_safeguard": 0.1}), ("KVzip", {"layerwise": True})]


def test_press_equals_the_full_cache_until_it_evicts(cli, tmp_path, monkeypatch):
    (tmp_path / "kvpress.py").write_text(FAKE_KVPRESS)
    (tmp_path / "kvpress-1.dist-info").mkdir()
    (tmp_path / "kvpress-1.dist-info/METADATA").write_text("Name: kvpress\nVersion: 1\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # This family's attention scale is not the one that presses assume.
    model_directory = tiny.save_model(tmp_path / "model", "granite")
    record = {"context": tiny.generate_prose(900), "answer": "the weir", "max_new_tokens": 6}
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(record | {"question": text}) for text in (" A?", " B?")))
    options = ("--model", model_directory, "--kvpress-python", sys.executable, "--out", tmp_path / "out")
    status, output = cli("eval", tmp_path / "rows.jsonl", *options, "--kv", "none,kvpress:Newest", "--ratio", "1,4")
    assert status == 0 and "The KV size of kvpress:Newest is calculated" in output
    rows = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    for full, lossless, lossy in zip(rows[:2], rows[2:4], rows[4:], strict=True):
        assert (lossless["prediction"], lossless["top1_agreement"]) == (full["prediction"], 1)
        assert lossless["answer_nll"] == pytest.approx(full["answer_nll"], abs=1e-3)
        assert lossless["kl"] < 1e-5 < 1e-3 < lossy["kl"]
        assert lossy["kv_bytes"] == pytest.approx(lossy["full_kv_bytes"] / 4, rel=0.07)
