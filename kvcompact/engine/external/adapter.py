"""The interface of an external engine: compute tokens after injected KV, and export the KV of those tokens."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvcompact.core.request import Request
from kvcompact.core.sampling import SampledToken
from kvcompact.errors import ModelError
from kvcompact.models.info import ModelInfo

# The start-up check computes the same token at position 0 and at this position.
PROBE_DISTANCE = 61
# The maximum relative errors, by norm, of a rotated key and of values that are computed after injected KV.
ROPE_TOLERANCE = 0.03
INJECTION_TOLERANCE = 0.15


@dataclass(eq=False)
class InjectedKV:
    """Slots that replace the KV of a request's first tokens. The keys are rotated for new tokens to follow directly."""

    kv: Tensor  # [2, layers, kv_heads, slots, head_dim]: keys, then values.
    content_id: str = field(default_factory=lambda: secrets.token_hex(16))  # Equal only if `kv` is equal.


@dataclass(eq=False)
class AdapterRequest:
    """Prefills `token_ids` after `injected_kv`, then samples up to `max_tokens` tokens."""

    injected_kv: InjectedKV | None
    token_ids: list[int]
    request: Request | None = None  # Supplies the sampling parameters. With None, the sampled token is discarded.
    max_tokens: int = 1
    forced_token_id: int | None = None  # A prompt token whose log-probability is requested.
    export_kv: bool = False
    cache_salt: str = ""  # The salt of the external engine's prefix cache, if `injected_kv` is None.

    sampled_tokens: list[SampledToken] = field(default_factory=list)  # `ExternalEngine` drains it after every step.
    exported_kv: Tensor | None = None  # With `export_kv`, the KV of `token_ids`, in the shape of `InjectedKV.kv`.
    num_cached_tokens: int = 0  # The number of `token_ids` that the external engine's prefix cache supplied.
    num_blocks: int = 0  # The final number of KV blocks, as the external engine reports it.
    is_finished: bool = False
    error: Exception | None = None

    @property
    def num_injected_slots(self) -> int:
        return self.injected_kv.kv.shape[3] if self.injected_kv else 0


class EngineAdapter(ModelInfo, ABC):
    """A `call` is an `AdapterRequest`. One `Request` takes several calls."""

    device = torch.device("cpu")
    block_size: int
    num_blocks: int
    max_model_len: int  # The maximum number of injected slots and tokens in one call.
    shares_prefixes: bool  # Whether calls share cached prefixes, so that an uncompacted context needs no export.
    max_num_seqs: int

    @abstractmethod
    def add_request(self, call: AdapterRequest) -> None: ...

    @abstractmethod
    def abort_request(self, call: AdapterRequest) -> None: ...

    @abstractmethod
    def step(self) -> None:
        """Advance the unfinished calls."""

    def can_resume(self, request: Request) -> bool:
        """Return whether a second call can continue the output of `request` exactly as the first would have."""
        return True

    def run_request(self, call: AdapterRequest) -> AdapterRequest:
        self.add_request(call)
        while not call.is_finished:
            self.step()
        if call.error:
            raise call.error
        return call

    def check_kv_round_trip(self, hint: str) -> None:
        """Raise `ModelError` if the engine's KV layout or RoPE is not the assumed one, which would corrupt outputs."""
        token_ids = [(7 * index + 300) % self.vocab_size for index in range(PROBE_DISTANCE)]
        full_kv = self.run_request(AdapterRequest(None, [*token_ids, token_ids[0]], export_kv=True)).exported_kv
        assert full_kv is not None
        injected_kv = InjectedKV(full_kv[:, :, :, :-1].contiguous())
        last_token_kv = self.run_request(AdapterRequest(injected_kv, token_ids[:1], export_kv=True)).exported_kv
        assert last_token_kv is not None
        # In the first layer, a key depends only on its token and its position.
        rotated_key = self.rope.move(full_kv[0, 0, :, 0].float(), torch.tensor(PROBE_DISTANCE))
        checks = {
            "its keys are not rotated as the model's config says": (rotated_key, full_kv[0, 0, :, -1], ROPE_TOLERANCE),
            "injected KV gives other values than the KV that it was exported from": (
                last_token_kv[1, :, :, 0],
                full_kv[1, :, :, -1],
                INJECTION_TOLERANCE,
            ),
        }
        for problem, (actual, expected, tolerance) in checks.items():
            if not (actual.float() - expected).norm() <= tolerance * expected.float().norm():
                raise ModelError(f"cannot use the cache of {self.backend}: {problem}. {hint}")
