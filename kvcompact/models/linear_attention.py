"""Runs a hybrid model's linear attention layers on a flat batch, with a separate recurrent state per request."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.config.model import ModelConfig
from kvcompact.models.module_wrapper import ModuleWrapper


class RecurrentStates(Protocol):
    """The states of the requests in one batch.

    The state of one request in one layer is a float32 vector, which is zero before the first token. `layer_index`
    counts recurrent layers only.
    """

    query_lengths: Sequence[int]  # The number of new tokens of each request.

    def read_states(self, layer_index: int, request_indices: Tensor) -> Tensor: ...

    def write_states(self, layer_index: int, request_indices: Tensor, states: Tensor) -> None: ...


class PagedRecurrentStates:
    """Stores each request's state in full pages, so that it is shared, copied and offloaded like KV pages."""

    def __init__(
        self, kv_tensors: KVCacheTensors, config: ModelConfig, page_ids: Tensor, query_lengths: Sequence[int]
    ) -> None:
        """`page_ids` is [requests, num_state_pages], on the device."""
        self.query_lengths = query_lengths
        self._state_size = sum(config.state_sizes)
        self._pools = [pool.flatten(1).view(torch.float32) for pool in (kv_tensors.keys, kv_tensors.values)]
        self._page_ids = page_ids.unflatten(1, (len(config.recurrent_layers), -1))

    def read_states(self, layer_index: int, request_indices: Tensor) -> Tensor:
        page_ids = self._page_ids[request_indices, layer_index]
        return torch.cat([pool[page_ids].flatten(1) for pool in self._pools], 1)[:, : self._state_size]

    def write_states(self, layer_index: int, request_indices: Tensor, states: Tensor) -> None:
        page_ids = self._page_ids[request_indices, layer_index]
        page_size = self._pools[0].shape[1]
        padded_states = nn.functional.pad(states, (0, 2 * page_ids.shape[1] * page_size - self._state_size))
        for pool, half in zip(self._pools, padded_states.chunk(2, 1), strict=True):
            pool[page_ids] = half.view(*page_ids.shape, page_size)


class SharedInitialState:
    """Starts every request from `initial_state`, [layers, size], which is not modified.

    `final_states` holds the last state written in each layer.
    """

    def __init__(self, initial_state: Tensor, query_lengths: Sequence[int]) -> None:
        self.query_lengths = query_lengths
        self.final_states = list(initial_state)
        self._initial_state = initial_state

    def read_states(self, layer_index: int, request_indices: Tensor) -> Tensor:
        return self._initial_state[layer_index].expand(len(request_indices), -1)

    def write_states(self, layer_index: int, request_indices: Tensor, states: Tensor) -> None:
        self.final_states[layer_index] = states[-1].detach()


class LinearAttentionAdapter:
    """Wraps the linear attention modules in `decoder_layers`, so that they use the states given to `begin_forward`."""

    def __init__(self, decoder_layers: nn.ModuleList, config: ModelConfig) -> None:
        self._config = config
        self._states: RecurrentStates | None = None
        # Requests with equal query lengths run as one batch. Each group has their indices and their rows.
        self._groups: list[tuple[Tensor, Tensor]] = []
        for layer_index, decoder_index in enumerate(config.recurrent_layers):
            layer = decoder_layers[decoder_index]
            original = layer.get_submodule("linear_attn")
            layer.linear_attn = _LinearAttentionWrapper(original, partial(self._run_layer, layer_index))

    def begin_forward(self, states: RecurrentStates | None, token_ids: Tensor) -> None:
        """Set the `states` of the next forward pass. With None, `token_ids` is one request with a zero state."""
        device = token_ids.device
        self._states = states or SharedInitialState(self.create_zero_state(device), [len(token_ids)])
        query_lengths = self._states.query_lengths
        if len(set(query_lengths)) == 1:  # This uploads nothing, so a CUDA graph can capture it.
            rows = torch.arange(len(token_ids), device=device).view(len(query_lengths), -1)
            self._groups = [(torch.arange(len(rows), device=device), rows)]
            return
        start_rows = torch.tensor([0, *accumulate(query_lengths)])
        indices_by_length = defaultdict(list)
        for request_index, length in enumerate(query_lengths):
            indices_by_length[length].append(request_index)
        self._groups = [
            (torch.tensor(indices, device=device), (start_rows[indices, None] + torch.arange(length)).to(device))
            for length, indices in indices_by_length.items()
        ]

    def create_zero_state(self, device: torch.device) -> Tensor:
        return torch.zeros(len(self._config.recurrent_layers), sum(self._config.state_sizes), device=device)

    def _run_layer(self, layer_index: int, module: nn.Module, hidden_states: Tensor) -> Tensor:
        assert self._states
        config = self._config
        output = torch.empty_like(hidden_states)
        for request_indices, rows in self._groups:
            parts = self._states.read_states(layer_index, request_indices).split(config.state_sizes, 1)
            conv_state, recurrent_state = (
                part.unflatten(1, shape) for part, shape in zip(parts, config.state_shapes, strict=True)
            )
            # The cache lasts for one call. A cache for all layers would hold a second copy of every state.
            cache_layer = _DifferentiableCacheLayer(conv_state.to(hidden_states.dtype), recurrent_state)
            cache = Cache(layers=[cache_layer] * (config.recurrent_layers[layer_index] + 1))
            output[0, rows] = module(hidden_states[0, rows], cache)
            self._states.write_states(layer_index, request_indices, cache_layer.flatten_states())
        return output


class _LinearAttentionWrapper(ModuleWrapper):
    def __init__(self, original: nn.Module, run_layer: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__(original)
        self._run_layer = run_layer

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return self._run_layer(self.original, hidden_states)


class _DifferentiableCacheLayer(LinearAttentionLayer):  # type: ignore[misc]
    """Stores the new recurrent state separately, because overwriting the initial one would invalidate its gradient."""

    def __init__(self, conv_state: Tensor, recurrent_state: Tensor) -> None:
        super().__init__()
        self.update_conv_state(conv_state)
        self._final_state: Tensor = super().update_recurrent_state(recurrent_state)

    def update_recurrent_state(self, recurrent_states: Tensor, *_: Any, **__: Any) -> Tensor:
        self._final_state = recurrent_states
        return recurrent_states

    def flatten_states(self) -> Tensor:
        return torch.cat((self.conv_states[0].flatten(1), self._final_state.flatten(1)), 1).float()
