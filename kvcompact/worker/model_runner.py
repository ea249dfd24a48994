"""Runs the forward pass of a `SchedulerOutput` on the device."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import AttentionMetadata, GraphAttentionBackend
from kvcompact.attention.factory import create_attention_backend
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.attention.offloaded_kv import OffloadedKV
from kvcompact.attention.upload import copy_to_device
from kvcompact.core.scheduler_output import SchedulerOutput
from kvcompact.kv_cache.page_pool import PagePool
from kvcompact.kv_cache.page_table import PageOps, RequestPageTables
from kvcompact.models.linear_attention import PagedRecurrentStates
from kvcompact.models.transformers_adapter import LayerInput, TransformersModel
from kvcompact.worker.cuda_graph import CaptureRequest, CudaGraphRunner
from kvcompact.worker.input_batch import InputBatch, fill_pending_tokens

# A graph keeps its temporary tensors allocated, which include several copies of each row's recurrent state.
MAX_RECURRENT_GRAPH_ROWS = 64


class ModelRunner:
    """The attention layers form up to two groups, global and sliding, each with its own backend and metadata."""

    def __init__(
        self, model: TransformersModel, kv_tensors: KVCacheTensors, offloaded_kv: OffloadedKV | None = None
    ) -> None:
        self._model = model
        self._input_batch = InputBatch(model.config, offloaded_kv)
        self._kv_tensors = kv_tensors
        config = model.config
        sliding_tensors = kv_tensors.view_with_head_dim(head_dim=config.head_dim // config.sliding_heads_per_page)
        groups = [
            (config.global_layers, kv_tensors, model.global_attention_spec),
            (config.sliding_layers, sliding_tensors, model.sliding_attention_spec),
        ]
        self._backends = [create_attention_backend(tensors, spec) for layers, tensors, spec in groups if layers]
        # Maps a layer to its group, its index in the group, and whether it stores keys and values.
        self._layer_locations = {
            layer: (group_index, index, True)
            for group_index, layers in enumerate(filter(None, (config.global_layers, config.sliding_layers)))
            for index, layer in enumerate(layers)
        }
        for layer, source_layer in config.kv_sharing_layers:
            group_index, index, _ = self._layer_locations[source_layer]
            self._layer_locations[layer] = group_index, index, False
        self.cuda_graphs: CudaGraphRunner | None = None

    @torch.inference_mode()
    def capture_graphs(self, pool: PagePool, max_num_seqs: int) -> None:
        """Capture the decode step if the model allows it. `pool` must hold no request yet."""
        config = self._model.config
        max_batch_size = min(max_num_seqs, MAX_RECURRENT_GRAPH_ROWS) if config.recurrent_layers else max_num_seqs
        if pool.num_pages < config.num_cache_heads + config.num_state_pages or not can_capture(self._model):
            return
        tables = RequestPageTables(pool, self._model.config)
        page_ops = PageOps()
        tables.append_tokens(1, page_ops)
        backends = [backend for backend in self._backends if isinstance(backend, GraphAttentionBackend)]
        snapshot = tables.create_snapshot()
        request = CaptureRequest(
            self._input_batch.build_attention_inputs(snapshot, 1, 0),
            self._input_batch.stack_model_inputs([0], np.zeros(1, np.int64), [snapshot]),
            partial(self._kv_tensors.apply_page_ops, *page_ops.to_arrays()),
        )
        self.cuda_graphs = CudaGraphRunner(backends, self._model.device)
        self.cuda_graphs.capture_steps(self._run_graph_forward, request, max_batch_size, self._model.vocab_size)
        tables.free_pages()
        pool.reset_peak()

    def execute_model(self, output: SchedulerOutput, sampled_token_ids: Tensor | None = None) -> Tensor:
        """Run the requests of `output` as one flat batch, and return the logits that they need, in order.

        `sampled_token_ids` are those of the previous step, if the host has not read them yet.
        """
        self._kv_tensors.apply_page_ops(*output.page_ops.to_arrays())
        graphs = self.cuda_graphs
        if graphs and (batch := self._input_batch.build_graph_batch(output.requests, graphs.max_batch_size)):
            logits = graphs.run_step(batch, sampled_token_ids)
            return logits if batch.logits_rows is None else logits[copy_to_device(batch.logits_rows, logits.device)]
        token_ids: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        inputs_by_request = []
        for request in output.requests:
            token_ids += request.token_ids
            positions += range(request.start, request.end)
            logits_indices += range(len(token_ids) - request.num_logits, len(token_ids))
            inputs_by_request.append(
                self._input_batch.build_attention_inputs(
                    request.page_tables, len(request.token_ids), request.num_prefix_tokens
                )
            )
        inputs_by_group = [list(inputs) for inputs in zip(*inputs_by_request, strict=True)]
        metadata = [
            backend.build_metadata(inputs) for backend, inputs in zip(self._backends, inputs_by_group, strict=True)
        ]
        packed_inputs = copy_to_device(np.array(token_ids + positions + logits_indices), self._model.device)
        model_inputs = packed_inputs.split([len(token_ids), len(token_ids), len(logits_indices)])
        fill_pending_tokens(model_inputs[0], sampled_token_ids)
        states = None
        if self._model.config.recurrent_layers:
            page_ids = np.stack([request.snapshot.state_page_ids[:, 0] for request in output.requests], dtype=np.int64)
            query_lengths = [len(request.token_ids) for request in output.requests]
            states = PagedRecurrentStates(
                self._kv_tensors, self._model.config, copy_to_device(page_ids, self._model.device), query_lengths
            )
        return self._run_forward(metadata, model_inputs, states)

    def _run_graph_forward(self, metadata: Sequence[AttentionMetadata], model_inputs: Tensor) -> Tensor:
        num_rows = model_inputs.shape[1]
        states = None
        if self._model.config.recurrent_layers:
            states = PagedRecurrentStates(self._kv_tensors, self._model.config, model_inputs[2:].T, [1] * num_rows)
        logits_indices = torch.arange(num_rows, device=model_inputs.device)
        return self._run_forward(metadata, (*model_inputs[:2], logits_indices), states)

    def _run_forward(
        self, metadata: Sequence[AttentionMetadata], model_inputs: Sequence[Tensor], states: PagedRecurrentStates | None
    ) -> Tensor:
        def attend_layer(layer: LayerInput) -> Tensor:
            group_index, index, stores_kv = self._layer_locations[layer.layer_index]
            if stores_kv:
                metadata[group_index].store_kv(index, layer.keys, layer.values)
            return metadata[group_index].compute_attention(index, layer.queries, layer.logit_params)

        token_ids, positions, logits_indices = model_inputs
        return self._model.forward(token_ids, positions, attend_layer, logits_indices, states)


def has_experts(model: TransformersModel) -> bool:
    return any("Expert" in type(child).__name__ for child in model.module.modules())


def can_capture(model: TransformersModel) -> bool:
    """An int8 product reads device values on the host. Whether expert routing does is detected during the capture."""
    quantization = getattr(model.module.config, "quantization_config", None)
    return model.device.type == "cuda" and not getattr(quantization, "load_in_8bit", False)
