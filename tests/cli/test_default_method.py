import pytest

from kvcompact.cli.factory import create_serving_components
from kvcompact.cli.options import parse_options


@pytest.mark.parametrize(
    ("flags", "expected_method"),
    [
        ("", "offload"),
        ("--squeeze 2", "offload"),
        ("--kv none", "none"),
        ("--kv-memory 8MiB", "none"),
        ("--dtype float16", "none"),
        ("--kv-memory 8MiB --host-memory 8MiB", "offload"),
    ],
)
def test_serve_on_a_cpu_offloads_to_ram_unless_an_option_conflicts(model_directory, flags, expected_method):
    options = parse_options(["serve", str(model_directory), "--device", "cpu", *flags.split()])
    config = create_serving_components(options).llm.engine.config
    assert (config.kv, config.has_host_file) == (expected_method, False)
