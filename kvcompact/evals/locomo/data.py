"""Reads LoCoMo's published JSON format. Its summaries and observations are labels, so they are never read."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from dateutil import parser

from kvcompact.errors import InputError, OptionError
from kvcompact.inputs import read_json_values
from kvcompact.messages import Json, read_messages

MULTI_HOP_CATEGORY = 1
TEMPORAL_CATEGORY = 2
OPEN_DOMAIN_CATEGORY = 3
SINGLE_HOP_CATEGORY = 4
ADVERSARIAL_CATEGORY = 5  # These questions have no answers, and are skipped.
CATEGORY_NAMES = {
    MULTI_HOP_CATEGORY: "multi-hop",
    TEMPORAL_CATEGORY: "temporal",
    OPEN_DOMAIN_CATEGORY: "open-domain",
    SINGLE_HOP_CATEGORY: "single-hop",
}


@dataclass(frozen=True)
class LocomoQuestion:
    text: str
    answer: str
    category: int
    evidence_indices: tuple[int, ...]  # Indices into the dialogue's turns.


@dataclass(frozen=True)
class LocomoDialogue:
    name: str
    turns: list[Json]  # The first speaker has the user role.
    questions: list[LocomoQuestion]

    def truncate_turns(self, num_turns: int) -> "LocomoDialogue":
        """Keep the first `num_turns` turns, and the questions whose evidence is entirely within them."""
        questions = [
            question for question in self.questions if max(question.evidence_indices, default=num_turns) < num_turns
        ]
        return replace(self, turns=self.turns[:num_turns], questions=questions)


def read_dialogues(path: Path) -> list[LocomoDialogue]:
    records = []
    for _, value in read_json_values(path):
        records += value if isinstance(value, list) else [value]
    dialogues = []
    for number, record in enumerate(records, 1):
        try:
            dialogues.append(_parse_dialogue(record, default_name=str(number)))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, OptionError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, conversation {number}: not in LoCoMo's published format ({reason})") from None
    return dialogues


def _parse_dialogue(record: Json, default_name: str) -> LocomoDialogue:
    conversation = record["conversation"]
    turns: list[Json] = []
    turn_indices: dict[tuple[int, int], int] = {}
    for session in sorted(int(match[1]) for key in conversation if (match := re.fullmatch(r"session_(\d+)", key))):
        timestamp = parser.parse(conversation[f"session_{session}_date_time"]).isoformat()
        for turn in conversation[f"session_{session}"]:
            turn_indices |= dict.fromkeys(_parse_turn_ids(turn["dia_id"]), len(turns))
            image_caption = f" [shares {turn['blip_caption']}]" if turn.get("blip_caption") else ""
            role = "user" if turn["speaker"] == conversation["speaker_a"] else "assistant"
            content = " ".join(turn["text"].split()) + image_caption
            turns.append({"role": role, "name": turn["speaker"], "content": content, "timestamp": timestamp})
    if not read_messages(turns):
        raise ValueError("the conversation has no turns")
    questions = [_parse_question(qa, turn_indices) for qa in record["qa"] if qa["category"] != ADVERSARIAL_CATEGORY]
    return LocomoDialogue(str(record.get("sample_id", default_name)), turns, questions)


def _parse_question(record: Json, turn_indices: dict[tuple[int, int], int]) -> LocomoQuestion:
    # A list, because the category of a malformed record may be unhashable.
    if record["category"] not in list(CATEGORY_NAMES):
        raise ValueError(f"a question's category is {record['category']!r}; expected a number from 1 to 5")
    if type(record["answer"]) not in (str, int, float):
        raise ValueError(f"a question's answer is {record['answer']!r}; expected a string or a number")
    evidence_ids = _parse_turn_ids(" ".join(record["evidence"]))
    evidence_indices = tuple(turn_indices[turn_id] for turn_id in evidence_ids if turn_id in turn_indices)
    return LocomoQuestion(record["question"].strip(), str(record["answer"]), record["category"], evidence_indices)


def _parse_turn_ids(text: str) -> list[tuple[int, int]]:
    """Return the (session, turn) pair of each id, such as "D3:14", in `text`."""
    return [(int(session), int(turn)) for session, turn in re.findall(r"D:?(\d+):(\d+)", text)]
