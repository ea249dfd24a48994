"""Edits that remove old tool results or reasoning from a prompt. They do not change the log."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvcompact.memory.token_counting import CountMessages
from kvcompact.messages import Json

PLACEHOLDER = "[cleared]"


class ContextEditResult(NamedTuple):
    messages: Sequence[Json]
    num_cleared: int  # Tool calls or turns.
    saved_tokens: int


@dataclass(frozen=True)
class ClearToolUsesEdit:
    """Applies if the prompt has more than `trigger` tokens, or with `counts_calls`, more than `trigger` tool calls."""

    trigger: int
    counts_calls: bool
    num_kept_calls: int
    min_saved_tokens: int
    excluded_tools: Collection[str]
    clear_arguments: bool | Collection[str]  # Whether to clear the calls' arguments too, or for which tools.

    def apply_edit(self, messages: Sequence[Json], count_tokens: CountMessages) -> ContextEditResult:
        calls = [(index, call) for index, message in enumerate(messages) for call in message.get("tool_calls", ())]
        original_tokens = count_tokens(messages)
        if (len(calls) if self.counts_calls else original_tokens) <= self.trigger:
            return ContextEditResult(messages, 0, 0)
        cleared_calls = [
            (index, call["id"])
            for index, call in calls[: max(0, len(calls) - self.num_kept_calls)]
            if call["function"]["name"] not in self.excluded_tools
        ]
        edited_messages = self._clear_calls(messages, set(cleared_calls))
        saved_tokens = original_tokens - count_tokens(edited_messages)
        if saved_tokens < max(1, self.min_saved_tokens):
            return ContextEditResult(messages, 0, 0)
        return ContextEditResult(edited_messages, len(cleared_calls), saved_tokens)

    def _clear_calls(self, messages: Sequence[Json], call_keys: set[tuple[int, str]]) -> list[Json]:
        """Clear the calls in `call_keys`, which holds pairs of a message index and a call id."""
        # A call id may be reused, so a result belongs to the latest call with its id.
        caller_indices: dict[str, int] = {}
        edited_messages = []
        for index, message in enumerate(messages):
            result_id = message.get("tool_call_id", "")
            if calls := message.get("tool_calls"):
                caller_indices |= {call["id"]: index for call in calls}
                calls = [
                    self._clear_call_arguments(call) if (index, call["id"]) in call_keys else call for call in calls
                ]
                message = message | {"tool_calls": calls}
            elif (caller_indices.get(result_id), result_id) in call_keys:
                message = message | {"content": min(message["content"], PLACEHOLDER, key=len)}
            edited_messages.append(message)
        return edited_messages

    def _clear_call_arguments(self, call: Json) -> Json:
        if self.clear_arguments is True or (self.clear_arguments and call["function"]["name"] in self.clear_arguments):
            return call | {"function": call["function"] | {"arguments": "{}"}}
        return call


@dataclass(frozen=True)
class ClearThinkingEdit:
    num_kept_turns: int  # Only turns with reasoning count, and a tool loop is one turn.

    def apply_edit(self, messages: Sequence[Json], count_tokens: CountMessages) -> ContextEditResult:
        indices_by_turn: dict[int, list[int]] = {}
        turn = 0
        for index, message in enumerate(messages):
            turn += message["role"] == "user" and messages[index - 1]["role"] != "tool"
            if message.get("reasoning_content"):
                indices_by_turn.setdefault(turn, []).append(index)
        if not (cleared_turns := list(indices_by_turn.values())[: -self.num_kept_turns]):
            return ContextEditResult(messages, 0, 0)
        edited_messages = list(messages)
        for index in (index for indices in cleared_turns for index in indices):
            edited_messages[index] = {
                key: value for key, value in messages[index].items() if key != "reasoning_content"
            }
        saved_tokens = count_tokens(messages) - count_tokens(edited_messages)
        return ContextEditResult(edited_messages, len(cleared_turns), saved_tokens)


ContextEdit = ClearToolUsesEdit | ClearThinkingEdit
