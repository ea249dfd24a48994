"""Identifies the base model of a quantised copy or a GGUF file, whose weights only approximate the base model's."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# The token whose embedding is compared. It comes after the control tokens, whose embeddings may be untrained.
SAMPLED_TOKEN_ID = 300
NUM_SAMPLED_CHANNELS = 256
# The relative error of an embedding that is stored in 16 bits.
HALF_PRECISION_TOLERANCE = 0.004


@dataclass(frozen=True)
class WeightSignature:
    """Compactor files store this under the metadata key `lineage`, with these field names."""

    norms: str  # A checksum of the weights of each layer's first norm, which quantisers do not change.
    sample: list[float]  # The first `NUM_SAMPLED_CHANNELS` channels of the embedding of `SAMPLED_TOKEN_ID`.

    @classmethod
    def from_weights(cls, norms: Iterable[Tensor], embedding: Tensor) -> "WeightSignature":
        """`embedding` is the embedding of `SAMPLED_TOKEN_ID`."""
        content = b"".join(norm.detach().cpu().bfloat16().view(torch.int16).numpy().tobytes() for norm in norms)
        return cls(hashlib.sha256(content).hexdigest(), embedding.detach()[:NUM_SAMPLED_CHANNELS].float().tolist())

    def matches_base_model(self, base_signature: "WeightSignature", tolerance: float) -> bool:
        """`tolerance` is the maximum relative error that quantising the embedding can cause."""
        base_sample = torch.tensor(base_signature.sample)
        if self.norms != base_signature.norms:
            return False
        return bool((torch.tensor(self.sample) - base_sample).norm() <= tolerance * base_sample.norm())
