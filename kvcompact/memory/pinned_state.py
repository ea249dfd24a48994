"""The state behind the anchor: a conversation's goal and rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from kvcompact.memory.revocation import find_unpinned_rule, parse_revocation, revokes_rule
from kvcompact.memory.rules import CERTAIN, EXPLICIT, LIKELY
from kvcompact.text.words import extract_keyword_stems

EntryKind = Literal["goal", "rule"]
# Adding an entry whose confidence is at least `CERTAIN` never evicts another.
MAX_ENTRIES: dict[EntryKind, int] = {"goal": 1, "rule": 300}
# The minimum fraction of shared words at which a mention of a rule keeps its full confidence.
MIN_STRONG_OVERLAP = 1 / 3
# Words that signal a revocation or a change, and do not identify its subject.
_CHANGE_STEMS = extract_keyword_stems(
    """never always rule forget ignore said told earlier actually fine okay ok allowed longer anymore use using instead
    let go ahead free feel scratch lift change mind switch decide decision need want make sure unpin pin 이제 규칙"""
)


class StateUpdate(NamedTuple):
    """One update of a `PinnedState`. The log stores it as a JSON array, so the field order and the verbs are fixed.

    `replaces` supersedes the rule that `text` negates, and `settles` removes the rule that `text` names.
    `mentions` adds `text` if it shares words with a rule. `suggests` adds `text` if no entry has a higher confidence.
    """

    verb: Literal["adds", "replaces", "settles", "suggests", "mentions"]
    kind: EntryKind
    text: str
    message_number: int
    confidence: float = 0


@dataclass(frozen=True)
class StateEntry:
    text: str
    message_number: int
    confidence: float = 0
    superseded_by: int | None = None  # A message number.


@dataclass
class PinnedState:
    entries: dict[EntryKind, dict[str, StateEntry]] = field(default_factory=lambda: {kind: {} for kind in MAX_ENTRIES})

    def get_entries(self, kind: EntryKind) -> list[StateEntry]:
        """Return the entries of `kind`, oldest first."""
        return list(self.entries[kind].values())

    def apply_updates(self, updates: Sequence[StateUpdate]) -> None:
        for update in updates:
            if update.verb == "settles":
                self._remove_entry(update)
            elif update.verb == "replaces":
                self._supersede_entry(update)
            elif update.verb == "mentions":
                self._add_mention(update)
            elif update.verb == "adds" or all(
                entry.confidence <= update.confidence for entry in self.get_entries(update.kind)
            ):
                self._add_entry(update)

    def _remove_entry(self, update: StateUpdate) -> None:
        entries = self.entries[update.kind]
        # A quote can contain the same words as the pinned rule, so pinned rules are searched first.
        pinned_rules = [
            entry.text for entry in entries.values() if entry.confidence >= CERTAIN and not entry.superseded_by
        ]
        rule = find_unpinned_rule(update.text, pinned_rules)
        rule = rule or find_unpinned_rule(update.text, [entry.text for entry in entries.values()])
        keys = [key for key, entry in entries.items() if entry.text == rule]
        if len(keys) == 1:
            del entries[keys[0]]

    def _supersede_entry(self, update: StateUpdate) -> None:
        """Mark the entry that `update` negates, if exactly one active entry matches and it is not `EXPLICIT`."""
        entries = self.entries[update.kind]
        active_texts = {key: entry.text for key, entry in entries.items() if not entry.superseded_by}
        revocation = parse_revocation(update.text)
        keys = [key for key, text in active_texts.items() if revocation and revokes_rule(revocation, text)]
        if len(keys) == 1 and (entry := entries[keys[0]]).confidence < EXPLICIT:
            entries[keys[0]] = replace(entry, superseded_by=update.message_number)
            self._add_entry(update._replace(confidence=max(update.confidence, entry.confidence)))

    def _add_mention(self, update: StateUpdate) -> None:
        """Quote a sentence that shares words with a rule. A small overlap scales down a confidence below `LIKELY`."""
        subject = _extract_subject(update.text)
        overlaps = [
            len(subject & rule_subject) / min(len(subject), len(rule_subject))
            for rule in self.get_entries("rule")
            if rule.confidence >= LIKELY and rule.message_number < update.message_number and not rule.superseded_by
            if subject & (rule_subject := _extract_subject(rule.text))
        ]
        if overlaps:
            is_weak = update.confidence < LIKELY and max(overlaps) < MIN_STRONG_OVERLAP
            self._add_entry(update._replace(confidence=update.confidence * max(overlaps)) if is_weak else update)

    def _add_entry(self, update: StateUpdate) -> None:
        entries = self.entries[update.kind]
        key = " ".join(update.text.casefold().split()).rstrip(".!")
        if update.kind == "goal":
            entries.clear()
        existing = entries.get(key)
        if existing and existing.superseded_by and update.confidence < CERTAIN <= existing.confidence:
            key += f" ({update.message_number})"  # A quote must not overwrite a pinned rule's superseded marker.
        elif existing and not existing.superseded_by:
            if update.kind == "rule" and update.confidence >= min(existing.confidence, CERTAIN):
                # Later rules take precedence, so a repeated rule moves to the end.
                existing = replace(entries.pop(key), message_number=update.message_number)
            entries[key] = replace(existing, confidence=max(existing.confidence, update.confidence))
            return
        entries.pop(key, None)
        entries[key] = StateEntry(update.text, update.message_number, update.confidence)
        if len(entries) > MAX_ENTRIES[update.kind] and update.confidence < CERTAIN:
            del entries[min(entries, key=lambda entry_key: entries[entry_key].confidence)]


@lru_cache(4096)
def _extract_subject(text: str) -> frozenset[str]:
    return extract_keyword_stems(text) - _CHANGE_STEMS
