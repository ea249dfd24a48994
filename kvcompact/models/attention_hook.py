"""Routes the attention calls of a transformers model to the handler of the current forward pass.

Under `torch.compile` the call is one opaque operator with no layer index, so all layers of one type share a graph.
The handler identifies the layer by counting calls.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION_NAME = "kvcompact"
OPERATOR_NAME = "kvcompact::attention"

AttentionHandler = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps queries, keys and values, each [heads, tokens, head_dim], to the output, [tokens, query_heads, head_dim]."""

_active_handler: ContextVar[AttentionHandler] = ContextVar("attention_handler")


def install_attention_hook(module: Any) -> None:
    """Make the text decoder of `module` call the active handler instead of transformers' attention."""
    AttentionInterface.register(IMPLEMENTATION_NAME, dispatch_attention)
    set_text_attention(module, IMPLEMENTATION_NAME)


def set_text_attention(module: Any, implementation: str) -> None:
    """Select the attention `implementation` of the text decoder. Image and audio encoders are unaffected."""
    is_multimodal = "text_config" in module.config.sub_configs
    module.set_attn_implementation({"text_config": implementation} if is_multimodal else implementation)


@contextmanager
def route_attention(handler: AttentionHandler) -> Iterator[None]:
    """Send the attention calls that this thread makes inside the block to `handler`."""
    token = _active_handler.set(handler)
    try:
        yield
    finally:
        _active_handler.reset(token)


def get_active_handler() -> AttentionHandler:
    return _active_handler.get()


def dispatch_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Call the active handler on a batch of size 1. The signature is that of transformers' attention functions."""
    handler = torch.ops.kvcompact.attention if torch.compiler.is_compiling() else _active_handler.get()
    return handler(query[0], key[0], value[0])[None], None


# `torch.library.custom_op` would add tens of microseconds of Python to every call.
torch.library.define(OPERATOR_NAME, "(Tensor queries, Tensor keys, Tensor values) -> Tensor")


@torch.library.impl(OPERATOR_NAME, "default")
def _run_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return _active_handler.get()(queries, keys, values).contiguous()


@torch.library.register_fake(OPERATOR_NAME)  # type: ignore[untyped-decorator]
def _create_fake_output(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return queries.new_empty(queries.shape[1], queries.shape[0], values.shape[2])
