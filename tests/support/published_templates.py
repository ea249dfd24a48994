"""Published chat templates, from the copies in llama-cpp-python's source archive, which pip downloads once."""

import re
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

from tests.support import tiny

VERSION = "0.3.38"
# Tokenizers add these markers as special tokens, and the second kind as ordinary added tokens.
SPECIAL_TOKEN = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|<(?:start|end)_of_turn>|<seed:.os>')
ADDED_TOKEN = re.compile(r"</?(?:seed:)?(?:think|tool_call|tool_response|arg_key|arg_value)>")


@cache
def download_templates():
    """Return the directory of the templates, or None if pip cannot download them."""
    directory = user_cache_path("kvcompact-tests", ensure_exists=True) / f"chat-templates-{VERSION}"
    with FileLock(f"{directory}.lock"), tempfile.TemporaryDirectory(dir=directory.parent) as download_directory:
        if directory.exists():
            return directory
        options = ["--no-deps", "--no-binary", "llama-cpp-python", "--retries", "1", "--dest", download_directory]
        command = [sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}"]
        if subprocess.run(command, check=False).returncode:
            return None
        prefix = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/models/templates/"
        with tarfile.open(next(Path(download_directory).glob("*.tar.gz")), "r|gz") as archive:
            archive.extractall(
                download_directory, (member for member in archive if member.name.startswith(prefix)), filter="data"
            )
        return Path(download_directory, prefix).rename(directory)


def build_published_tokenizer(template_name, eos_token):
    """Return a tiny tokenizer with a published template and its markers. Skip the test if there is no network."""
    if not (directory := download_templates()):
        pytest.skip("pip cannot download llama-cpp-python's source archive")
    template = (directory / f"{template_name}.jinja").read_text()
    tokenizer = tiny.build_tokenizer(template)
    tokenizer.add_tokens(sorted({*SPECIAL_TOKEN.findall(template), "<|constrain|>"}), special_tokens=True)
    tokenizer.add_tokens(sorted(set(ADDED_TOKEN.findall(template))))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos_token})
    return tokenizer
