"""Record the log that a release's server writes, for `test_migration.py`.

Usage, from the repository root: PYTHONPATH=.:benchmarks python tests/memory/released_logs/generate.py COMMIT...
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from tests.support import tiny
from tests.support.agents import API_KEY, RULE, create_response, serve_scripted_model
from tests.support.conversations import generate_turns, make_assistant_message, make_user_message

OUTPUT_DIRECTORY = Path(__file__).resolve().parent


def send_requests(server):
    """Return the ids that the server assigned, by the marker word that each request adds."""
    ids = {}
    chat = server.openai.chat.completions
    chat.create(
        model="default",
        messages=[make_user_message(f"{RULE} markerchat"), *generate_turns(20)[1:], make_user_message("And?")],
    )
    if server.http.post("/v1/responses", json={}, headers={"Authorization": f"Bearer {API_KEY}"}).status_code == 404:
        return ids
    ids["markerfirst"] = create_response(server, input="markerfirst").id
    options = {"instructions": "markerinstructions", "previous_response_id": ids["markerfirst"]}
    ids["markersecond"] = create_response(server, input="markersecond", **options).id
    history = [make_user_message(f"{RULE} markeritem"), *generate_turns(12, seed=1)[1:]]
    (item,) = server.openai.responses.compact(model="any", input=history).output
    ids["markeritem"] = item.id
    ids["markerafter"] = create_response(server, input=[item, make_user_message("markerafter")]).id
    # The release moves the chat client onto the session of this response.
    ids["Hello"] = create_response(server, input="Hello").id
    chat.create(
        model="default",
        messages=[make_user_message("Hello"), make_assistant_message("Done."), make_user_message("markerother")],
    )
    return ids


def record_release(commit, directory):
    archive = subprocess.run(["git", "archive", commit, "kvcompact"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "x", "-C", directory], input=archive, check=True)
    os.environ["PYTHONPATH"] = str(directory)
    tokenizer_directory = tiny.save_model(directory / "model")
    options = ("--memory", "append", "--budget", 1500)
    with chdir(directory), serve_scripted_model(directory / "home", tokenizer_directory, *options) as server:
        ids = send_requests(server)
    with closing(sqlite3.connect(directory / "home/conversations.sqlite3")) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        statements = [*connection.iterdump(), f"PRAGMA user_version = {version};"]
    content = json.dumps({"ids": ids, "statements": statements}, indent=0)
    (OUTPUT_DIRECTORY / f"{commit}.json").write_text(content + "\n")


if __name__ == "__main__":
    for release_commit in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            record_release(release_commit, Path(temporary_directory))
