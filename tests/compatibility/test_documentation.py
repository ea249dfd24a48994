"""The commands, Python names, links and paths in the documentation are valid, as are those that 0.3.0 documented."""

import json
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

from kvcompact.cli.options import parse_options
from tests.compatibility.documentation import FENCED_BLOCK, find_command_lines, find_python_names, list_pages

ROOT_DIRECTORY = Path(__file__).parents[2]
RELEASED_INTERFACE = json.loads((Path(__file__).parent / "releases/0.3.0/interface.json").read_text())
PAGES = [*list_pages(ROOT_DIRECTORY), ROOT_DIRECTORY / "CHANGELOG.md"]
REPOSITORY_PATH = re.compile(
    r"(?<![\w/.-])(?:benchmarks|configs|docs|examples|kernels|kvcompact|scripts|tests)/[\w/.*-]*"
)


def find_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", FENCED_BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "command_line", sorted({*find_command_lines(ROOT_DIRECTORY), *RELEASED_INTERFACE["command_lines"]})
)
def test_documented_command_line_parses(command_line, monkeypatch):
    monkeypatch.chdir(ROOT_DIRECTORY)
    arguments = shlex.split(command_line)[1:]
    assert parse_options(arguments).command == arguments[0]


@pytest.mark.parametrize("name", sorted({*find_python_names(ROOT_DIRECTORY), *RELEASED_INTERFACE["python_names"]}))
def test_documented_python_name_resolves(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED_BLOCK.sub("", page.read_text("utf-8"))):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in find_heading_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


@pytest.mark.parametrize("page", list_pages(ROOT_DIRECTORY), ids=lambda page: page.name)
def test_repository_paths_exist(page):
    patterns = {match.rstrip(".") for match in REPOSITORY_PATH.findall(page.read_text("utf-8"))}
    assert {pattern for pattern in patterns if not any(ROOT_DIRECTORY.glob(pattern))} == set()
