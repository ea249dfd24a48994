"""Captured decode steps. With no GPU, a mock recorder checks what a real capture relies on."""

import gc
import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from kvcompact.worker import cuda_graph, model_runner
from tests.support import tiny

pytest.importorskip("triton")
from kvcompact.attention.cuda.backend import TritonBackend
from kvcompact.kernels.cuda import cache_ops


def patch_graph_capture(monkeypatch):
    """A replay must launch with the grids, scalars and metadata addresses of the capture."""
    launches = []
    kernel_type = type(cache_ops.store_kv)
    run_kernel = kernel_type.run

    def record_launch(kernel, *arguments, grid, **options):
        # Metadata tensors are the integer ones; activations get new addresses outside a real graph.
        values = [*arguments, *options.values()]
        addresses = [value.data_ptr() for value in values if torch.is_tensor(value) and not value.is_floating_point()]
        launches.append((grid, addresses, [value for value in values if isinstance(value, int | float)]))
        return run_kernel(kernel, *arguments, grid=grid, **options)

    class MockRecorder:
        def capture_graph(self, step):
            def list_launches():
                launches.clear()
                step()
                return list(launches)

            def replay_step():
                assert captured and list_launches() == captured

            captured = list_launches()
            return replay_step

    monkeypatch.setattr(kernel_type, "run", record_launch)
    monkeypatch.setattr(model_runner, "create_attention_backend", TritonBackend)
    monkeypatch.setattr(model_runner, "can_capture", lambda _: True)
    monkeypatch.setattr(cuda_graph, "GraphRecorder", MockRecorder)


def generate_logprobs(engine):
    lengths = ((51, 5), (14, 4), (3, 3))
    requests = engine.run_until_finished(
        engine.add_prompt(tiny.create_prompt(length, seed=length), tiny.create_greedy_params(max_tokens))
        for length, max_tokens in lengths
    )
    return [logprob for request in requests for logprob in request.logprobs]


def test_captured_decoding_matches_eager_across_a_compaction_and_a_new_page(monkeypatch):
    model = tiny.wrap_model(tiny.build_hf_model("gemma3"))
    eager_engine = tiny.create_engine(model, tiny.build_still_compactor(model))
    eager_engine.model_runner.cuda_graphs = None
    expected = generate_logprobs(eager_engine)
    monkeypatch.setattr(cuda_graph, "BATCH_SIZES", (1, 4))
    if not torch.cuda.is_available():
        patch_graph_capture(monkeypatch)
    engine = tiny.create_engine(model, tiny.build_still_compactor(model))
    graphs = engine.model_runner.cuda_graphs
    assert graphs.batch_sizes == [1, 4]
    assert (engine.get_stats().num_used_pages, engine.get_stats().peak_used_pages) == (0, 0)

    replayed_logits = []
    run_step = graphs.run_step

    def record_logits(*args):
        replayed_logits.append(run_step(*args))
        return replayed_logits[-1]

    monkeypatch.setattr(graphs, "run_step", record_logits)
    assert generate_logprobs(engine) == pytest.approx(expected, abs=2e-4)
    assert 3 in map(len, replayed_logits)
    assert engine.get_stats().num_accepted_tokens > 0
    assert engine.compaction_seconds > 0


@pytest.mark.parametrize("family", ["gemma3", "qwen3-moe", "qwen3.5, recurrent"])
def test_small_mixed_and_overlapped_steps_match_eager(family, monkeypatch):
    model = tiny.wrap_model(tiny.build_hf_model(family))

    def run_requests(engine):
        requests = [engine.add_prompt(tiny.create_prompt(26), tiny.create_greedy_params(4))]
        engine.step()
        # This prompt is prefilled beside the first request's decoding, whose sliding window is full.
        requests.append(engine.add_prompt(tiny.create_prompt(2, seed=1), tiny.create_greedy_params(2)))
        return [logprob for request in engine.run_until_finished(requests) for logprob in request.logprobs]

    eager_engine = tiny.create_engine(model)
    eager_engine.model_runner.cuda_graphs = None
    expected = run_requests(eager_engine)
    monkeypatch.setattr(cuda_graph, "BATCH_SIZES", (4,))
    if not torch.cuda.is_available():
        patch_graph_capture(monkeypatch)
    engine = tiny.create_engine(model, speculation=False, overlap_scheduling=True)
    graphs = engine.model_runner.cuda_graphs
    if not graphs.batch_sizes and family == "qwen3-moe" and torch.cuda.is_available():
        pytest.skip("PyTorch's float32 expert product reads the device")
    run_step = Mock(wraps=graphs.run_step)
    monkeypatch.setattr(graphs, "run_step", run_step)
    assert run_requests(engine) == pytest.approx(expected, abs=2e-4)
    row_counts = [len(call.args[0].end_offsets) for call in run_step.call_args_list]
    assert row_counts == ([2, 1] if "recurrent" in family else [3, 2, 1])


def test_captured_decoding_into_lookahead_pages_matches_eager(monkeypatch):
    model = tiny.wrap_model(tiny.build_hf_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1))
    eager_engine = tiny.create_engine(model)
    eager_engine.model_runner.cuda_graphs = None
    expected = tiny.generate_greedy(eager_engine, tiny.create_prompt(14), 22)
    monkeypatch.setattr(cuda_graph, "BATCH_SIZES", (1,))
    monkeypatch.setattr("kvcompact.core.scheduler.REQUESTS_PER_LOOKAHEAD_PAGE", 1)
    if not torch.cuda.is_available():
        patch_graph_capture(monkeypatch)
    engine = tiny.create_engine(model, speculation=False, overlap_scheduling=True)
    allocate_slots = Mock(wraps=engine.kv_cache.allocate_slots)
    monkeypatch.setattr(engine.kv_cache, "allocate_slots", allocate_slots)
    actual = tiny.generate_greedy(engine, tiny.create_prompt(14), 22)
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
    assert [call.args[1] for call in allocate_slots.call_args_list] == [14, 18, 3]


def test_captured_retrieval_matches_eager_and_replays_only_while_tokens_are_offloaded(monkeypatch):
    model = tiny.wrap_model(tiny.build_hf_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1))

    def run_requests(engine):
        # Only the first request is offloaded. Its prompt ends in a chunk of one token, which needs exact attention.
        requests = [engine.add_prompt(tiny.create_prompt(147), tiny.create_greedy_params(3))]
        engine.step()
        engine.step()
        requests.append(engine.add_prompt(tiny.create_prompt(9), tiny.create_greedy_params(3)))
        engine.run_until_finished(requests)
        return [logprob for request in requests for logprob in request.logprobs], engine.count_fetched_tokens()

    options = {"kv": "offload", "max_resident_length": 140, "host_memory": 2**24, "max_num_batched_tokens": 146}
    options["sparse_prefill"] = False
    eager_engine = tiny.create_engine(model, fetch_threshold=0.01, **options)
    eager_engine.model_runner.cuda_graphs = None
    expected_logprobs, expected_fetch_count = run_requests(eager_engine)
    monkeypatch.setattr(cuda_graph, "BATCH_SIZES", (1, 4))
    if not torch.cuda.is_available():
        patch_graph_capture(monkeypatch)
        create_config = tiny.create_engine_config
        monkeypatch.setattr(
            tiny, "create_engine_config", lambda *arguments: replace(create_config(*arguments), has_fetch_cache=True)
        )
    engine = tiny.create_engine(model, fetch_threshold=0.01, **options)
    graphs = engine.model_runner.cuda_graphs
    replayed_kinds = []
    for kind, steps in (("plain", graphs._steps), ("retrieval", graphs._retrieval_steps)):
        steps[:] = [
            replace(step, replay=lambda replay=step.replay, kind=kind: (replayed_kinds.append(kind), replay()))
            for step in steps
        ]
    logprobs, fetch_count = run_requests(engine)
    assert logprobs == pytest.approx(expected_logprobs, abs=2e-4)
    assert fetch_count == expected_fetch_count > 0
    assert replayed_kinds == ["retrieval", "plain"]


@pytest.mark.gpu
def test_freed_engine_releases_its_memory_and_later_engines_still_capture(model):
    gc.disable()
    try:
        for _ in range(3):
            engine = tiny.create_engine(model, tiny.build_still_compactor(model))
            assert engine.model_runner.cuda_graphs.batch_sizes == list(cuda_graph.BATCH_SIZES)
            generate_logprobs(engine)
            pool_reference = weakref.ref(engine.kv_tensors.keys)
            del engine
            assert pool_reference() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_model_that_reads_the_device_decodes_eagerly(model, caplog):
    expected = generate_logprobs(tiny.create_engine(model))
    reading_model = tiny.wrap_model(tiny.build_hf_model())
    reading_model.module.lm_head.register_forward_hook(lambda _, inputs, output: output + 0 * float(output.sum()))
    engine = tiny.create_engine(reading_model)
    assert engine.model_runner.cuda_graphs.batch_sizes == []
    assert "the model reads the device" in caplog.text
    assert generate_logprobs(engine) == pytest.approx(expected, abs=2e-4)
    assert torch.rand(1, device="cuda") < 1
