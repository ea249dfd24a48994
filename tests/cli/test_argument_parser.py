import pytest

from kvcompact.cli.commands import build_parser
from kvcompact.cli.options import parse_options
from kvcompact.errors import ConfigError


@pytest.fixture
def parse_serve_config(tmp_path):
    def parse_config(toml_text, *flags):
        config_path = tmp_path / "run.toml"
        config_path.write_text(toml_text)
        return parse_options(["serve", "--config", str(config_path), *flags])

    return parse_config


@pytest.mark.parametrize(
    ("toml_text", "flags", "expected"),
    [
        ("port = 0", [], None),
        ("compile = true", [], True),
        ("compile = false", [], False),
        ("compile = false", ["--compile"], True),
        ("compile = true", ["--no-compile"], False),
    ],
)
def test_boolean_key_selects_the_positive_or_negative_flag(parse_serve_config, toml_text, flags, expected):
    assert parse_serve_config(toml_text, *flags).compile is expected


def test_false_leaves_a_store_true_flag_unset(parse_serve_config):
    assert parse_serve_config("no_disk_cache = false").no_disk_cache is False
    assert parse_serve_config("no-disk-cache = true").no_disk_cache is True


def test_non_boolean_value_for_a_switch_names_the_file_key_and_value(parse_serve_config):
    with pytest.raises(ConfigError, match=r"run\.toml: int8 must be true or false, not 1$"):
        parse_serve_config("int8 = 1")


def test_backend_option_flags_are_appended_to_the_config_file_list(parse_serve_config):
    options = parse_serve_config('backend = "vllm"\nbackend_option = ["a=1", "b=x,y"]', "--backend-option", "c=True")
    assert options.backend_option == [("a", 1), ("b", "x,y"), ("c", True)]


@pytest.mark.parametrize("command", build_parser()[1])
def test_command_help_is_printed(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_options([command, "--help"])
    assert f"kvcompact {command}" in capsys.readouterr().out
