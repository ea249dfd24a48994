"""Test the logs that released servers wrote. `released_logs/generate.py` records them."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kvcompact.memory.chunks import Chunk
from kvcompact.memory.log_location import get_default_log_path
from kvcompact.memory.resume_points import find_resume_point
from kvcompact.memory.schema import MIGRATIONS
from kvcompact.memory.store import ConversationStore
from kvcompact.offload.disk_cache import get_default_cache_directory
from tests.support.agents import RULE, create_response, get_last_prompt, serve_scripted_model
from tests.support.conversations import make_user_message

VERSION_2_RELEASES = ["2c9a30c", "5e199eb"]
TABLES = ("messages", "sessions", "instructions", "queries", "chunks", "embeddings")


def install_log(release):
    """Write the log of `release` to the data directory, and return its ids by marker."""
    fixture = json.loads((Path(__file__).parent / f"released_logs/{release}.json").read_text())
    get_default_log_path().parent.mkdir()
    with closing(sqlite3.connect(get_default_log_path())) as connection:
        connection.executescript("\n".join(fixture["statements"]))
    return fixture["ids"]


def read_tables():
    with closing(sqlite3.connect(get_default_log_path())) as connection:
        return {table: connection.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}


def is_logged(marker):
    return any(marker.encode() in path.read_bytes() for path in get_default_log_path().parent.glob("conversations*"))


@pytest.mark.parametrize("release", ["727c4cc", *VERSION_2_RELEASES])
def test_migration_keeps_every_row_and_sessions_can_be_deleted(release, cli):
    install_log(release)
    old_tables = read_tables()
    assert old_tables["chunks"]
    log = ConversationStore(get_default_log_path())
    assert log.execute_sql("PRAGMA user_version") == [(len(MIGRATIONS),)]
    for table, rows in read_tables().items():
        assert [row[: len(old)] for row, old in zip(rows, old_tables[table], strict=True)] == old_tables[table]
    for session in log.list_sessions():
        status, output = cli("session", "export", session.id)
        assert status == 0 and len(output.splitlines()) >= session.num_messages
        summary = cli("session", "show", session.id)[1]
        omitted_tokens = [raw - sent for session_id, raw, sent, _ in old_tables["queries"] if session_id == session.id]
        assert f"{sum(omitted_tokens):,} tokens were left out" in summary and "were prefilled" not in summary
        assert ("have no prefill count" in summary) == bool(omitted_tokens)
    for session in log.list_sessions():
        legacy_block = get_default_cache_directory() / session.id / "variant/raw-0.kv"
        legacy_block.parent.mkdir(parents=True)
        legacy_block.touch()
        assert cli("session", "delete", session.id)[0] == 0 and not legacy_block.exists()
    assert not any(read_tables().values()) and not is_logged("marker")


@pytest.mark.parametrize("release", ["727c4cc", *VERSION_2_RELEASES])
def test_released_chunks_and_resume_points_load_every_field(release):
    install_log(release)
    log = ConversationStore(get_default_log_path())
    for (text,) in log.execute_sql("SELECT record FROM chunks"):
        record = json.loads(text)
        assert json.loads(json.dumps(Chunk.from_record(record).to_record())) == record | {"anchor_version": 1}
    sql = "SELECT id, record FROM bookmarks ORDER BY id"
    old_records = {point_id: json.loads(text) for point_id, text in log.execute_sql(sql)}
    assert bool(old_records) == (release in VERSION_2_RELEASES)
    resume_points = [find_resume_point(log, point_id.partition("_")[0], point_id) for point_id in old_records]
    log.execute_sql("DELETE FROM bookmarks")
    for resume_point in resume_points:
        resume_point.save_to_log(log)
    for record in old_records.values():
        for key in ("digest", "item_digest"):
            record[key] = record[key] | {"anchor_version": 1} if record.get(key) else None
    assert {point_id: json.loads(text) for point_id, text in log.execute_sql(sql)} == old_records


@pytest.mark.parametrize("release", VERSION_2_RELEASES)
def test_deleting_migrated_id_removes_only_its_exclusive_text(release, cli, log_location, read_log_bytes):
    ids = install_log(release)
    assert log_location == get_default_log_path() or cli("session", "copy")[0] == 0
    markers = {*ids, "markerinstructions", "markerchat", "markerother"}
    for name, removed_markers in (
        ("markersecond", {"markersecond", "markerinstructions"}),
        ("markerfirst", {"markerfirst"}),
        ("Hello", set()),
        ("markeritem", set()),
        ("markerafter", {"markerafter", "markeritem"}),
    ):
        assert cli("session", "delete", ids[name])[0] == 0
        assert cli("session", "delete", ids[name])[0] == 2
        log_bytes = read_log_bytes()
        assert {marker for marker in markers if marker.encode() not in log_bytes} == removed_markers
        markers -= removed_markers


def test_released_items_and_responses_can_be_continued(private_home, model_directory):
    ids = install_log("5e199eb")
    item = {"type": "compaction", "encrypted_content": ids["markeritem"]}
    with serve_scripted_model(private_home, model_directory) as server:
        create_response(server, input=[item, make_user_message("markerunstored")], store=False)
        assert RULE in server.bodies[-1]["messages"][0]["content"] and not is_logged("markerunstored")
        server.openai.responses.delete(ids["markeritem"])
        create_response(server, input="Go on.", previous_response_id=ids["markerafter"])
        assert RULE in server.bodies[-1]["messages"][0]["content"] and "markerafter" in get_last_prompt(server)
