"""Reads a sweep's input files: a haystack, Lost in the Middle, SQuAD and HotpotQA. Does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvcompact.errors import InputError
from kvcompact.inputs import format_passage, get_string_field, read_json_values, read_text


@dataclass(frozen=True)
class RetrievalExample:
    question: str
    answers: tuple[str, ...]
    gold_passage: str
    distractors: Sequence[str] = ()


@dataclass(frozen=True)
class QaExample:
    question: str
    answers: tuple[str, ...]
    documents: Sequence[str]  # Every context for the question has these.
    related_documents: Sequence[str] = ()


@dataclass
class TaskSources:
    """User-supplied task data. Except for RULER's QA tasks, a task generates data in place of an empty field."""

    haystack: str | None = None
    key_value_pairs: list[tuple[str, str]] = field(default_factory=list)
    retrieval_examples: list[RetrievalExample] = field(default_factory=list)
    squad_examples: list[QaExample] = field(default_factory=list)
    hotpot_examples: list[QaExample] = field(default_factory=list)

    @classmethod
    def from_files(cls, haystack_path: Path | None, data_paths: Sequence[Path]) -> "TaskSources":
        # Blank lines and trailing spaces are removed, so that the items do not depend on the editor.
        lines = map(str.rstrip, read_text(haystack_path).split("\n")) if haystack_path else ()
        sources = cls("\n".join(filter(None, lines)).strip() or None)
        for path in data_paths:
            for line_number, value in read_json_values(path):
                try:
                    for record in value if isinstance(value, list) else [value]:
                        sources._add_record(record)
                except ValueError as error:
                    raise InputError(f"{path}, line {line_number}: {error}") from None
        sources.key_value_pairs = list(dict(sources.key_value_pairs).items())
        return sources

    def get_qa_examples(self, task: str) -> list[QaExample]:
        """Return the questions for `qa_1` or `qa_2`. Those of Lost in the Middle can replace SQuAD's."""
        if task == "qa_2":
            return self.hotpot_examples
        return self.squad_examples or [
            QaExample(example.question, example.answers, [example.gold_passage], example.distractors)
            for example in self.retrieval_examples
        ]

    def _add_squad_article(self, article: Any) -> None:
        try:
            documents = [get_string_field(paragraph, "context") for paragraph in article["paragraphs"]]
            for document, paragraph in zip(documents, article["paragraphs"], strict=True):
                for entry in paragraph["qas"]:
                    # SQuAD 2.0 has no answers for an unanswerable question.
                    if answers := tuple(dict.fromkeys(get_string_field(answer, "text") for answer in entry["answers"])):
                        question = get_string_field(entry, "question").strip()
                        self.squad_examples.append(QaExample(question, answers, [document], documents))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f'an article in "data" is not in the format of SQuAD ({error!r})') from None

    def _add_record(self, record: Any) -> None:
        match record:
            case {"ordered_kv_records": [*pairs]} if all(_is_string_list(pair) and len(pair) == 2 for pair in pairs):
                self.key_value_pairs += [(key, value) for key, value in pairs]
            case {"answers": answers, "ctxs": [*passages]} if _is_string_list(answers) and all(
                isinstance(passage, dict) for passage in passages
            ):
                texts = [format_passage(passage) for passage in passages]
                gold_indices = (index for index, passage in enumerate(passages) if passage.get("isgold"))
                gold_index = next(gold_indices, 0 if len(texts) == 1 else None)
                if gold_index is None:
                    raise ValueError(f'none of the {len(passages)} passages in "ctxs" has "isgold": true')
                question = get_string_field(record, "question")
                self.retrieval_examples.append(RetrievalExample(question, tuple(answers), texts.pop(gold_index), texts))
            case {"data": [*articles]}:
                for article in articles:
                    self._add_squad_article(article)
            case {"answer": str(answer), "context": [*paragraphs]} if answer.strip():
                documents = [_format_hotpot_paragraph(paragraph) for paragraph in paragraphs]
                self.hotpot_examples.append(QaExample(get_string_field(record, "question"), (answer,), documents))
            case _:
                raise ValueError(
                    'expected a Lost in the Middle record ("ordered_kv_records", or "question", "answers" and "ctxs"), '
                    'a SQuAD file ("data") or a HotpotQA record ("question", "answer" and "context")'
                )


def _format_hotpot_paragraph(paragraph: Any) -> str:
    match paragraph:
        case [str(title), [*sentences]] if all(isinstance(sentence, str) for sentence in sentences):
            return f"{title}\n{''.join(sentences)}"
    raise ValueError('each entry of "context" must be a title and a list of sentences')


def _is_string_list(value: Any) -> bool:
    """Return whether `value` is a non-empty list of non-blank strings."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) and item.strip() for item in value)
