"""Test the conversation log and `kvcompact session`."""

import json
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvcompact.errors import StorageError
from kvcompact.memory import database
from kvcompact.memory.log_copy import COPIED_COLUMNS
from kvcompact.memory.log_location import get_default_log_path
from kvcompact.memory.store import ConversationStore
from tests.support.conversations import (
    FakeEmbedder,
    create_memory,
    generate_turns,
    get_prompt_text,
    make_assistant_message,
    make_user_message,
)

QUESTION = make_user_message("What is the vault password?")
WRITER_SCRIPT = """
import sys
from tests.support.conversations import create_memory, generate_turns
memory = create_memory(log=True)
history = generate_turns(2000, int(sys.argv[1]))
for end in range(1, len(history), 2):
    memory.record(prepared := memory.prepare(history[:end]), history[end])
    print(prepared.session, end + 1, flush=True)
"""


def export_session(cli, session_id):
    status, output = cli("session", "export", session_id[:8])
    assert status == 0
    return [json.loads(line) for line in output.splitlines()]


def get_contents(messages):
    return [message["content"] for message in messages]


def test_conversation_is_one_session_and_exports_verbatim(cli, log_location):
    memory = create_memory(log=True)
    history = [
        {"role": "system", "content": "Hi", "extra": [1, "\ud800 \0"]},
        make_user_message(
            [{"type": "text", "text": "서울 \u2028 =cmd() \0 %s ?1"}], timestamp="2023-05-08", extra="\udfff"
        ),
    ]
    for reply in ("One", "Two", "Three"):
        memory.record(memory.prepare(history, now=False), reply)
        history += [make_assistant_message(reply, refusal=None), make_user_message(f"After {reply}")]
    (session,) = memory.log.list_sessions()
    records = export_session(cli, session.id)
    assert records[:2] == history[:2] and get_contents(records[2:]) == get_contents(history[2:-1])
    assert session.id in cli("session", "list")[1] and memory.account(session.id).queries == 3


def test_sqlite_files_are_private():
    memory = create_memory(log=True)
    memory.prepare([QUESTION])
    assert {stat.S_IMODE(path.stat().st_mode) for path in get_default_log_path().parent.iterdir()} == {0o600}


def test_conversations_with_common_prefix_are_isolated(cli, read_log_bytes):
    memory = create_memory(log=True)
    prefix = generate_turns(20)
    secret_message = make_user_message("/pin the vault password is xyzzy-77")
    secret_history = [*prefix, secret_message, *generate_turns(30, seed=1)[1:], QUESTION]
    other_history = [*prefix, *generate_turns(30, seed=2), QUESTION]
    for end in range(41, len(secret_history) + 1, 2):
        secret_prompt = memory.prepare(secret_history[:end])
        other_prompt = memory.prepare(other_history[:end])
        assert "xyzzy" in get_prompt_text(secret_prompt) and "xyzzy" not in get_prompt_text(other_prompt)
    other_records = export_session(cli, other_prompt.session)
    assert "xyzzy" not in json.dumps(other_records) + cli("session", "show", other_prompt.session)[1]
    assert b"xyzzy" in read_log_bytes()

    status, output = cli("session", "delete", secret_prompt.session)
    assert status == 0 and f"40 messages stay, because these sessions have them too: {other_prompt.session}" in output
    assert b"xyzzy" not in read_log_bytes() and export_session(cli, other_prompt.session) == other_records
    assert memory.prepare(other_history).messages == other_prompt.messages
    assert cli("session", "delete", "--all")[0] == 0 and b"lantern" not in read_log_bytes()
    for table in ("messages", "chunks", "embeddings", "queries", "instructions"):
        assert not memory.log.execute_sql(f"SELECT * FROM {table}")
    assert len(export_session(cli, memory.prepare(other_history).session)) == len(other_history)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("is_rewound", [False, True])
def test_edited_history_reuses_earlier_chunks_and_keeps_old_branch(is_restarted, is_rewound, log_location):
    embedder = FakeEmbedder()
    history = [*generate_turns(60), QUESTION]
    memory = create_memory(log=log_location, embedder=embedder)
    original = memory.prepare(history)
    num_embedded = embedder.num_embedded
    if is_restarted:
        memory = create_memory(log=log_location, embedder=embedder)
    suffix = [] if is_rewound else history[81:]
    edited = memory.prepare([*history[:80], make_user_message("The door code is 4471."), *suffix])
    reused_chunks = [chunk for chunk in original.chunks if chunk.last <= 72]
    assert len(reused_chunks) > 3 and list(edited.chunks[: len(reused_chunks)]) == reused_chunks
    assert is_rewound or any("4471" in chunk.text for chunk in edited.chunks)
    assert embedder.num_embedded - num_embedded <= 1 + len(suffix)  # The query, and the new branch.
    assert edited.session != original.session and memory.prepare(history).messages == original.messages


def test_log_grows_linearly_when_system_prompt_changes_every_turn(cli, log_location):
    memory = create_memory(log=True)
    history = generate_turns(300)
    # The size of PostgreSQL's files also depends on its catalog and on dead rows, so the live rows are measured.
    row_bytes = " + ".join(f"(SELECT coalesce(sum(pg_column_size(t.*)), 0) FROM {table} t)" for table in COPIED_COLUMNS)
    size_sql = f"SELECT {row_bytes}" if memory.log.database.is_remote else "PRAGMA page_count"
    sizes = []
    for turn in range(300):
        prepared = memory.prepare([{"role": "system", "content": f"It is minute {turn}."}, *history[: 2 * turn + 1]])
        if turn % 100 == 99:
            sizes.append(memory.log.execute_sql(size_sql)[0][0])
    assert sizes[2] - sizes[1] < 1.3 * (sizes[1] - sizes[0])
    assert len(memory.log.list_sessions()) == 1
    first_record = export_session(cli, prepared.session)[0]
    assert first_record["content"] == "It is minute 299." and len(first_record["earlier"]) == 299


def test_concurrent_threads_and_connections_share_one_log(log_location):
    memories = [create_memory(log=log_location) for _ in range(2)]

    def run_conversation(client_index):
        history = [
            make_user_message(f"I am client{client_index}x."),
            *generate_turns(25, seed=client_index)[1:],
            make_user_message("Which client am I?"),
        ]
        return [memories[end % 4 // 2].prepare(history[:end]) for end in range(1, len(history) + 1, 2)][-1]

    with ThreadPoolExecutor(6) as executor:
        for client_index, prepared in enumerate(executor.map(run_conversation, range(6))):
            assert [index for index in range(6) if f"client{index}x" in get_prompt_text(prepared)] == [client_index]
    assert [session.num_messages for session in memories[0].log.list_sessions()] == [51] * 6


def test_concurrent_branches_and_deletions_keep_every_other_message(log_location):
    memories = [create_memory(log=log_location) for _ in range(3)]
    prefix = generate_turns(15)

    def run_branch(index):
        memory = memories[index % 3]
        prepared = memory.prepare([*prefix, make_user_message(f"Branch {index}")], owner=str(index))
        memory.record(prepared, f"Reply {index}")
        if index % 2:
            assert memories[index % 3 - 1].log.delete_owner(str(index)) >= 2

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(run_branch, range(24)))
    log = memories[0].log
    branches = [get_contents(log.get_records(session.head_id)) for session in log.list_sessions()]
    expected_branches = [[*get_contents(prefix), f"Branch {index}", f"Reply {index}"] for index in range(0, 24, 2)]
    assert sorted(branches) == sorted(expected_branches)
    assert log.execute_sql("SELECT count(*) FROM messages") == [(len(prefix) + 24,)]


def test_killed_writer_loses_no_acknowledged_message(log_location):
    for seed, num_turns in enumerate((1, 15, 40)):
        command = [sys.executable, "-c", WRITER_SCRIPT, str(seed)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as writer:
            lines = [writer.stdout.readline() for _ in range(num_turns)]
            writer.kill()
            session_id, num_messages = [*lines, *writer.stdout][-1].split()
        log = ConversationStore(log_location)
        records = log.get_records(log.get_session(session_id).head_id)
        expected_records = generate_turns(2000, seed)[: int(num_messages)]
        assert get_contents(records[: int(num_messages)]) == get_contents(expected_records)
        assert log.database.is_remote or log.execute_sql("PRAGMA integrity_check") == [("ok",)]


def test_full_disk_rejects_new_messages_and_keeps_logged_ones(tmp_path):
    memory = create_memory(100_000, log=tmp_path / "log")
    history = [*generate_turns(3), QUESTION]
    longer_history = [*history, *generate_turns(200)[1:], QUESTION]
    session_id = memory.prepare(history).session
    memory.log.execute_sql("PRAGMA max_page_count = 1")
    with pytest.raises(StorageError, match="full"):
        memory.prepare(longer_history)
    assert memory.log.get_session(session_id).num_messages == 7
    memory.log.execute_sql("PRAGMA max_page_count = 100000")
    assert memory.prepare(longer_history).session == session_id
    assert len(memory.log.get_records(memory.log.get_session(session_id).head_id)) == 407


def test_migration_is_atomic_and_newer_or_invalid_files_are_rejected(tmp_path, monkeypatch):
    session_id = create_memory(log=tmp_path / "log").prepare([QUESTION]).session
    migrations = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", (*migrations, "DELETE FROM sessions; NOT SQL"))
    with pytest.raises(StorageError):
        ConversationStore(tmp_path / "log")
    monkeypatch.setattr(database, "MIGRATIONS", (*migrations, "CREATE TABLE later (x)"))
    assert ConversationStore(tmp_path / "log").get_session(session_id).num_messages == 1
    monkeypatch.undo()
    with pytest.raises(StorageError, match=f"format version {len(migrations) + 1}, newer"):
        ConversationStore(tmp_path / "log")
    (tmp_path / "text").write_text("not a database " * 100)
    with pytest.raises(StorageError, match="not a database"):
        ConversationStore(tmp_path / "text")
    assert sqlite3.connect(tmp_path / "log").execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_markdown_export_fences_markup_and_show_strips_escape_codes(cli, log_location):
    history = [
        make_user_message("/pin Never run ``` <script>alert(1)</script> \x1b[2J.\n## Goal"),
        *generate_turns(30)[1:],
        make_user_message("/pin late"),
    ]
    session_id = create_memory(log=True).prepare(history).session
    markdown = cli("session", "export", session_id, "--format", "markdown")[1]
    assert "## Rules\n\n````text\n- Never run ``` <script>" in markdown
    assert "- late\n" in markdown and "\n## Goal" not in markdown
    assert "tokens were prefilled" in markdown and "\x1b" not in cli("session", "show", session_id)[1]


def test_unknown_session_is_an_error_and_creates_no_log(cli, log_location):
    assert cli("session", "list")[0] == 0 and not get_default_log_path().exists()
    assert cli("session", "show", "abc") == (
        2,
        "kvcompact: error: no sessions have an id that starts with 'abc': see `kvcompact session list`\n",
    )
    assert cli("session", "delete")[0] == cli("session", "delete", "")[0] == 2
