"""Loading plug-ins, and tying saved results to a plug-in's source and to the modules that it imports."""

import shutil
from pathlib import Path

import pytest

from kvcompact import Memory
from kvcompact.compactors.registry import build_compactor
from kvcompact.memory.policies import get_policy_identity
from tests.support.conversations import generate_turns, make_user_message

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
PLUGIN_SOURCE = """
import numpy
from plugin_helpers.scores import SCALE
from kvcompact.compactors import Compactor
from kvcompact.memory.policies import Append

class Method(Compactor):
    def compact(self, span, budget):
        raise NotImplementedError

class Policy(Append):
    pass
"""


def test_editing_an_indirectly_imported_module_changes_the_identity(model, tmp_path, monkeypatch):
    package_directory = tmp_path / "plugin_helpers"
    package_directory.mkdir()
    (package_directory / "scores.py").write_text("from .constants import SCALE")
    (package_directory / "constants.py").write_text("SCALE = 1")
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def get_identities():
        return {build_compactor("~/plugin.py:Method", model).identity, get_policy_identity("~/plugin.py:Policy")}

    original_identities = get_identities()
    (package_directory / "unused.py").write_text("SCALE = 3")
    assert get_identities() == original_identities
    (package_directory / "constants.py").write_text("SCALE = 2")
    assert get_identities().isdisjoint(original_identities)


def test_editing_a_method_plugin_changes_the_identity(model, tmp_path):
    path = Path(shutil.copy(EXAMPLES_DIRECTORY / "linear_score.py", tmp_path))
    original_identity = build_compactor(f"{path}:LinearScore", model).identity
    path.write_text(path.read_text() + "# Edited.\n")
    assert build_compactor(f"{path}:LinearScore", model).identity != original_identity


def test_editing_a_policy_plugin_invalidates_stored_chunks(model_directory, tmp_path):
    path = Path(shutil.copy(EXAMPLES_DIRECTORY / "first_sentences.py", tmp_path))
    messages = [*generate_turns(60), make_user_message("And then?")]

    def get_first_chunk_text():
        memory = Memory(600, f"{path}:FirstSentences", model=model_directory, embedder=None)
        return memory.prepare(messages).chunks[0].text

    original_text = get_first_chunk_text()
    path.write_text(path.read_text().replace("[:200]", "[:20]"))
    assert len(get_first_chunk_text()) < len(original_text)


@pytest.mark.parametrize(
    ("source", "expected_message"), [(None, "cannot read the plug-in"), ("class Plugin: pass", "derives from")]
)
@pytest.mark.parametrize("flag", ["--kv", "--memory"])
def test_missing_plugin_is_reported_in_one_line(cli, model_directory, tmp_path, flag, source, expected_message):
    if source:
        (tmp_path / "plugin.py").write_text(source)
    status, output = cli("sweep", "--model", model_directory, flag, f"{tmp_path}/plugin.py:Plugin", "--out", tmp_path)
    assert status == 2
    assert expected_message in output
    assert len(output.splitlines()) == 1


@pytest.mark.parametrize(
    ("flag", "source", "line_number"),
    [
        ("--kv", "\ndef (", 2),
        ("--memory", "\n\nimport absent_module", 3),
        ("--kv", PLUGIN_SOURCE.replace("from plugin_helpers.scores import SCALE", "").replace("Method", "Plugin"), 9),
    ],
)
def test_error_in_a_plugin_is_printed_with_its_traceback(cli, model_directory, tmp_path, flag, source, line_number):
    (tmp_path / "plugin.py").write_text(source)
    options = ("--model", model_directory, "--lengths", 500, "--out", tmp_path)
    status, output = cli("sweep", *options, flag, f"{tmp_path}/plugin.py:Plugin")
    assert status == 2
    assert f'File "{tmp_path}/plugin.py", line {line_number}' in output
    assert output.splitlines()[-1].startswith("kvcompact: error:")
