"""Command-line flags and TOML config files."""

import subprocess
import sys
from pathlib import Path

import pytest

from kvcompact.cli.commands import build_parser
from kvcompact.cli.options import parse_options
from kvcompact.errors import ConfigError


def test_flags_override_the_config_file(tmp_path):
    config_path = tmp_path / "run.toml"
    config_path.write_bytes(
        b'\xef\xbb\xbflengths = ["4k", 500]\r\nkv = "none,window"\r\nmax_context = "8k"\r\nseed = 3\r\n'
    )
    options = parse_options(["sweep", "--seed", "0", "--config", str(config_path)])
    assert (options.lengths, options.kv) == ([500, 4000], ["none", "window"])
    assert (options.max_context, options.seed) == (8000, 0)
    config_path.write_text('model = "a"\nsteps = 9\ndata = ["x.txt", "y.txt"]')
    options = parse_options(["train", "b", "--minutes", "2", "--config", str(config_path)])
    assert (options.model, options.limit, options.data) == ("b", {"minutes": 2}, [Path("x.txt"), Path("y.txt")])
    config_path.write_text("ratio = 8")
    options = parse_options(["eval", "rows.jsonl", "--config", str(config_path)])
    assert (options.file, options.ratio, options.kv) == (Path("rows.jsonl"), [8], ["still"])


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("lenghts = 1", "unknown key 'lenghts'"),
        ("samples = 0", "run.toml.*--samples"),
        ("seed = true", "seed must be"),
        ("a b", "not valid TOML"),
    ],
)
def test_invalid_config_file_reports_the_cause(tmp_path, toml, message):
    (tmp_path / "run.toml").write_text(toml)
    with pytest.raises(ConfigError, match=message):
        parse_options(["sweep", "--config", str(tmp_path / "run.toml")])


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").glob("*.toml")), ids=lambda path: path.name
)
def test_bundled_config_files_parse(path):
    (command,) = {"sweep", "profile", "train"} & set(path.stem.split("-"))
    assert parse_options([command, "--config", str(path)]).out.name == path.stem


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --kv stil", "unknown KV method 'stil'"),
        ("sweep --ratio 0.5", "--ratio"),
        ("serve --kv int4", "use it in sweep or eval"),
        ("profile --kv none,snapkv", "use it in sweep or eval"),
        ("serve --kv int8 --ratio 4", "--ratio needs a compactor with a ratio"),
        ("serve --kv kvpress:SnapKV", "unknown KV method"),
        ("sweep --kv kvpress:window_size=8", "is not kvpress:PRESS"),
        ("sweep --kv kvpress:SnapKV --memory append", "supports none of --memory"),
        ("sweep --ratio nan", "--ratio"),
        ("sweep --depths 0,150", "--depths"),
        ("sweep --lengths 2k,", "--lengths"),
        ("sweep --task poem", "unknown task"),
        ("sweep --haystack nowhere.txt", "cannot read nowhere.txt"),
        ("sweep --kv none --compactor x", "--compactor"),
        ("eval nowhere.jsonl", "cannot read nowhere.jsonl"),
        ("train --minutes -1", "--minutes"),
        ("", "required"),
    ],
)
def test_invalid_options_print_a_one_line_error(cli, arguments, message):
    status, output = cli(*arguments.split())
    assert status == 2 and message in output and output.count("\n") == 1


def test_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvcompact", "sweep", "--help"], capture_output=True, text=True
    )
    assert (
        "--haystack" in process.stdout and "kvcompact.cli.options" in process.stderr and "torch" not in process.stderr
    )


@pytest.mark.parametrize("command", ["serve", "compact chat.json --budget 1k", "locomo locomo.json"])
def test_kv_compaction_is_off_unless_requested(command):
    def parse_method(flags):
        return parse_options(f"{command} {flags}".split()).kv

    assert [parse_method(flags) for flags in ("", "--window 64", "--max-context 64k")] == ["none"] * 3
    assert [parse_method(flags) for flags in ("--kv still", "--ratio 8", "--compactor x")] == ["still"] * 3
    for flag in ("--int8", "--uniform"):
        with pytest.raises(ConfigError, match=f"{flag} needs a --kv method"):
            parse_method(flag)


def test_every_path_option_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path_metavars = ("FILE", "DIR", "TRANSCRIPT", "M", "MODEL")
    actions = [action for parser in build_parser()[1].values() for action in parser._actions]
    parsed_paths = [str(action.type("~/x")) for action in actions if action.metavar in path_metavars]
    assert set(parsed_paths) == {str(tmp_path / "x")}

    (tmp_path / "run.toml").write_text('out = "~/results"\ndata = ["~/a.txt", "~notes.txt"]\nmodel = "owner/name"')
    options = parse_options(["train", "--config=~/run.toml", "--compactor=~/still.safetensors"])
    assert (options.out, options.compactor) == (tmp_path / "results", tmp_path / "still.safetensors")
    assert (options.data, options.model) == ([tmp_path / "a.txt", Path("~notes.txt")], "owner/name")


def test_repeated_path_flags_accumulate_and_replace_the_config_file(tmp_path):
    (tmp_path / "run.toml").write_text('data = ["from_file.txt"]')
    options = parse_options(["train", "--data", "a", "b", "--data", "c", "--config", str(tmp_path / "run.toml")])
    assert options.data == [Path("a"), Path("b"), Path("c")]
