"""The public interface of a compaction method. The built-in methods use only this interface.

A *head* here is one KV head of one global-attention layer; heads are numbered layer by layer.
"""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from kvcompact.compactors.choice import Choice
from kvcompact.core.budget import Budget
from kvcompact.kernels.rope import Rope
from kvcompact.plugins import read_source_with_imports
from kvcompact.settings import DEFAULT_POSITION_SCALE


@dataclass(frozen=True)
class Shape:
    """The KV dimensions and the RoPE of the model's global-attention layers."""

    layers: int
    kv_heads: int
    head_dim: int
    rope: Rope

    @property
    def heads(self) -> int:
        return self.layers * self.kv_heads


@dataclass(frozen=True)
class References:
    """The queries that the model computes while it repeats a span, or those of the span's `query_window`.

    A KV head has the queries of all its query heads.
    """

    queries: Tensor  # [layers, kv_heads, queries, head_dim]: scaled, and rotated as if the span began at position 0
    elsewhere: Tensor  # [layers, kv_heads, queries]: the log-sum-exp of each query's logits outside the span
    tokens: int  # The number of tokens that were prefilled to compute the queries.

    def compute_attention_probs(self, layer_index: int, keys: Tensor) -> Tensor:
        """Return [kv_heads, queries, tokens] for one layer's rotated `keys`, normalised together with `elsewhere`."""
        logits = torch.cat((self.queries[layer_index] @ keys.mT, self.elsewhere[layer_index, ..., None]), -1)
        return logits.softmax(-1)[..., :-1]


@dataclass(frozen=True)
class SpanKV:
    """The keys (without RoPE) and values of consecutive tokens, both [layers, kv_heads, tokens, head_dim]."""

    keys: Tensor
    values: Tensor
    # Both masks are [tokens] bool, and are set only with an automatic budget.
    favoured: Tensor | None = None  # Marks exact fields and the anchor.
    quotable: Tensor | None = None  # Marks tool results and fenced blocks.
    references: References | None = None  # Set if the method has `wants_queries`.


@dataclass(frozen=True)
class CompactSpan:
    """The slots of a compacted span, packed in head order."""

    counts: Tensor  # [layers, kv_heads] int64: the number of slots of each head
    keys: Tensor  # [slots, head_dim], without RoPE
    values: Tensor  # [slots, head_dim]
    bias: Tensor  # [slots] float32, added to the attention logit
    positions: Tensor  # [slots] float32: the slot's offset in the span, from 0 to the span's token count
    choice: Choice | None = None  # The selection of the kept slots, through which training passes a gradient.

    @classmethod
    def keeping(cls, span: SpanKV, kept: Tensor | Choice, slot_count: int | None = None) -> "CompactSpan":
        """Return the slots of `span` where `kept`, a [layers, kv_heads, tokens] mask or a `Choice`, is true.

        Passing their number as `slot_count` saves a device synchronisation.
        """
        choice = kept if isinstance(kept, Choice) else None
        mask = (kept.kept if isinstance(kept, Choice) else kept).view(span.keys.shape[:3])
        indices = (mask.nonzero() if slot_count is None else mask.nonzero_static(size=slot_count)).unbind(1)
        positions = indices[2].float()
        bias = torch.zeros_like(positions)
        return cls(mask.sum(-1), span.keys[indices], span.values[indices], bias, positions, choice)

    @classmethod
    def join(cls, parts: Sequence["CompactSpan"]) -> "CompactSpan":
        """Concatenate `parts` within each head, in their order."""
        order = torch.cat([part.heads for part in parts]).argsort(stable=True)
        fields = zip(*((part.keys, part.values, part.bias, part.positions) for part in parts), strict=True)
        keys, values, bias, positions = (torch.cat(tensors).index_select(0, order) for tensors in fields)
        return cls(torch.stack([part.counts for part in parts]).sum(0), keys, values, bias, positions)

    @property
    def heads(self) -> Tensor:
        """The head index of each slot."""
        return torch.repeat_interleave(self.counts.flatten().to(self.keys.device), output_size=len(self.keys))

    def map_positions(
        self, start: float, num_tokens: float, num_positions: float, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """Return each slot's position in the context.

        The span begins at position `start`, and every `num_tokens` of its tokens occupy `num_positions` positions.
        """
        return start + self.positions.to(dtype) * num_positions / num_tokens


class Compactor(nn.Module):
    """The base class of a method, which implements `compact`. `kvcompact train` trains its parameters, if any."""

    drops_old_spans = False  # The budget goes to a longer raw tail, and old spans get no slots.
    wants_queries = False  # The method needs `SpanKV.references`, which cost another forward pass over the span.
    query_window = 0  # If above 0, those are the queries of this many final tokens, which count as `elsewhere`.
    takes_uniform = False  # The method supports `Budget.uniform`.
    trains_uniform = False  # The method has a second set of weights for uniform budgets.
    uniform = False  # True on the instance that holds that second set.
    adaptive = False  # The method implements `calibrate`, and supports automatic budgets once it is calibrated.
    squeeze = DEFAULT_POSITION_SCALE  # The default number of tokens per position; the user or the length may change it.
    # Set by calibration if, under automatic budgets, accuracy on dense text is no lower with unscaled positions.
    minimize_position_scale = False
    learning_rate = 3e-3
    trained_task_kinds: Sequence[str] = ()  # The kinds of evaluation task that the loaded weights were trained on.

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        """Return at most `budget.slots` slots, summed over all heads. `span` must not be modified."""
        raise NotImplementedError

    def finish(self, slots: CompactSpan) -> CompactSpan:
        """Apply per-slot corrections to the result of `compact`.

        Training also applies them to the distractor spans. A gain or bias inside `compact` would instead learn to
        distinguish the queried span from the distractors.
        """
        return slots

    def prepare(self, spans: Sequence[SpanKV]) -> None:
        """Initialise statistics from the sample `spans`. Training calls this once, before the first step."""

    def extra_loss(self, span: SpanKV, dense: Tensor) -> Tensor | float:
        """Return a term to add to each training step's loss. `dense` marks the tokens of code, tables and logs."""
        return 0.0

    def calibrate(self, prose: Sequence[SpanKV], prose_ratio: float, dense_ratio: float) -> None:
        """Make automatic budgets give `prose_ratio` and `dense_ratio`. An empty `prose` clears the calibration."""
        raise NotImplementedError

    @property
    def calibrated(self) -> bool:
        return False

    @property
    def simulated_slot_bytes(self) -> float | None:
        """The size of a slot in a format that the method only simulates. Reports then calculate its KV size."""
        return None

    @property
    def identity(self) -> str:
        """A hash of the method's source and weights. Saved KV and results are reused only if it is unchanged."""
        source = read_source_with_imports(Path(inspect.getfile(type(self))))
        return hashlib.sha256(source + (type(self).__name__ + hash_tensors(self.state_dict())).encode()).hexdigest()


def hash_tensors(tensors: dict[str, Tensor]) -> str:
    """Return the SHA-256 of the bytes of `tensors`, concatenated in name order."""
    content = (tensors[name].detach().cpu().flatten().view(torch.uint8).numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(content)).hexdigest()
