"""Proposes draft tokens by prompt lookup: what followed the longest earlier occurrence of a request's last tokens.

A draft has as many tokens as are expected to save more time than they cost. The estimate uses token counts and the
request's own acceptance history, never a clock, so a repeated run forms the same batches.
"""

import sys
from collections.abc import Collection

MIN_MATCH_TOKENS = 2
MAX_MATCH_TOKENS = 48
MAX_DRAFT_TOKENS = 15
# After a match of n tokens, the next token is rejected with probability `rejection_scale / (n + 1)`. The scale starts
# at this value, which has the weight of that many rejections.
PRIOR_REJECTION_SCALE = 2.0
# Each lookup multiplies the weight of the earlier results by this factor.
HISTORY_DECAY = 0.97


def _encode_tokens(token_ids: list[int]) -> str:
    """Return one character for each token, for `str.rfind`. A collision would only cause a rejected draft."""
    return "".join([chr(token_id % sys.maxunicode) for token_id in token_ids])


class PromptLookup:
    """The draft proposer of one request, whose `token_ids` may grow."""

    def __init__(self, token_ids: list[int], stop_token_ids: Collection[int]) -> None:
        self._token_ids = token_ids
        self._stop_token_ids = stop_token_ids
        self._text = ""
        self._match_length = 0
        self._match_end = 0
        self._num_rejections = 0.0
        self._expected_rejections = 0.0  # With a scale of 1.

    def propose_draft(self, min_probability: float, max_tokens: int) -> list[int]:
        """Return the tokens that are accepted, together with those before them, with at least `min_probability`."""
        self._update_match()
        scale = (PRIOR_REJECTION_SCALE + self._num_rejections) / (1 + self._expected_rejections)
        draft: list[int] = []
        probability = 1.0
        period = len(self._token_ids) - self._match_end
        for index in range(min(max_tokens, MAX_DRAFT_TOKENS) if self._match_length else 0):
            probability *= 1 - scale / (self._match_length + index + 1)
            token_id = self._token_ids[self._match_end + index % period]
            if probability < min_probability or token_id in self._stop_token_ids:
                break
            draft.append(token_id)
        return draft

    def record_result(self, num_draft_tokens: int, num_accepted_tokens: int) -> None:
        """Record the verification of the latest draft."""
        num_compared_tokens = min(num_draft_tokens, num_accepted_tokens + 1)
        self._num_rejections += num_accepted_tokens < num_draft_tokens
        self._expected_rejections += sum(1 / (self._match_length + index + 1) for index in range(num_compared_tokens))

    def _update_match(self) -> None:
        """Find the longest, and then the latest, earlier occurrence of the last tokens."""
        if not (new_text := _encode_tokens(self._token_ids[len(self._text) :])):
            return
        self._text = text = self._text + new_text
        self._num_rejections *= HISTORY_DECAY
        self._expected_rejections *= HISTORY_DECAY
        if self._match_length and text.startswith(new_text, self._match_end):
            self._match_end += len(new_text)
            self._match_length += len(new_text)
        else:
            self._match_length = 0
        if self._match_length >= MAX_MATCH_TOKENS:
            self._match_length = MAX_MATCH_TOKENS
            return
        # Each search continues leftwards from the previous result, so together they read `text` once.
        search_end = len(text) - 1
        for length in range(max(MIN_MATCH_TOKENS, self._match_length + 1), min(MAX_MATCH_TOKENS + 1, len(text))):
            if (start := text.rfind(text[-length:], 0, search_end)) < 0:
                break
            self._match_length = length
            self._match_end = search_end = start + length
