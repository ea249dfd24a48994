"""Sampling parameters, and the inputs and outputs of the sampler."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvcompact.errors import OptionError

MAX_TOP_LOGPROBS = 20
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
}


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 selects the most likely token.
    top_p: float = 1.0
    seed: int | None = None
    ignore_eos: bool = False
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    min_tokens: int = 0
    presence_penalty: float = 0.0  # Counts output tokens only.
    frequency_penalty: float = 0.0  # Counts output tokens only.
    repetition_penalty: float = 1.0  # Counts prompt and output tokens.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int = 0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "min_tokens", "top_k"):
            if getattr(self, name) < 0:
                raise OptionError(name, f"must not be negative, not {getattr(self, name)}")
        for name, (minimum, maximum) in _SAMPLING_RANGES.items():
            if not minimum <= getattr(self, name) <= maximum:
                raise OptionError(name, f"must be from {minimum} to {maximum}, not {getattr(self, name)}")
        if not 0 < self.top_p <= 1:
            raise OptionError("top_p", f"must be above 0 and at most 1, not {self.top_p}")
        for token_id, bias in self.logit_bias.items():
            if not -100 <= bias <= 100:
                raise OptionError("logit_bias", f"must have values from -100 to 100, not {bias} for token {token_id}")


@dataclass(frozen=True)
class LogitsAdjustments:
    """The state of a request that the penalties and masks of one sampled token depend on."""

    prompt_token_ids: Collection[int]  # Distinct. Empty without a repetition penalty.
    output_token_counts: Mapping[int, int]
    banned_token_ids: Collection[int]
    allowed_mask: NDArray[np.bool_] | None


@dataclass(slots=True)
class SamplingInput:
    """Tells the sampler how to choose the token for one row of logits."""

    params: SamplingParams
    known_token_id: int | None = None  # A prompt token whose log-probability is requested.
    quantile: float = 0.0  # Uniform in [0, 1), from the request's own generator.
    adjustments: LogitsAdjustments | None = None


# For a row of logits whose token will be discarded.
UNUSED_SAMPLING_INPUT = SamplingInput(SamplingParams())


class SampledToken(NamedTuple):
    token_id: int
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...] = ()  # The most likely token ids, with their log-probabilities.


class TokenConstraint(Protocol):
    """Restricts the tokens that one request may generate."""

    grammar: str  # The constraint in llguidance's format, for an external engine that enforces it itself.

    def get_allowed_mask(self, token_ids: list[int], /) -> NDArray[np.bool_]:
        """Return which tokens of the vocabulary may follow. The `token_ids` of each call extend those of the last."""
        ...

    def clone_for_request(self, num_prompt_tokens: int, /) -> "TokenConstraint":
        """Return an independent copy in the current state, which ignores the first `num_prompt_tokens` tokens."""
        ...
