"""The cost model that decides which draft tokens of speculative decoding are worth their verification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

# The number of tokens whose matrix products take as long as one pass over the weights.
TOKENS_PER_WEIGHT_PASS = {"cpu": 8, "cuda": 64}
# In a mixture of experts, most additional tokens read other weights.
EXPERT_TOKENS_PER_WEIGHT_PASS = 2
# Retrieval over offloaded tokens takes at most this fraction of the time of attention to all of them.
RETRIEVAL_COST_FRACTION = 1 / 4
# A larger batch already uses the device well.
MAX_SPECULATING_REQUESTS = 32
# A step with drafts has fixed costs, such as waiting for the previous step, which unlikely drafts do not repay.
MIN_DRAFT_PROBABILITY = 0.3
COST_MARGIN = 1.25


@dataclass(frozen=True)
class SpeculationConfig:
    """Costs are in bytes read. A step costs `weight_bytes`, and each token adds its matrix products and its KV."""

    weight_bytes: int
    tokens_per_weight_pass: int

    @classmethod
    def from_weights(cls, weight_bytes: int, device_type: str, has_experts: bool) -> Self:
        return cls(weight_bytes, EXPERT_TOKENS_PER_WEIGHT_PASS if has_experts else TOKENS_PER_WEIGHT_PASS[device_type])

    def compute_min_probabilities(self, kv_bytes: Sequence[float]) -> list[float]:
        """Return the acceptance probability from which a draft token pays, for requests that attend to `kv_bytes`."""
        token_costs = [self.weight_bytes / self.tokens_per_weight_pass + num_bytes for num_bytes in kv_bytes]
        cost_per_output_token = (self.weight_bytes + sum(token_costs)) / len(token_costs)
        return [max(MIN_DRAFT_PROBABILITY, COST_MARGIN * cost / cost_per_output_token) for cost in token_costs]
