from functools import reduce
from types import SimpleNamespace

import pytest

from kvcompact.errors import ConfigError
from kvcompact.vllm_plugin.options import SUPPORTED_SETTINGS, check_release, check_settings, parse_options


def create_vllm_config(settings):
    config = SimpleNamespace()
    for name, value in settings.items():
        *parent_names, attribute = name.split(".")
        parent = reduce(lambda owner, key: vars(owner).setdefault(key, SimpleNamespace()), parent_names, config)
        setattr(parent, attribute, value)
    return config


def test_default_is_uniform_still():
    args = parse_options({})
    assert (args.kv, args.is_uniform) == ("still", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("still", "must be an object"),
        ({"int8": True}, "unknown option kvcompact.int8"),
        ({"kv": "offload"}, "must be still or window"),
        ({"ratio": "auto"}, "int or float"),
        ({"window": 1.5}, "type int"),
        ({"window": True}, "type int"),
        ({"ratio": 0.5}, "ratio must be from 1"),
        ({"kv": "window", "compactor": "still.safetensors"}, "holds trained weights"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ConfigError, match=message):
        parse_options(options)


def test_only_reviewed_releases_are_accepted():
    check_release("0.32.0+cpu")
    with pytest.raises(ConfigError, match=r"not 0\.37\.0"):
        check_release("0.37.0")


def test_unsupported_and_missing_settings_are_named():
    settings = {name: values[0] for name, values in SUPPORTED_SETTINGS.items()}
    check_settings(create_vllm_config(settings))
    with pytest.raises(ConfigError, match="cache_dtype to be 'auto', not 'fp8'"):
        check_settings(create_vllm_config(settings | {"cache_config.cache_dtype": "fp8"}))
    del settings["lora_config"]
    with pytest.raises(ConfigError, match=r"lacks an internal.*lora_config"):
        check_settings(create_vllm_config(settings))
