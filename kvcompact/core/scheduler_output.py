"""The work that the scheduler gives to the worker, as plain data with no reference to live requests."""

from dataclasses import dataclass

from kvcompact.core.budget import Budget
from kvcompact.kv_cache.compaction_schedule import SpanRange
from kvcompact.kv_cache.page_table import PageOps, PageTableSnapshot
from kvcompact.kv_cache.segments import SlotRange


@dataclass(slots=True)
class ScheduledRequest:
    """The tokens of one request in one forward pass."""

    request_id: int
    token_ids: list[int]  # `~row` stands for the token that the previous step sampled in `row`, which is not yet read.
    start: int  # The index of `token_ids[0]` in the request.
    num_logits: int  # The number of final tokens whose logits are needed.
    num_prefix_tokens: int
    snapshot: PageTableSnapshot  # Has the pages of `token_ids`. It is the same object for as long as they are the same.
    num_draft_tokens: int = 0  # The number of final tokens that sampling may reject.

    @property
    def page_tables(self) -> PageTableSnapshot:
        """The slots of the request, up to the last of `token_ids`."""
        return self.snapshot.extend_to(self.end)

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def sample_indices(self) -> range:
        """The indices in the request of the tokens that the logits predict."""
        return range(self.end + 1 - self.num_logits, self.end + 1)


@dataclass
class SchedulerOutput:
    requests: list[ScheduledRequest]
    page_ops: PageOps
    # Whether the sampled tokens must be read in this step: to verify drafts, or to deliver a first token sooner.
    is_synchronous: bool = False


@dataclass(frozen=True)
class CompactionTask:
    """One span to compact."""

    request_id: int
    span: SpanRange
    slot_range: SlotRange  # The raw slots of the span.
    budget: Budget
    start_position: int  # The RoPE position at which the compacted span starts.
    num_prefix_tokens: int
    token_ids: list[int]
    preceding_token_ids: list[int]  # Empty unless `budget.automatic`.
