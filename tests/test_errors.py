import pytest

from kvcompact.errors import OptionError, UnsupportedModelError, format_option, use_cli_spelling


@pytest.mark.parametrize(
    ("arguments", "python_spelling", "cli_spelling"),
    [
        (["kv_memory"], "kv_memory", "--kv-memory"),
        (["kv", "none"], "kv='none'", "--kv none"),
        (["int8", True], "int8=True", "--int8"),
        (["compile", False], "compile=False", "--no-compile"),
        (["backend_options"], "backend_options", "--backend-option"),
    ],
)
def test_format_option_uses_flags_only_inside_cli_spelling(arguments, python_spelling, cli_spelling):
    with use_cli_spelling():
        assert format_option(*arguments) == cli_spelling
    assert format_option(*arguments) == python_spelling


def test_request_parameter_is_not_spelled_as_a_flag_under_the_cli():
    with use_cli_spelling():
        assert str(OptionError("max_tokens", "must not be negative")) == "max_tokens must not be negative"


def test_unsupported_model_hint_uses_the_callers_spelling():
    error = UnsupportedModelError("example", "it has no attention layer")
    assert str(error).endswith("with kv='none' and backend='vllm' or backend='llama.cpp'")
    with use_cli_spelling():
        assert str(error).endswith("with --kv none and --backend vllm or --backend llama.cpp or --backend URL")
