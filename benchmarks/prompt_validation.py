"""The message order that strict chat templates and APIs require."""

from kvcompact.messages import Json


def assert_valid_prompt(messages: list[Json]) -> None:
    """Assert at most one system message, at index 0; then a user message; and tool results directly after calls."""
    roles = [message["role"] for message in messages]
    dialogue_roles = roles[roles[0] == "system" :]
    assert dialogue_roles[0] == "user" and not {"system", "developer"} & set(dialogue_roles)
    pending_call_ids: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            pending_call_ids.remove(message["tool_call_id"])
        else:
            assert not pending_call_ids
            pending_call_ids = [call["id"] for call in message.get("tool_calls") or ()]
