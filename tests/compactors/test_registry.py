from pathlib import Path

import pytest

from kvcompact import LLM
from kvcompact.compactors.registry import (
    BUILT_IN_COMPACTORS,
    build_compactor,
    get_compactor_class,
    is_trainable,
    read_checkpoint,
)
from kvcompact.errors import CompactorError, ConfigError
from kvcompact.settings import KV_METHOD_NAMES, UNCOMPACTED_KV_METHODS, UNTRAINED_KV_METHODS


def test_method_names_in_settings_match_registry(model):
    """`settings` repeats the names so that the CLI can validate them without importing torch."""
    untrained_methods = {method for method in BUILT_IN_COMPACTORS if not is_trainable(build_compactor(method, model))}
    assert set(KV_METHOD_NAMES) == {*UNCOMPACTED_KV_METHODS, *BUILT_IN_COMPACTORS}
    assert set(UNTRAINED_KV_METHODS) == {*UNCOMPACTED_KV_METHODS, *untrained_methods}


def test_class_lookup_needs_no_model_or_weights():
    plugin_path = Path(__file__).parents[2] / "examples/linear_score.py"
    assert get_compactor_class("window").drops_old_spans
    assert get_compactor_class(f"{plugin_path}:LinearScore").__name__ == "LinearScore"


@pytest.mark.parametrize("method", ["none", "base"])
def test_class_lookup_rejects_name_without_compactor(method):
    with pytest.raises(ConfigError, match=f"'{method}'"):
        get_compactor_class(method)


def test_options_that_method_does_not_support_are_rejected(model, tokenizer, compactor_file):
    for options, error_class, expected_message in (
        ({"kv": "still", "compactor": compactor_file, "ratio": "auto"}, CompactorError, "not calibrated"),
        ({"kv": "match", "ratio": "auto"}, ConfigError, "does not support ratio='auto'"),
        ({"kv": "still", "compactor": compactor_file, "uniform": True}, CompactorError, "uniform cache"),
        ({"kv": "latent"}, CompactorError, "kvcompact train tiny --kv latent"),
    ):
        with pytest.raises(error_class, match=expected_message):
            LLM((model, tokenizer), **options)


@pytest.mark.parametrize("backend", ["native", "vllm", "llama.cpp"])
def test_missing_compactor_error_suggests_match_only_on_the_native_engine(model, monkeypatch, backend):
    monkeypatch.setattr(model, "backend", backend)
    with pytest.raises(CompactorError, match=r"no still compactor.*kvcompact train") as error:
        read_checkpoint("still", model, None)
    assert ("kv='match'" in str(error.value)) == (backend == "native")
