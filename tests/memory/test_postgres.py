"""Test what only a PostgreSQL log has: its URL, its schema, its locks, outages, and copies from SQLite."""

import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvcompact.errors import ConfigError, StorageError, StorageUnavailableError
from kvcompact.memory.deletion_feed import apply_deletions
from kvcompact.memory.embedding import EmbeddingKey
from kvcompact.memory.log_copy import COPIED_COLUMNS
from kvcompact.memory.log_location import get_default_log_path
from kvcompact.memory.schema import POSTGRES_MIGRATIONS
from kvcompact.memory.store import ConversationStore
from kvcompact.offload.disk_cache import DiskCache, get_default_cache_directory
from tests.support.conversations import FakeEmbedder, create_memory, generate_turns, make_user_message
from tests.support.postgres import PASSWORD

QUESTION = make_user_message("Where is the lantern?")


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://tester:wrong-secret@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=wrong-secret",
        "postgresql://tester:a@secret@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:{port}/secret@127.0.0.1:{port}/postgres",
        "postgresql://tester:%secret@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:secret/postgres",
        "postgresql://tester:secret@127.0.0.1:{port}/postgres?unknown=1",
        "postgresql://tester:secret@127.0.0.1:{port}/postgres?connect_timeout=0",
        "postgresql://tester:secret\udc80@127.0.0.1:{port}/postgres",
        "postgresql:/tester:secret@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://tester:secret@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password=secret",
    ],
)
def test_errors_omit_password(template, postgres, cli):
    url = template.format(port=postgres.port)
    with pytest.raises((ConfigError, StorageError)) as error:
        create_memory(log=url)
    assert "secret" not in "".join(traceback.format_exception(error.value))
    for arguments in (("session", "list", "--store", url), ("session", "copy", url), ("serve", "--store", url)):
        status, output = cli(*arguments, *(("--port", 0) if "serve" in arguments else ()))
        assert status == 2 and "secret" not in output


def test_misplaced_url_is_redacted_and_missing_driver_names_the_extra(cli, monkeypatch):
    url = "postgresql://tester:secret@127.0.0.1/log?password=secret"
    status, output = cli("plan", "--store=" + url)
    assert status == 2 and "--store=postgresql://" in output and "secret" not in output
    monkeypatch.setitem(sys.modules, "kvcompact.memory.postgres", None)
    assert "kvcompact[postgres]" in cli("session", "--store", url, "list")[1]


def test_concurrent_first_starts_create_the_schema_of_sqlite(postgres_url):
    with ThreadPoolExecutor(6) as executor:
        log, *_ = executor.map(ConversationStore, [postgres_url] * 6)
    assert log.execute_sql("SELECT count(*) FROM log_versions") == [(len(POSTGRES_MIGRATIONS),)]
    sqlite_log = ConversationStore(None)
    tables = sqlite_log.execute_sql("SELECT name FROM sqlite_schema WHERE type = 'table' AND name != 'sqlite_sequence'")
    assert {table for (table,) in tables} == set(COPIED_COLUMNS)
    sql = """SELECT column_name FROM information_schema.columns
        WHERE table_schema = 'public' AND table_name = ? AND column_name != 'rowid' ORDER BY ordinal_position"""
    for table, copied_columns in COPIED_COLUMNS.items():
        columns = sqlite_log.execute_sql("SELECT name FROM pragma_table_info(?)", table)
        assert log.execute_sql(sql, table) == columns
        assert copied_columns == tuple(column for (column,) in columns if (table, column) != ("chunks", "id"))


def test_migration_is_atomic_and_unsuitable_databases_are_rejected(postgres, postgres_url, monkeypatch):
    session_id = create_memory(log=postgres_url).prepare([QUESTION]).session
    name = "kvcompact.memory.postgres.POSTGRES_MIGRATIONS"
    monkeypatch.setattr(name, (*POSTGRES_MIGRATIONS, "DELETE FROM sessions", "SELECT missing"))
    with pytest.raises(StorageError, match="missing"):
        ConversationStore(postgres_url)
    monkeypatch.setattr(name, (*POSTGRES_MIGRATIONS, "CREATE TABLE later (x INTEGER)"))
    assert ConversationStore(postgres_url).get_session(session_id).num_messages == 1
    monkeypatch.undo()
    with pytest.raises(StorageError, match="newer than this release"):
        ConversationStore(postgres_url)
    postgres.execute_sql("CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1")
    with pytest.raises(StorageError, match="encoding LATIN1"):
        ConversationStore(postgres.format_url("latin"))


def test_tables_of_another_program_are_left_unchanged(postgres, postgres_url):
    postgres.execute_sql("CREATE TABLE sessions AS SELECT 7")
    with pytest.raises(StorageError, match='"sessions" already exists'):
        ConversationStore(postgres_url)
    assert postgres.execute_sql("SELECT *, to_regclass('messages') FROM sessions") == [(7, None)]


def test_embeddings_are_exact_pgvector_values(postgres_url):
    memory = create_memory(log=postgres_url)
    node_id = memory.prepare([QUESTION]).log_position.node.id
    vectors = {
        EmbeddingKey(node_id, name): np.array(values, "<f2").tobytes()
        for name, values in {"a": [3, -4, 6e-8], "nan": [np.nan], "large": [0] * 16_001}.items()
    }
    memory.log.put_embeddings("model", vectors)
    key = EmbeddingKey(node_id, "a")
    assert memory.log.get_embeddings("model", vectors) == {key: vectors[key]}
    assert memory.log.execute_sql("SELECT vectors <-> '[0, 0, 0]' FROM embeddings") == [(5,)]


def test_round_trips_do_not_grow_with_the_history(postgres_url, monkeypatch):
    memory = create_memory(100_000, log=postgres_url)
    from kvcompact.memory.postgres_pool import TimeoutConnection

    waits = []
    wait = TimeoutConnection.wait
    monkeypatch.setattr(TimeoutConnection, "wait", lambda *arguments: waits.append(None) or wait(*arguments))

    def count_round_trips(history):
        waits.clear()
        memory.record(memory.prepare(history), "Yes.")
        return len(waits)

    short_history, long_history = generate_turns(2, seed=1), generate_turns(450, seed=2)
    # The search for the logged prefix is a bisection.
    assert count_round_trips(long_history[:-3]) <= count_round_trips(short_history[:-3]) + 10
    assert count_round_trips(long_history[:-1]) == count_round_trips(short_history[:-1])


def test_writer_blocks_only_its_conversation_and_deletions(postgres_url):
    memory = create_memory(log=postgres_url + "?connect_timeout=2")
    prepared = memory.prepare([QUESTION])
    with ConversationStore(postgres_url).open_transaction(prepared.log_position.root_key):
        assert memory.prepare([make_user_message("Another conversation")]).session
        with ThreadPoolExecutor() as executor:
            jobs = [executor.submit(memory.record, prepared, "Yes."), executor.submit(memory.log.delete_owner, "a")]
        for job in jobs:
            with pytest.raises(StorageUnavailableError, match="lock timeout"):
                job.result()
    memory.record(prepared, "Yes.")
    assert memory.log.get_session(prepared.session).num_messages == 2


def test_frozen_replica_loses_its_locks(postgres_url, monkeypatch):
    memory = create_memory(log=postgres_url)
    prepared = memory.prepare([QUESTION])
    monkeypatch.setattr("kvcompact.memory.postgres.IDLE_TRANSACTION_SECONDS", 0.2)
    frozen_log = ConversationStore(postgres_url)
    with pytest.raises(StorageUnavailableError), frozen_log.open_transaction(exclusive=True):
        monkeypatch.undo()
        memory.record(prepared, "Yes.")
    assert frozen_log.get_session(prepared.session).num_messages == 2


def test_hung_database_delays_one_caller_at_a_time_and_recovers(postgres, postgres_url, monkeypatch):
    memory = create_memory(log=postgres_url + "?connect_timeout=2")
    from kvcompact.memory.postgres_pool import TimeoutConnection

    history = generate_turns(2)
    session_id = memory.prepare(history[:1]).session
    attempt_started = threading.Event()
    attempts = []
    connect = TimeoutConnection.connect

    def record_attempt(**parameters):
        attempts.append(None)
        attempt_started.set()
        return connect(**parameters)

    monkeypatch.setattr(TimeoutConnection, "connect", record_attempt)
    with postgres.simulate_hang(), ThreadPoolExecutor() as executor:
        with pytest.raises(StorageUnavailableError, match="no response within 2 s"):
            memory.prepare(history[:3])
        reconnection = executor.submit(memory.prepare, history[:3])
        attempt_started.wait()
        for _ in range(20):
            with pytest.raises(StorageUnavailableError):
                memory.prepare(history[:3])
        assert isinstance(reconnection.exception(), StorageUnavailableError) and len(attempts) <= 2
        assert memory.prepare(history[:3], store=False).messages == history[:3]
    assert memory.prepare(history[:3]).session == session_id


def test_restart_between_requests_and_restored_backup_cause_no_error(postgres, postgres_url):
    memory = create_memory(log=postgres_url)
    history = generate_turns(3)
    memory.prepare(history[:3])
    with postgres.simulate_crash():
        pass
    # Another conversation now has the ids that `memory` has cached.
    postgres.execute_sql("TRUNCATE messages, sessions RESTART IDENTITY CASCADE")
    create_memory(log=postgres_url).prepare(generate_turns(3, seed=1))
    head = memory.prepare(history[:5]).log_position.node
    assert memory.log.get_records(head.id, with_timestamps=False) == history[:5]


def test_deletions_reach_the_disk_cache_of_a_replica_once(postgres_url, tmp_path, monkeypatch, cli):
    memory = create_memory(log=postgres_url)
    owners = [f"chatcmpl-{digit * 24}" for digit in "0123"]
    session_ids = [memory.prepare([make_user_message(owner)], owner=owner).session for owner in owners[:2]]

    def save_blocks(*block_owners):
        cache = DiskCache(get_default_cache_directory(), 2**20)
        for owner in block_owners:
            cache.claim_blocks(owner, float("inf"), [f"group/variant/{owner}"])
            cache.write_file(f"group/variant/{owner}", b"kv")

    def delete_on_other_replica(target):
        with monkeypatch.context() as patch:
            patch.setenv("KVCOMPACT_HOME", str(tmp_path / "other"))
            cli("session", "delete", target, "--store", postgres_url)

    def list_remaining_owners():
        apply_deletions(memory.log.database)
        return sorted(path.stem for path in get_default_cache_directory().rglob("*.kv"))

    save_blocks(*owners)
    for index, target in enumerate((owners[0], session_ids[1], owners[2], "--all"), 1):
        delete_on_other_replica(target)
        assert list_remaining_owners() == owners[index:]
    save_blocks("later")
    assert list_remaining_owners() == ["later"]


def test_copy_merges_logs_and_conversations_continue_unchanged(postgres_url, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("kvcompact.memory.log_copy.ROWS_PER_BATCH", 7)
    existing_session = create_memory(log=postgres_url).prepare(generate_turns(5, seed=1)).session
    history = [make_user_message("NUL \0", extra="\ud800"), *generate_turns(40)[1:], QUESTION]
    memory = create_memory(log=True)
    for end in range(1, len(history) + 1, 8):
        expected = memory.prepare([{"role": "system", "content": f"Version {end // 50}"}, *history[:end]])
    expected_export = cli("session", "export", expected.session)
    status, output = cli("session", "copy", "--store", postgres_url)
    assert status == 0 and "Copied 1 session and 81 messages" in output and PASSWORD not in output
    assert cli("session", "export", expected.session, "--store", postgres_url) == expected_export

    status, output = cli("session", "copy", "--store", postgres_url)
    assert status == 2 and "nothing was copied" in output
    assert cli("session", "copy")[0] == cli("session", "copy", tmp_path / "missing", "--store", postgres_url)[0] == 2
    assert cli("session", "copy", postgres_url, "--store", tmp_path / "back")[0] == 0
    for location in (postgres_url, tmp_path / "back"):
        embedder = FakeEmbedder()
        copied_memory = create_memory(log=location, embedder=embedder)
        assert {session.id for session in copied_memory.log.list_sessions()} == {existing_session, expected.session}
        assert copied_memory.account(expected.session) == memory.account(expected.session)
        prepared = copied_memory.prepare([{"role": "system", "content": "Version 1"}, *history])
        assert (prepared.session, prepared.messages) == (expected.session, expected.messages)
        assert embedder.num_embedded <= 1  # The query.
    assert ConversationStore(get_default_log_path()).get_session(expected.session).num_messages == 81
