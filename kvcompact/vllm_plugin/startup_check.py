"""Runs compactions with known results through vLLM's scheduler and workers, before the server accepts a request.

This covers whatever the deployment uses: its model runner, attention backend, CUDA graphs and tensor parallelism.
"""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from kvcompact.compactors.base import Compactor
from kvcompact.engine.external.adapter import INJECTION_TOLERANCE, PROBE_DISTANCE, ROPE_TOLERANCE
from kvcompact.errors import ConfigError, ModelError
from kvcompact.kv_cache.compaction_schedule import SpanRange
from kvcompact.vllm_plugin.layouts import SlotLayout
from kvcompact.vllm_plugin.worker import read_slots

NUM_PREFIX_TOKENS = 6
NUM_SPAN_TOKENS = 100
NUM_SPAN_SLOTS = 8
NUM_WINDOW_TOKENS = 11
NUM_PROBE_TOKENS = NUM_PREFIX_TOKENS + NUM_SPAN_TOKENS + NUM_WINDOW_TOKENS + 1


def check_compaction(scheduler: Any, executor: Any, compactor: Compactor) -> None:
    """Raise `ModelError` unless a prompt with a compacted span gets the KV of the same prompt without that span."""
    model_config = scheduler.vllm_config.model_config
    if model_config.max_model_len <= NUM_PROBE_TOKENS:
        raise ConfigError(f"the kvcompact plug-in needs max_model_len above {NUM_PROBE_TOKENS}")
    token_ids = [(7 * index + 300) % model_config.get_vocab_size() for index in range(NUM_PROBE_TOKENS)]
    span_ids = token_ids[:NUM_SPAN_TOKENS]
    prompt_ids = token_ids[NUM_SPAN_TOKENS:]
    expected = _run_probe(scheduler, executor, prompt_ids, [SlotLayout(0)])

    def run_with_span(start: int, num_positions: int, num_slots: int) -> Tensor:
        span = SpanRange(start, start + NUM_SPAN_TOKENS, NUM_PROBE_TOKENS - 1, num_positions)
        layouts = [SlotLayout(start), SlotLayout(start).replace_spans([(span, num_slots)])]
        return _run_probe(scheduler, executor, prompt_ids[:start] + span_ids + prompt_ids[start:], layouts)

    # A span that is dropped directly before the last token leaves no trace in any layer.
    after_drop = run_with_span(len(prompt_ids) - 1, 0, 0)
    # In the first layer, a key depends only on its token and its position.
    after_move = run_with_span(NUM_PREFIX_TOKENS, PROBE_DISTANCE, 0 if compactor.drops_old_spans else NUM_SPAN_SLOTS)
    moved_keys = compactor.shape.rope.move(expected[0, 0], torch.tensor(PROBE_DISTANCE))
    checks = {
        "a token after a dropped span has the wrong KV": (after_drop[..., -1, :], expected[..., -1, :]),
        "the raw window has the wrong keys": (after_move[0, 0, :, :-1], moved_keys[:, :-1]),
        "a token after a compacted span has the wrong key": (after_move[0, 0, :, -1], moved_keys[:, -1]),
    }
    tolerances = INJECTION_TOLERANCE, ROPE_TOLERANCE, ROPE_TOLERANCE
    for (problem, (actual_kv, expected_kv)), tolerance in zip(checks.items(), tolerances, strict=True):
        if not (error := float((actual_kv - expected_kv).norm() / expected_kv.norm())) <= tolerance:
            raise ModelError(
                f"the start-up check of the kvcompact plug-in failed: {problem} (relative error {error:.3f}, "
                f"tolerance {tolerance}). Try enforce_eager, or another attention backend"
            )


def _run_probe(scheduler: Any, executor: Any, token_ids: list[int], layouts: Sequence[SlotLayout]) -> Tensor:
    """Return the KV of the raw window and the last token, with the shape [2, layers, heads, slots, head_dim]."""
    manager = scheduler.kv_cache_manager
    request = Request("kvcompact-probe", token_ids, SamplingParams(max_tokens=1, temperature=0), None)
    block_ids: list[int] = []
    with patch.multiple(manager, enable_caching=False, plan_layouts=lambda request: layouts):
        scheduler.add_request(request)
        # Each step computes at least one token, and one more step tells the workers that the request has finished.
        for _ in range(len(token_ids) + 1):
            if not scheduler.has_requests():
                break
            scheduler_output = scheduler.schedule()
            if scheduler_output.num_scheduled_tokens:
                (block_ids,) = manager.get_blocks(request.request_id).get_block_ids()
            output = executor.execute_model(scheduler_output, non_block=True).result()
            scheduler.update_from_output(scheduler_output, output or executor.sample_tokens(None, True).result())
    if not request.is_finished():
        raise ModelError("the start-up check of the kvcompact plug-in failed: a compacted request does not finish")
    end = len(token_ids) - layouts[-1].num_removed_slots
    worker_kv = executor.collective_rpc(read_slots, args=(block_ids, end - NUM_WINDOW_TOKENS - 1, end))
    return torch.from_numpy(np.concatenate(worker_kv, 2))
