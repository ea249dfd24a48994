"""Garbage collection during imports, and the release of start-up memory."""

import gc
import sys
from types import SimpleNamespace

import psutil
import pytest

from kvcompact.core.sampling import SamplingParams
from kvcompact.heap import pause_garbage_collection, release_startup_memory
from kvcompact.serving import engine_loop
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs glibc and /proc")


def is_frozen(instance):
    return not any(tracked is instance for tracked in gc.get_objects())


def test_garbage_collection_resumes_after_a_failed_import(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)  # Python 3.12 freezes its immortal objects.
    with pytest.raises(ImportError), pause_garbage_collection(freeze=False):
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled() and not is_frozen(monkeypatch)


def test_objects_are_not_frozen_in_a_process_that_has_imported_torch(monkeypatch):
    with pause_garbage_collection(freeze=True):
        assert gc.isenabled()
    assert not is_frozen(monkeypatch)


def test_engine_loop_trims_the_heap_once_after_its_last_step(model, monkeypatch):
    engine = tiny.create_engine(model)
    request = engine.add_prompt(Prompt([1, 2, 3], 0), SamplingParams(3, ignore_eos=True))
    finish_reasons = []
    monkeypatch.setattr(engine_loop, "HEAP_TRIM_DELAY_SECONDS", -1)
    monkeypatch.setattr(engine_loop, "IDLE_POLL_SECONDS", 0)
    monkeypatch.setattr(engine_loop, "trim_heap", lambda: finish_reasons.append(request.finish_reason))
    stop_event = SimpleNamespace(is_set=iter([False] * 20 + [True]).__next__)
    engine_loop.EngineLoop(engine).run_until_stopped(stop_event)
    assert finish_reasons == ["length"]


@linux_only
def test_packing_does_not_keep_the_original_weights_resident():
    def measure_anonymous_bytes():
        return sum(mapping.anonymous for mapping in psutil.Process().memory_maps())

    tiny.wrap_model(tiny.build_hf_model()).optimize_layers(compile=False)  # Loads the kernels.
    model = tiny.wrap_model(tiny.build_hf_model(num_hidden_layers=4, hidden_size=512, intermediate_size=4096))
    release_startup_memory()
    initial_bytes = measure_anonymous_bytes()
    model.optimize_layers(compile=False)
    assert measure_anonymous_bytes() - initial_bytes < model.weight_bytes / 4
