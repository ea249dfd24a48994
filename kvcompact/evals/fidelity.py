"""Measures how far an arm's next-token distributions are from the full cache's, along the full cache's own output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from kvcompact.core.request import Request
from kvcompact.core.scheduler_output import SchedulerOutput
from kvcompact.evals.results import Results

# Larger than any logit's magnitude, and within float16's range.
LOGIT_BOUND = 1e4


@dataclass(frozen=True)
class RecordedOutput:
    token_ids: list[int]
    logits: Tensor  # [tokens, vocab_size], from `pack_logits`. Row i predicts `token_ids[i]`.


@dataclass
class _WatchedRequest:
    first_index: int  # The index in the request of the first token whose logits are recorded.
    forced_token_ids: Sequence[int]
    logits_by_offset: dict[int, Tensor] = field(default_factory=dict)


class LogitsRecorder:
    """A `NativeEngine.forward_hook` that keeps the logits of the watched requests."""

    def __init__(self) -> None:
        self._watched: dict[int, _WatchedRequest] = {}

    def watch_request(self, request: Request, forced_token_ids: Sequence[int] = ()) -> Request:
        """Record a greedy `request` that has not run yet, and make it generate `forced_token_ids`.

        Forced tokens are decoded one by one. As part of a prompt, they would bypass the retrieval of `--kv offload`.
        """
        self._watched[request.request_id] = _WatchedRequest(request.next_sample_index, forced_token_ids)
        return request

    def pop_output(self, request: Request) -> RecordedOutput:
        """Return the scored prompt tokens and the output of a finished `request`, with their logits."""
        watched = self._watched.pop(request.request_id)
        token_ids = request.token_ids[watched.first_index :]
        rows = [watched.logits_by_offset[offset] for offset in range(len(token_ids))]
        return RecordedOutput(token_ids, torch.stack(rows) if rows else torch.empty(0, 0))

    def __call__(self, output: SchedulerOutput, run_forward: Callable[[], Tensor]) -> Tensor:
        logits = run_forward()
        rows_by_request = logits.split([scheduled.num_logits for scheduled in output.requests])
        for scheduled, rows in zip(output.requests, rows_by_request, strict=True):
            if not (watched := self._watched.get(scheduled.request_id)):
                continue
            # A row that follows a rejected draft token is overwritten in a later step.
            for offset, row in enumerate(rows, scheduled.sample_indices.start - watched.first_index):
                watched.logits_by_offset[offset] = pack_logits(row)
                if offset < len(watched.forced_token_ids):
                    row[watched.forced_token_ids[offset]] = LOGIT_BOUND
        return logits


def pack_logits(logits: Tensor) -> Tensor:
    """Return `logits` in float16 on the host. Each row's maximum becomes 0, near which float16 is most precise."""
    return (logits - logits.amax(-1, keepdim=True)).clamp_min(-LOGIT_BOUND).half().cpu()


def compute_token_kl(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(reference || other) in nats for each row."""
    reference_logprobs, logprobs = (tensor.float().log_softmax(-1) for tensor in (reference_logits, logits))
    return functional.kl_div(logprobs, reference_logprobs, reduction="none", log_target=True).sum(-1).clamp_min(0)


def measure_fidelity(reference: RecordedOutput, logits: Tensor) -> Results:
    """Return a row's fidelity fields, given an arm's `logits` for the first tokens of `reference`."""
    num_tokens = len(logits)
    if not num_tokens:
        return {}
    is_equal = logits.argmax(-1) == torch.tensor(reference.token_ids[:num_tokens])
    return {
        "kl": float(compute_token_kl(reference.logits[:num_tokens], logits).mean()),
        "top1_agreement": int(is_equal.sum()) / num_tokens,
        "reference_tokens": num_tokens,
    }
