"""A second run in an output directory archives the first."""

import json

from kvcompact.evals.archive import replace_run
from tests.support import tiny


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def test_later_commands_archive_every_file_of_the_earlier_run(cli, tmp_path, model_directory):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "photo.png").write_bytes(b"the user's file")
    rows_path = tmp_path / "rows.jsonl"
    rows_path.write_text(json.dumps({"context": "c", "question": "q", "answer": "a", "max_new_tokens": 1}))
    runs = []
    for command in (("sweep", "--lengths", 300, "--depths", 50, "--samples", 1), ("eval", rows_path), ("plan",)):
        status, output = cli(*command, "--model", model_directory, "--kv", "none", "--out", output_directory)
        assert status == 0, output
        runs.append(read_files(output_directory))
        assert runs[-1].pop("photo.png") == b"the user's file"
        assert json.loads(runs[-1]["results.json"])["command"] == command[0]
    archive_directories = sorted((output_directory / "previous").iterdir())
    assert [read_files(directory) for directory in archive_directories] == runs[:2]
    assert any(name.endswith(".png") for name in runs[0]) and list(runs[2]) == ["results.json"]

    report_directory = tmp_path / "report"
    assert cli("report", *archive_directories, "--out", report_directory)[0] == 0
    first_report = read_files(report_directory)
    assert cli("report", archive_directories[1], "--out", report_directory)[0] == 0
    assert [read_files(directory) for directory in (report_directory / "previous").iterdir()] == [first_report]


def test_runs_with_one_timestamp_get_separate_archives(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "timestamp")
    for run_index in range(3):
        with replace_run(tmp_path):
            (tmp_path / "results.json").write_text(str(run_index))
    assert sorted(path.read_text() for path in tmp_path.glob("previous/*/results.json")) == ["0", "1"]


def test_second_training_run_archives_the_first_compactor(cli, tmp_path, model_directory, private_home):
    (tmp_path / "data.txt").write_text(tiny.generate_prose(20_000))
    command = ("train", model_directory, "--data", tmp_path / "data.txt", "--steps", 1, "--out", tmp_path / "out")
    assert cli(*command)[0] == 0
    first_run = read_files(tmp_path / "out")
    (installed_path,) = private_home.glob("compactors/*.safetensors")
    # A file that cannot be loaded is not used as a baseline, so the second run replaces it regardless of held-out KL.
    installed_path.write_bytes(b"earlier weights")
    assert cli(*command, "--seed", 1)[0] == 0
    assert [read_files(directory) for directory in (tmp_path / "out/previous").iterdir()] == [first_run]
    assert [path.read_bytes() for path in private_home.glob("compactors/previous/*/*")] == [b"earlier weights"]
