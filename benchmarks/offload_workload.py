"""Builds the contexts and questions of `offload_fidelity.py` from a seed and Python's standard library.

Prose is the language reference in `pydoc_data`, and code is the library's source. The agent log is generated: its tool
results are real reads, searches and checksums of that source, but no model chose the calls.
"""

import hashlib
import json
import random
import re
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path
from pydoc_data.topics import topics

OPEN_ANSWER_TOKENS = 48
COPY_TOKENS = 500


@dataclass(frozen=True)
class Question:
    kind: str
    text: str
    answer_prefix: str
    answer: str | None  # None for an open question, which has no reference answer.


@dataclass
class Section:
    text: str
    questions: list[Question] = field(default_factory=list)


def list_source_files(rng: random.Random) -> list[Path]:
    paths = sorted(
        path for path in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py") if path.stat().st_size > 12_000
    )
    return rng.sample(paths, len(paths))


def iter_retrieval_sections(rng: random.Random) -> Iterator[Section]:
    """RULER's multi-key task, in which every line of the haystack is a distractor."""
    words = sorted(set(re.findall(r"\b[a-z]{5,9}\b", " ".join(topics.values()))))
    for index in count():
        section = Section("")
        for _ in range(10):
            key = "-".join(rng.sample(words, 2))
            noun = "uuid" if index % 3 == 2 else "number"
            value = str(uuid.UUID(int=rng.getrandbits(128)) if noun == "uuid" else rng.randrange(10**6, 10**7))
            prefix = f"One of the special magic {noun}s for {key} is:"
            section.text += f"{prefix} {value}.\n"
            section.questions.append(
                Question("retrieval", f"What is the special magic {noun} for {key}?", prefix, value)
            )
        yield section


def iter_prose_sections(rng: random.Random) -> Iterator[Section]:
    paragraphs_by_topic = [[" ".join(part.split()) for part in text.split("\n\n")] for text in topics.values()]
    seen_paragraphs: set[str] = set()
    for paragraphs in rng.sample(paragraphs_by_topic, len(paragraphs_by_topic)):
        paragraphs = [
            text for text in paragraphs if len(text) > 200 and text not in seen_paragraphs and "|" not in text
        ][:5]
        if len(paragraphs) < 2:
            continue
        seen_paragraphs.update(paragraphs)
        section = Section("\n\n".join(paragraphs))
        for words in map(str.split, paragraphs):
            opening = " ".join(words[:10])
            section.questions += (
                Question("prose", f"Quote the paragraph that starts with: {opening}", opening, " ".join(words[10:18])),
                Question("prose", f"Explain in your own words the paragraph that starts with: {opening}", "", None),
            )
        yield section


def iter_code_sections(rng: random.Random) -> Iterator[Section]:
    for path in list_source_files(rng):
        source = path.read_text()
        start = rng.choice([match.start() for match in re.finditer(r"(?m)^(def|class) ", source[:-3000])] or [0])
        lines = source[start : start + 3000].splitlines()[:-1]
        text = "\n".join(lines)
        section = Section(f"File {path.name}:\n```python\n{text}\n```")
        for line, next_line in pairwise(lines):
            if (
                len(line.strip()) > 25
                and len(next_line.split()) > 2
                and next_line.split()[0].isidentifier()
                and text.count(line.strip()) == 1
            ):
                question = f"In {path.name}, quote this line and the next one: {line.strip()}"
                # A small model closes the code block unless the next line has been started.
                line_start, answer = re.split(r"(?<=\w)\b|$", next_line, maxsplit=1)
                section.questions.append(Question("code", question, f"```python\n{line}\n{line_start}", answer))
        for name in re.findall(r"def (\w+)", text):
            section.questions.append(Question("code", f"What does `{name}` in {path.name} do?", "", None))
        if word_end := next((match.end() for match in re.finditer(r"\w+(?= )", text) if match.end() > 120), None):
            question = f"Repeat the file {path.name} exactly."
            section.questions.append(Question("copy", question, f"```python\n{text[:word_end]}", text[word_end:]))
        yield section


def iter_agent_sections(rng: random.Random) -> Iterator[Section]:
    def format_call(name: str, arguments: dict[str, object], result: object) -> str:
        call = json.dumps({"id": f"call_{rng.getrandbits(32):08x}", "name": name, "arguments": arguments})
        return f"assistant: {call}\ntool: {json.dumps(result)}\n"

    for path in list_source_files(rng):
        source = path.read_text()
        lines = source.splitlines()
        status = {"path": path.name, "bytes": len(source), "md5": hashlib.md5(source.encode()).hexdigest()[:12]}
        matches = [f"{path.name}:{number}: {line.strip()}" for number, line in enumerate(lines, 1) if " raise " in line]
        start = rng.randrange(len(lines) - 8)
        text = f"user: Check the error handling in {path.name}.\n" + format_call("stat", {"path": path.name}, status)
        text += format_call("grep", {"pattern": "raise", "path": path.name}, matches[:3])
        text += format_call(
            "read", {"path": path.name, "offset": start, "limit": 8}, "\n".join(lines[start : start + 8])
        )
        questions = [
            Question(
                "agent",
                f"What did stat return as {key} for {path.name}?",
                f"The {key} value for {path.name} is",
                str(status[key]),
            )
            for key in ("bytes", "md5")
        ]
        questions.append(Question("agent", f"Summarise what the tools returned for {path.name}.", "", None))
        yield Section(text, questions)


SECTION_BUILDERS = {
    "retrieval": iter_retrieval_sections,
    "prose": iter_prose_sections,
    "code": iter_code_sections,
    "agent": iter_agent_sections,
}


def build_context(kinds: list[str], num_tokens: int, count_tokens: Callable[[str], int], seed: int) -> Section:
    """Return sections of `kinds`, in equal shares and shuffled, that total at most `num_tokens` tokens."""
    rng = random.Random(f"{seed} {num_tokens} {kinds}")
    builders = {kind: SECTION_BUILDERS[kind](rng) for kind in kinds}
    token_counts = dict.fromkeys(kinds, 0)
    sections = []
    while builders:
        kind = min(builders, key=token_counts.__getitem__)
        section = next(builders[kind])
        section_tokens = count_tokens(section.text) + 1
        if sum(token_counts.values()) + section_tokens > num_tokens:
            del builders[kind]
            continue
        token_counts[kind] += section_tokens
        sections.append(section)
    rng.shuffle(sections)
    # The last section is still in the raw window, so it gets no question.
    questions = [question for section in sections[:-1] for question in section.questions]
    return Section("\n\n".join(section.text for section in sections), questions)
