"""The `still` method: one pass of a small network selects the slots to keep, and latents summarise the others."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvcompact.compactors.base import Compactor, CompactSpan, Shape, SpanKV
from kvcompact.compactors.choice import Choice, choose, get_top_k_mask
from kvcompact.core.budget import Budget

NUM_FEATURES = 16
TRUNK_WIDTH = 96
TOKENS_PER_LATENT = 256
# Standardising a few heads per pass keeps the workspace in the CPU's cache. A GPU is faster with one launch.
CPU_HEADS_PER_PASS = 6
# A token's density logit is averaged over this many tokens on each side.
DENSITY_WINDOW_RADIUS = 12
# This many tokens on each side of a dense token also count as dense.
DENSE_MARGIN_TOKENS = 8
# Added to the scores of the tokens in `SpanKV.favoured`.
PRIORITY_BONUS = 1.5
# Masks the latent of a block with no dropped slot. It is finite in float16.
EMPTY_LATENT_BIAS = -1e4


def _create_zero_parameter(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(size))


class StillCompactor(Compactor):
    """The constant factors on the parameters set their relative learning rates under one Adam step size.

    The attribute names of the parameters and buffers are tensor names in compactor files.
    """

    adaptive = True
    takes_uniform = True
    trains_uniform = True
    mean: Tensor
    deviation: Tensor  # The standard deviation of each channel.
    blur: Tensor  # The attenuation of each key channel when RoPE is averaged over a latent's block.
    threshold: Tensor  # The minimum score of a kept slot under an automatic budget.
    dense_share: Tensor  # The fraction of the slots of dense text that an automatic budget keeps; 0 if uncalibrated.

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        num_heads = shape.heads
        head_dim = shape.head_dim

        # In a leading dimension of size 2, index 0 is for keys and index 1 is for values.
        self.register_buffer("mean", torch.zeros(2, num_heads, 1, head_dim))
        self.register_buffer("deviation", torch.ones(2, num_heads, 1, head_dim))
        self.register_buffer("blur", torch.ones(head_dim))
        self.embed = nn.Parameter(torch.randn(2, num_heads, head_dim, NUM_FEATURES) / (2 * head_dim) ** 0.5)
        self.embed_bias = _create_zero_parameter(num_heads, 1, NUM_FEATURES)

        self.mix = nn.Linear(num_heads * NUM_FEATURES, TRUNK_WIDTH)
        self.norm = nn.LayerNorm(TRUNK_WIDTH)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(TRUNK_WIDTH, TRUNK_WIDTH, 9, padding=4 * dilation, dilation=dilation, groups=8)
            for dilation in (1, 3)
        )
        self.trunk_readout = _create_zero_parameter(num_heads, TRUNK_WIDTH)
        self.own_readout = _create_zero_parameter(num_heads, NUM_FEATURES, 1)  # Scores a slot from its head's features.
        self.energy_readout = _create_zero_parameter(2, num_heads, 1)
        self.head_score = _create_zero_parameter(num_heads, 1)

        self.kept_key_gain = _create_zero_parameter(num_heads, head_dim)
        self.kept_mean_gain = _create_zero_parameter(num_heads, head_dim)
        self.kept_head_gain = _create_zero_parameter(2, num_heads, 1)
        self.kept_bias = _create_zero_parameter(num_heads, 1)

        self.latent_query = _create_zero_parameter(num_heads, NUM_FEATURES, 1)
        self.latent_gain = _create_zero_parameter(2, num_heads, head_dim)
        self.latent_offset = _create_zero_parameter(2, num_heads, head_dim)
        self.latent_bias = _create_zero_parameter(num_heads)

        self.density_readout = _create_zero_parameter(num_heads, NUM_FEATURES)
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("dense_share", torch.zeros(()))

    @torch.no_grad()
    def prepare(self, spans: Sequence[SpanKV]) -> None:
        for kv_index, name in enumerate(("keys", "values")):
            samples = torch.cat([getattr(span, name).flatten(0, 1) for span in spans], 1).float()
            self.mean[kv_index] = samples.mean(1, keepdim=True)
            self.deviation[kv_index] = samples.std(1, keepdim=True).clamp_min(1e-4)
        # Averaging a key over a block of positions attenuates a channel by the sinc of its rotations in that block.
        num_rotations = self.shape.rope.frequencies * TOKENS_PER_LATENT / self.squeeze / 2 / torch.pi
        self.blur[: 2 * len(num_rotations)] = torch.sinc(num_rotations).repeat(2)

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        scores, features = self._score_slots(span)
        num_heads, num_tokens = scores.shape
        num_latents = self.count_latents(num_tokens, budget)
        num_kept = None
        if budget.automatic:
            choice = Choice(self._select_automatic_slots(scores, features, span.quotable))
        else:
            if budget.slots >= scores.numel():
                num_latents = 0
            num_kept = min(budget.slots - num_heads * num_latents, scores.numel())
            if budget.uniform:
                num_kept -= num_kept % num_heads
            choice = choose(scores, num_kept, budget.uniform)
        kept_slots = CompactSpan.keeping(span, choice, num_kept)
        slots = CompactSpan.join([kept_slots, self._build_latents(span, features, choice, num_latents)])
        return replace(slots, choice=choice)

    def count_latents(self, num_tokens: int, budget: Budget) -> int:
        """Return the number of latents per head: one per `TOKENS_PER_LATENT` tokens, within half of `budget`."""
        return min(max(1, round(num_tokens / TOKENS_PER_LATENT)), budget.slots // (2 * self.shape.heads))

    def finish(self, slots: CompactSpan) -> CompactSpan:
        """Apply each head's gains, offsets and bias, which differ between kept slots and latents.

        The mean key determines how attention varies with distance, and the residual determines which token is
        attended to, so they have separate gains.
        """
        kept_gain = 1 + 0.5 * self.kept_key_gain + self.kept_head_gain[0]
        kept_corrections = (
            kept_gain,
            self.mean[0, :, 0] * (1 + 0.5 * self.kept_mean_gain - kept_gain),
            (1 + self.kept_head_gain[1]).expand_as(kept_gain),
            torch.zeros_like(kept_gain),
            3 * self.kept_bias,
        )
        latent_offset = 3 * self.latent_offset * self.deviation[:, :, 0]
        latent_corrections = (
            self.blur + 3 * self.latent_gain[0],
            latent_offset[0],
            1 + 3 * self.latent_gain[1],
            latent_offset[1],
            10 * self.latent_bias[:, None],
        )
        # A positive bias identifies a latent, because only a latent represents several tokens.
        row_indices = slots.heads + len(kept_gain) * (slots.bias > 0)
        key_gain, key_offset, value_gain, value_offset, bias = (
            functional.embedding(row_indices, torch.cat(tables))
            for tables in zip(kept_corrections, latent_corrections, strict=True)
        )
        return replace(
            slots,
            keys=torch.addcmul(key_offset, slots.keys, key_gain),
            values=torch.addcmul(value_offset, slots.values, value_gain),
            # A uniform cache has no bias, so a latent learns to raise its logit through its key offset.
            bias=torch.zeros_like(slots.bias) if self.uniform else slots.bias + bias[:, 0],
        )

    def extra_loss(self, span: SpanKV, dense: Tensor) -> Tensor:
        with torch.no_grad():
            features, _ = self._compute_features(span)
        return functional.binary_cross_entropy_with_logits(self._compute_density_logits(features), dense.float())

    @torch.no_grad()
    def calibrate(self, prose: Sequence[SpanKV], prose_ratio: float, dense_ratio: float) -> None:
        self.dense_share.fill_(bool(prose) / dense_ratio)
        if prose:
            scores = torch.cat([self._score_slots(span)[0].flatten() for span in prose])
            num_kept = int(len(scores) * (1 / prose_ratio - 1 / TOKENS_PER_LATENT))
            self.threshold.copy_(scores[get_top_k_mask(scores, num_kept)].min())

    @property
    def calibrated(self) -> bool:
        return bool(self.dense_share > 0)

    def _compute_features(self, span: SpanKV) -> tuple[Tensor, Tensor]:
        """Return each slot's features, [heads, tokens, NUM_FEATURES], and a prior score from its head and norms."""
        key_features, key_energy = self._embed_vectors(0, span.keys.flatten(0, 1))
        value_features, value_energy = self._embed_vectors(1, span.values.flatten(0, 1))
        prior = self.head_score + self.energy_readout[0] * key_energy + self.energy_readout[1] * value_energy
        return functional.gelu(key_features + value_features + self.embed_bias), prior

    def _score_slots(self, span: SpanKV) -> tuple[Tensor, Tensor]:
        """Return each slot's importance score, [heads, tokens], and its features."""
        features, prior = self._compute_features(span)
        trunk = self.norm(self.mix(features.transpose(0, 1).flatten(1))).T
        for convolution in self.convolutions:
            trunk = trunk + functional.gelu(convolution(trunk))
        scores = 0.5 * self.trunk_readout @ trunk + 2 * (features @ self.own_readout)[..., 0] + 10 * prior
        if span.favoured is not None:
            scores = scores + PRIORITY_BONUS * span.favoured
        return scores, features

    def _embed_vectors(self, kv_index: int, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Standardise the keys (`kv_index=0`) or values (1), and return their linear features and log mean square."""
        heads_per_pass = CPU_HEADS_PER_PASS if vectors.is_cpu else len(vectors)
        inverse_std = self.deviation[kv_index].reciprocal()
        inputs = (vectors, inverse_std, -self.mean[kv_index] * inverse_std, self.embed[kv_index])
        features = []
        norms = []
        for chunk, scale, shift, weight in zip(*(tensor.split(heads_per_pass) for tensor in inputs), strict=True):
            standardized = torch.addcmul(shift, chunk, scale).clamp_(-6, 6)
            features.append(standardized @ weight)
            norms.append(torch.linalg.vector_norm(standardized, dim=-1))
        return torch.cat(features), (torch.cat(norms).square() / vectors.shape[-1] + 1e-3).log()

    def _compute_density_logits(self, features: Tensor) -> Tensor:
        """Return, for each token, the log-odds that it is in dense text."""
        logits = 0.2 * torch.einsum("htf,hf->t", features, self.density_readout)
        window_size = 2 * DENSITY_WINDOW_RADIUS + 1
        return functional.avg_pool1d(logits[None], window_size, 1, DENSITY_WINDOW_RADIUS, count_include_pad=False)[0]

    def _select_automatic_slots(self, scores: Tensor, features: Tensor, verbatim_mask: Tensor | None) -> Tensor:
        """Return a mask of the slots that reach `threshold`, and of the top `dense_share` of the slots of dense text.

        Dense text gets a fixed fraction because a question may refer to any of its tokens.
        """
        density_logits = self._compute_density_logits(features)[None]
        dense_mask = functional.max_pool1d(density_logits, 2 * DENSE_MARGIN_TOKENS + 1, 1, DENSE_MARGIN_TOKENS) > 0
        if verbatim_mask is not None:
            dense_mask = dense_mask | verbatim_mask
        num_dense_slots = int(self.dense_share * dense_mask.sum() * len(scores))
        return get_top_k_mask(scores.masked_fill(~dense_mask, -torch.inf), num_dense_slots) | (scores >= self.threshold)

    def _build_latents(self, span: SpanKV, features: Tensor, choice: Choice, num_blocks: int) -> CompactSpan:
        """Return, for each head and block, a weighted mean of the dropped slots, with their log count as its bias.

        Every block has a latent, so that the number of slots is known without a device read.
        """
        num_tokens = features.shape[1]
        device = features.device
        block_indices = torch.arange(num_blocks, device=device)
        block_mask = torch.arange(num_tokens, device=device) * num_blocks // num_tokens == block_indices[:, None]
        dropped_mask = block_mask & ~choice.kept[:, None]  # [heads, blocks, tokens]
        logits = (features.detach() @ self.latent_query).transpose(1, 2)
        weights = torch.where(dropped_mask, logits, -1e4).softmax(-1).to(span.keys.dtype)
        num_dropped = dropped_mask.sum(-1).clamp_min(2 * self.uniform)
        centers = (block_indices + 0.5) * num_tokens / max(1, num_blocks)
        return CompactSpan(
            counts=torch.full(span.keys.shape[:2], num_blocks, device=device),
            keys=(weights @ span.keys.flatten(0, 1)).flatten(0, 1),
            values=(weights @ span.values.flatten(0, 1)).flatten(0, 1),
            bias=num_dropped.flatten().log().clamp_min(EMPTY_LATENT_BIAS),
            positions=centers.repeat(len(features)),
        )
