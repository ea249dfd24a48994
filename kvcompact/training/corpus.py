"""Training text: prose, passages with a question, and dense files such as code."""

import hashlib
import random
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from kvcompact.errors import InputError, format_option
from kvcompact.inputs import EvalExample, read_examples, read_text

HELD_OUT_FRACTION = 0.05
MIN_CHARACTERS = 2000
QA_SUFFIX = ".jsonl"
DENSE_SUFFIXES = """.c .cfg .cpp .cs .css .csv .diff .go .h .html .ini .java .js .json .kt .log .php .py .rb .rs .sh
    .sql .swift .toml .ts .tsv .tsx .xml .yaml .yml"""


@dataclass(frozen=True)
class Corpus:
    prose: str
    qa_examples: Sequence[EvalExample] = ()
    dense_text: str = ""

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> "Corpus":
        """Read `.jsonl` files in the format of `kvcompact eval`, and other files as dense text or prose by suffix."""
        suffixes = {path: Path(path.name.lower().removesuffix(".gz")).suffix for path in paths}
        dense_paths = [path for path in paths if suffixes[path] in DENSE_SUFFIXES.split()]
        qa_paths = [path for path in paths if suffixes[path] == QA_SUFFIX]
        corpus = cls(
            "\n\n".join(read_text(path) for path in paths if path not in qa_paths and path not in dense_paths),
            [example for path in qa_paths for example in read_examples(path)],
            "\n".join(map(read_text, dense_paths)),
        )
        num_characters = len(corpus.prose_and_passages.strip())
        if num_characters < MIN_CHARACTERS:
            raise InputError(
                f"{format_option('data')} has {num_characters} characters of prose and passages; "
                f"training needs at least {MIN_CHARACTERS:,}"
            )
        return corpus

    def split_held_out(self) -> tuple["Corpus", "Corpus"]:
        """Return the training split and the held-out end. QA examples with the same context go to the same split."""
        contexts = list(dict.fromkeys(example.context for example in self.qa_examples))
        held_out_contexts = set(contexts[len(contexts) - int(len(contexts) * HELD_OUT_FRACTION) :])
        # With no prose and too few contexts to hold one out, the text of the contexts is split as prose.
        if not held_out_contexts and not self.has_prose:
            return Corpus(self.prose_and_passages, dense_text=self.dense_text).split_held_out()
        prose_end = int(len(self.prose.rstrip()) * (1 - HELD_OUT_FRACTION))
        dense_end = int(len(self.dense_text.rstrip()) * (1 - HELD_OUT_FRACTION))
        training_examples = [example for example in self.qa_examples if example.context not in held_out_contexts]
        held_out_examples = [example for example in self.qa_examples if example.context in held_out_contexts]
        return (
            Corpus(self.prose[:prose_end], training_examples, self.dense_text[:dense_end]),
            Corpus(self.prose[prose_end:], held_out_examples, self.dense_text[dense_end:]),
        )

    @cached_property
    def has_prose(self) -> bool:
        return bool(self.prose.strip())

    @cached_property
    def prose_and_passages(self) -> str:
        return "\n\n".join((self.prose, *dict.fromkeys(example.context for example in self.qa_examples)))

    @cached_property
    def distinct_words(self) -> list[str]:
        """The lower-case words from which synthetic facts draw their values."""
        return sorted(set(re.findall(r"\b[a-z]{4,11}\b", self.prose_and_passages)))

    def compute_digest(self) -> str:
        """Return the data checksum that compactor files record, so the hashed text must not change."""
        serialized_examples = ", ".join(
            "Row(" + ", ".join(f"{name}={value!r}" for name, value in asdict(example).items()) + ")"
            for example in self.qa_examples
        )
        serialized_list = "()" if self.qa_examples == () else f"[{serialized_examples}]"
        return hashlib.sha256(f"({self.prose!r}, {serialized_list}, {self.dense_text!r})".encode()).hexdigest()

    def get_excerpt(self, start: int, num_characters: int) -> str:
        """Return `num_characters` of prose from offset `start`, wrapping around at the end."""
        text = self.prose if self.has_prose else self.prose_and_passages
        start %= len(text)
        excerpt = text[start : start + num_characters]
        while len(excerpt) < num_characters:
            excerpt += "\n" + text[: num_characters - len(excerpt)]
        return excerpt

    def sample_dense_lines(self, rng: random.Random, num_characters: int) -> list[str]:
        """Return consecutive lines of the user's dense files or of Python's standard library."""
        text = self.dense_text
        if not text.strip() or rng.random() < 0.3:
            stdlib_directory = Path(sysconfig.get_path("stdlib"))
            text = rng.choice(sorted(stdlib_directory.glob("*.py"))).read_text("utf-8", "replace")
            # Long docstrings and comments are prose, so they are removed.
            text = re.sub(r'(?s)"""(.*?)"""', lambda match: '"""' + match[1].strip().partition("\n")[0] + '"""', text)
            text = re.sub(r"(?m)(^ *#.*\n){3,}", "", text)
        start = text.rfind("\n", 0, rng.randint(0, max(0, len(text) - num_characters))) + 1
        return text[start : start + num_characters].split("\n")

    def sample_sentence(self, rng: random.Random) -> str | None:
        """Return a sentence of 8 to 20 words from a random excerpt, or None if that excerpt has none."""
        if self.qa_examples and rng.random() < 0.6:
            text = rng.choice(self.qa_examples).context[:4000]
        else:
            text = self.get_excerpt(rng.randrange(2**40), 2000)
        sentences = re.split(r"(?<=[.!?])\s+", text)[1:-1]
        short_sentences = [" ".join(sentence.split()) for sentence in sentences if 8 <= len(sentence.split()) <= 20]
        return rng.choice(short_sentences) if short_sentences else None
