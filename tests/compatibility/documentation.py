"""Extract the command lines and Python names that Markdown pages and examples show."""

import ast
import re

FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def list_pages(root_directory):
    return [root_directory / "README.md", *sorted(root_directory.glob("docs/*.md"))]


def find_code_blocks(root_directory, language):
    blocks = (block for page in list_pages(root_directory) for block in FENCED_BLOCK.findall(page.read_text("utf-8")))
    return [code for block_language, code in blocks if block_language == language]


def read_examples(root_directory):
    return [path.read_text("utf-8") for path in sorted(root_directory.glob("examples/*.py"))]


def find_command_lines(root_directory):
    """Return the `kvcompact` command lines in shell blocks and in the examples' docstrings."""
    text = "\n".join([*find_code_blocks(root_directory, "sh"), *read_examples(root_directory)])
    return sorted({line.strip() for line in re.findall(r"(?:^|&& )(kvcompact [^#\n]*)", text, re.MULTILINE)})


def find_python_names(root_directory):
    """Return the dotted names that Python blocks and examples import from kvcompact, or that the prose gives."""
    names = set()
    for source in [*find_code_blocks(root_directory, "python"), *read_examples(root_directory)]:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("kvcompact"):
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
    for page in list_pages(root_directory):
        names.update(re.findall(r"`(kvcompact(?:\.\w+)+)", page.read_text("utf-8")))
    return sorted(names)
