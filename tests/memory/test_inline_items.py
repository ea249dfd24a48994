"""Test the compaction items that contain their conversation, for `store: false`."""

import base64
import json
import zlib

import pytest

from kvcompact.errors import CapacityError
from kvcompact.memory import inline_items
from kvcompact.memory.rendering import CompactedHistory
from kvcompact.memory.resume_points import ResumePoint
from tests.support.agents import (
    FIRST_MESSAGE,
    RULE,
    create_message,
    create_response,
    generate_page,
    get_last_prompt,
    serve_scripted_model,
)
from tests.support.conversations import (
    generate_turns,
    make_assistant_message,
    make_tool_call_message,
    make_tool_result,
    make_user_message,
)

ITEM = ResumePoint("cmp_" + "0" * 32, 0, "", [], digest=CompactedHistory(3, "pinned", "older", 10), text="text")
RECORDS = [
    make_user_message(RULE),
    make_tool_call_message("call"),
    make_tool_result("call", "x" * 5000),
    make_user_message("Next"),
]


def test_inline_item_works_on_another_server_and_stores_nothing(tmp_path, model_directory):
    history = [make_user_message(FIRST_MESSAGE), *generate_turns(30)[1:]]
    question = make_user_message("Which code opens my locker?")
    with serve_scripted_model(tmp_path / "first", model_directory) as server:
        (item,) = server.openai.responses.compact(model="any", input=history, extra_body={"store": False}).output
        (block,) = create_message(
            server, messages=history, compaction={"type": "summarize"}, extra_body={"store": False}
        ).content
    with serve_scripted_model(tmp_path / "second", model_directory, "--memory", "append", "--budget", 9000) as server:
        later_input = [
            item,
            make_user_message(generate_page(1)),
            *generate_turns(30, seed=1)[1:],
            {"type": "compaction_trigger"},
        ]
        (item,) = create_response(server, input=later_input, store=False).output
        create_response(server, input=[item, question], store=False)
        assert RULE in server.bodies[-1]["messages"][0]["content"] and "4471-QX" in get_last_prompt(server)
        create_message(server, messages=[make_assistant_message([block]), question], extra_body={"store": False})
        assert RULE in server.bodies[-1]["messages"][0]["content"] and server.bodies[-1]["store"] is False
    for home in ("first", "second"):
        assert not any(b"lighthouse" in path.read_bytes() for path in (tmp_path / home).iterdir())


@pytest.mark.parametrize(
    "overrides",
    [
        {"version": 2},
        {"id": "cmp_other"},
        {"messages": []},
        {"messages": [7]},
        {"system": [make_user_message("a")]},
        {"digest": None},
        {"digest": ITEM.digest.to_record() | {"cut": 5}},
        {"digest": ITEM.digest.to_record() | {"pinned": 7}},
        {"digest": ITEM.digest.to_record() | {"clipped": {"9": "a"}}},
        {"text": " " * inline_items.MAX_STATE_BYTES},
    ],
    ids=range(10),
)
def test_malformed_inline_item_is_rejected(overrides):
    token = inline_items.encode_item(ITEM, RECORDS)
    assert inline_items.decode_item(token).records == RECORDS and inline_items.decode_item(token[:-8]) is None
    state = json.loads(zlib.decompress(base64.urlsafe_b64decode(token.partition(".")[2])))
    payload = base64.urlsafe_b64encode(zlib.compress(json.dumps(state | overrides).encode())).decode()
    assert inline_items.decode_item(f"{ITEM.id}.{payload}") is None


def test_oversized_inline_item_omits_old_tool_results_and_never_user_messages(monkeypatch):
    monkeypatch.setattr(inline_items, "MAX_STATE_BYTES", 2000)
    records = inline_items.decode_item(inline_items.encode_item(ITEM, RECORDS)).records
    assert records == [*RECORDS[:2], make_tool_result("call", inline_items.OMITTED_TEXT), RECORDS[3]]
    with pytest.raises(CapacityError, match="at most 2,000 bytes"):
        inline_items.encode_item(ITEM, [make_user_message("x" * 5000), *RECORDS[1:]])
