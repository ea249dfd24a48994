"""Test the ledger's lines, and the detection of harness text."""

import pytest

from kvcompact.memory.harness import find_current_notices, is_request, split_notices
from kvcompact.memory.ledger import extract_actions
from kvcompact.messages import read_messages
from tests.support.conversations import (
    make_assistant_message,
    make_step,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)

PADDING = {"notes": "x" * 300}
COMMAND_REPLY = make_assistant_message("First the tests.\n```bash\npytest -q\n```")


def extract_action(name, arguments, result="Done."):
    (action,) = extract_actions(read_messages(make_step(name, arguments, result)))
    return action


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("get_order", {}, False),
        ("mcp__github__listIssues", {}, False),
        ("WebSearch", {}, False),
        ("Bash", {"command": "cd src && grep -rn price . 2>/dev/null | head"}, False),
        ("shell", {"command": ["bash", "-lc", "git status"]}, False),
        ("str_editor", {"command": "view", "path": "a.py"}, False),
        ("frobnicate", {}, True),
        ("주문취소", {}, True),
        ("get_or_create_user", {}, True),
        ("search_replace", {}, True),
        ("fetch", {"url": "https://example.org", "method": "POST"}, True),
        ("Bash", {"command": "cat a > b"}, True),
        ("Bash", {"command": "ls; rm a"}, True),
        ("Bash", {"command": "find . -name '*.pyc' -delete"}, True),
    ],
)
def test_call_changes_state_unless_it_clearly_reads(name, arguments, expected):
    assert extract_action(name, arguments).changes_state is expected


@pytest.mark.parametrize(
    ("name", "arguments", "result", "expected"),
    [
        ("cancel_order", {"user_id": "u1", "order_id": "W7"}, {"user_id": "u1", "order_id": "W7"}, "W7"),
        ("createTicket", {"title": "Crash"}, {**PADDING, "data": {"ticketId": 4412}}, "Crash 4412"),
        ("send_voucher", {"user_id": "u1", "amount": 50}, "In 2024, voucher V-3221 was added.", "u1 V-3221"),
        ("editor", {"command": "create", "path": "a.py", "text": "x" * 500}, "Created.", "create a.py"),
        ("delete_rows", {"ids": [3, 5]}, "", "3 5"),
    ],
)
def test_short_and_full_lines_have_the_ids_of_arguments_and_result(name, arguments, result, expected):
    action = extract_action(name, arguments, result)
    assert action.identifier == expected and all(word in action.line for word in expected.split())
    assert len(action.line) < 200


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("Error: no seats", True),
        ("<tool_use_error>No such file</tool_use_error>", True),
        ("Exit code: 2\nOutput: none", True),
        ({"success": False}, True),
        ({"output": "", "metadata": {"exit_code": 1}}, True),
        ({"error": None, "errors": [], "id": 3}, False),
        ("Error rate alert 7 was created.", False),
        ("Exit code: 0", False),
    ],
)
def test_failure_is_detected_from_result(result, expected):
    assert extract_action("act", {}, result).has_failed is expected


@pytest.mark.parametrize("text", ['{"id": "a\\n# b\\u2028c\\ud800"}', "[" * 5000, '{"": [[]]}', "a\n# b", "null", ""])
def test_line_is_one_encodable_line_for_any_text(text):
    action = extract_action("do\nit", text, text)
    assert len(f"{action.line}{action.identifier}".encode().decode().splitlines()) == 1


def test_results_are_matched_by_id_and_a_missing_one_is_reported():
    records = [make_tool_call_message("a", "b", "c"), make_tool_result("b", "B"), make_tool_result("a", "A")]
    lines = [(action.number, action.line) for action in extract_actions(read_messages(records))]
    assert lines == [(3, "look() -> A"), (2, "look() -> B"), (1, "look() -> no result")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<returncode>0</returncode>\n<output>ok</output>", False),
        ("OBSERVATION:\nNever edit this file.", False),
        ("tests/a.py ..\ntests/b.py ..\n=== 4 passed ===", False),
        ("<system-reminder>Be brief.</system-reminder>", False),
        ("<system-reminder>Be brief.</system-reminder>\nGo on.", True),
        ("<user_query>Go on.</user_query>", True),
        ("tests/a.py F\ntests/b.py F\nPlease fix both", True),
        ("/pin use a/b\n/pin use c/d\n/pin use e/f", True),
    ],
)
def test_user_message_is_a_request_unless_the_harness_wrote_it(text, expected):
    assert is_request(read_messages([COMMAND_REPLY, make_user_message(text)]), 1) is expected


def test_only_the_newest_notice_of_each_kind_is_current():
    texts = [
        "Plan mode is active. Do not edit files.",
        "Approval policy: never",
        "You have 900 tokens left.",
        "<system-reminder>The todo list is empty.</system-reminder>",
        "<environment_context>/srv</environment_context>",
        "You have left plan mode.",
        "Approval policy: ask",
        "You have 85 tokens left.",
        "<system-reminder>A file was changed.</system-reminder>",
        "<environment_context>/tmp</environment_context>",
    ]
    messages = read_messages([make_user_message("Go."), *({"role": "system", "content": text} for text in texts)])
    assert {text for _, text in find_current_notices(messages)} == {texts[3], *texts[5:]}
    assert not any(split_notices(messages, index).own_text for index in range(1, len(messages)))
