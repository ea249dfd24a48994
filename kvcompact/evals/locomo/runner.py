"""Builds each arm's LoCoMo prompts, generates the answers, and compares the arms on the same questions."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import batched, groupby
from statistics import fmean

from kvcompact.evals.locomo.data import CATEGORY_NAMES, LocomoDialogue, LocomoQuestion
from kvcompact.evals.locomo.scoring import compute_locomo_f1, is_correct
from kvcompact.evals.results import Results
from kvcompact.evals.scoring import compute_mean_interval, summarize_scores
from kvcompact.evals.summary import compare_paired_rows, group_records
from kvcompact.memory.memory import Memory, TokenCounter
from kvcompact.memory.quoting import Quote, format_transcript
from kvcompact.memory.token_usage import QueryCost, TokenUsage
from kvcompact.memory.turns import ACKNOWLEDGEMENT
from kvcompact.messages import Json, read_messages
from kvcompact.serving.blocking import generate_blocking
from kvcompact.serving.protocol import ChatInput, ChoiceDelta, GenerationClient, GenerationRequest
from kvcompact.settings import MIN_BUDGET, ProgressCallback

RAW_ARM_NAME = "none"
NO_CONTEXT_ARM_NAME = "no context"
# The raw transcript with another instruction. It measures how many answers change without any loss of context.
REWORDED_ARM_NAME = "none, reworded"
BASELINE_ARM_NAMES = (RAW_ARM_NAME, NO_CONTEXT_ARM_NAME, REWORDED_ARM_NAME)
MAX_ANSWER_TOKENS = 32
BATCH_SIZE = 32
QUESTION_TEMPLATE = (
    "Answer from the conversation above with a short phrase, not a sentence.\nQuestion: {question}\nShort answer:"
)
REWORDED_TEMPLATE = (
    "Use the dialogue above to reply in a few words, without a full sentence.\nQuestion: {question}\nBrief answer:"
)
JUDGE_TEMPLATE = (
    "Question: {question}\nReference answer: {answer}\nGiven answer: {prediction}\n\n"
    "Does the given answer say the same as the reference? Reply yes or no."
)


class TranscriptFormatter:
    """Formats messages as one dated transcript, and counts tokens in that format.

    Every arm uses this format, because the raw baseline scores higher with it than with separate chat turns.
    """

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter

    def format_prompt(self, messages: Sequence[Json], template: str = QUESTION_TEMPLATE) -> str:
        """Return the prompt text. The last line of the last message is the question."""
        sections = []
        # Dialogue turns have a speaker name, and the messages that the memory policy writes do not.
        for is_dialogue, group in groupby(messages[:-1], key=lambda message: "name" in message):
            if is_dialogue:
                sections.append(_format_turns(list(group)))
            else:
                sections += [message.text for message in read_messages(list(group)) if message.text != ACKNOWLEDGEMENT]
        recalled_text, _, question = messages[-1]["content"].rpartition("\n")
        sections += [recalled_text.rpartition("\n\n")[0], template.format(question=question)]
        return "\n\n".join(filter(None, sections))

    def count_text(self, text: str) -> int:
        return self._counter.count_text(text)

    def count_prompt(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> int:
        return self._counter.count_prompt([_create_user_message(self.format_prompt(messages))], tools)

    def truncate_dialogue(self, dialogue: LocomoDialogue, max_tokens: int) -> LocomoDialogue:
        """Keep the longest prefix of `dialogue` whose transcript has at most `max_tokens` tokens."""

        def count_prefix_tokens(num_turns: int) -> int:
            return self.count_text(_format_turns(dialogue.turns[:num_turns]))

        turn_counts = range(1, len(dialogue.turns) + 1)
        return dialogue.truncate_turns(bisect_right(turn_counts, max_tokens, key=count_prefix_tokens))


def build_prompt_rows(
    arm_name: str,
    dialogues: Sequence[LocomoDialogue],
    formatter: TranscriptFormatter,
    create_memory: Callable[[str, int], Memory],
    budget: int | None,
    budget_fraction: float,
    progress: ProgressCallback,
) -> list[Results]:
    """Return one unanswered result row per question. `create_memory` receives `arm_name` and a token budget."""
    rows = []
    num_questions = sum(len(dialogue.questions) for dialogue in dialogues)
    template = REWORDED_TEMPLATE if arm_name == REWORDED_ARM_NAME else QUESTION_TEMPLATE
    for dialogue in dialogues:
        transcript_tokens = formatter.count_prompt([*dialogue.turns, _create_user_message("")])
        dialogue_budget = budget or max(MIN_BUDGET, int(budget_fraction * transcript_tokens))
        memory = None if arm_name in BASELINE_ARM_NAMES else create_memory(arm_name, dialogue_budget)
        history = [] if arm_name == NO_CONTEXT_ARM_NAME else dialogue.turns
        for question in dialogue.questions:
            messages = [*history, _create_user_message(" ".join(question.text.split()))]
            prepared = memory.prepare(messages, now=False) if memory else None
            prompt_messages = prepared.messages if prepared else messages
            prompt = formatter.format_prompt(prompt_messages, template)
            raw_tokens = transcript_tokens + formatter.count_text(" " + question.text)
            prompt_tokens = formatter.count_prompt(prompt_messages) if memory or not history else raw_tokens
            has_evidence = all(dialogue.turns[index]["content"] in prompt for index in question.evidence_indices)
            rows.append(
                {
                    "item": compute_item_id(dialogue.name, transcript_tokens, question),
                    "conversation": dialogue.name,
                    "question": question.text,
                    "answer": question.answer,
                    "category": question.category,
                    "prediction": None,
                    "prompt": prompt,
                    "prompt_tokens": prompt_tokens,
                    "raw_tokens": raw_tokens,
                    "spent_tokens": prepared.spent_tokens if prepared else 0,
                    "evidence_found": has_evidence if question.evidence_indices else None,
                }
            )
            progress(f"prompts, {arm_name}", len(rows) / num_questions, dialogue.name)
    return rows


def compute_item_id(dialogue_name: str, transcript_tokens: int, question: LocomoQuestion) -> str:
    """Return the id by which reports pair rows across runs. Stored results depend on the exact text that is hashed."""
    key = (
        f"({dialogue_name!r}, {transcript_tokens}, Question(text={question.text!r}, answer={question.answer!r}, "
        f"category={question.category!r}, evidence={question.evidence_indices!r}))"
    )
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def answer_rows(
    arm_name: str,
    rows: list[Results],
    client: GenerationClient,
    judge: GenerationClient | None,
    progress: ProgressCallback,
) -> None:
    """Add a prediction and its scores to each of `rows`. If there is a `judge`, it decides which are correct."""
    num_answered = 0
    for batch in batched(rows, BATCH_SIZE):
        for row, output in zip(batch, _generate_greedy(client, [row["prompt"] for row in batch]), strict=True):
            question = LocomoQuestion(row["question"], row["answer"], row["category"], ())
            prediction = output.text.strip().split("\n")[0]
            row["kv_bytes"] = output.finish and output.finish.kv_bytes
            row["host_bytes"] = output.finish and output.finish.host_bytes
            row["prediction"] = prediction
            row["f1"] = compute_locomo_f1(prediction, question)
            row["right"] = is_correct(prediction, question)
        if judge:
            verdicts = _generate_greedy(judge, [JUDGE_TEMPLATE.format(**row) for row in batch])
            for row, verdict in zip(batch, verdicts, strict=True):
                row["right"] = verdict.text.strip(" \n*\"'").lower().startswith("yes")
        num_answered += len(batch)
        mean_f1 = fmean(row["f1"] for row in rows[:num_answered])
        progress(f"answers, {arm_name}", num_answered / len(rows), f"F1 {mean_f1:.3f}")


def _get_uncached_cost(row: Results) -> QueryCost:
    """The questions are independent requests, so each is counted with an empty prefix cache."""
    raw_tokens, prompt_tokens = row["raw_tokens"], row["prompt_tokens"]
    return QueryCost(raw_tokens, prompt_tokens, row["spent_tokens"], prompt_tokens, raw_tokens)


def summarize_locomo_arm(rows: list[Results], raw_rows: list[Results] | None) -> Results:
    """Summarize `rows` overall and by category. `raw_rows` are the raw arm's answers to the same questions, if any."""
    raw_rows_by_category = group_records(raw_rows or (), "category")
    rows_by_category = group_records(rows, "category")
    usages = [
        TokenUsage.from_queries([_get_uncached_cost(row) for row in group])
        for _, group in groupby(rows, key=lambda row: row["conversation"])
    ]
    return _summarize_rows(rows, raw_rows) | {
        "spent_tokens": sum(usage.spent_tokens for usage in usages),
        "net_saved_tokens": sum(usage.net_tokens for usage in usages),
        "break_even_queries": [usage.break_even_query for usage in usages],
        "categories": {
            name: _summarize_rows(rows_by_category[category], raw_rows_by_category.get(category))
            for category, name in CATEGORY_NAMES.items()
            if category in rows_by_category
        },
    }


def _summarize_rows(rows: list[Results], raw_rows: list[Results] | None) -> Results:
    evidence_flags = [row["evidence_found"] for row in rows if row["evidence_found"] is not None]
    summary: Results = {
        "questions": len(rows),
        "prompt_tokens": fmean(row["prompt_tokens"] for row in rows),
        "raw_tokens": fmean(row["raw_tokens"] for row in rows),
        "evidence_recall": fmean(evidence_flags) if evidence_flags else None,
        "f1": None,
    }
    if rows[0]["prediction"] is None:
        return summary
    f1_scores = [row["f1"] for row in rows]
    summary |= {
        "f1": fmean(f1_scores),
        "f1_interval": compute_mean_interval(f1_scores),
        "right": fmean(row["right"] for row in rows),
        **{key: fmean(row[key] or 0 for row in rows) or None for key in ("kv_bytes", "host_bytes")},
    }
    if raw_rows:
        retained_flags = [row["right"] for row, raw_row in zip(rows, raw_rows, strict=True) if raw_row["right"]]
        summary["f1_over_raw"] = compare_paired_rows(rows, raw_rows, "f1")
        summary["retained"] = summarize_scores(retained_flags) if retained_flags else None
    return summary


def _format_turns(turns: Sequence[Json]) -> str:
    return format_transcript((Quote(message, message.text) for message in read_messages(turns)), "unresolved")


def _generate_greedy(client: GenerationClient, prompts: list[str]) -> list[ChoiceDelta]:
    sampling = {"temperature": 0, "max_tokens": MAX_ANSWER_TOKENS}
    requests = [
        GenerationRequest([ChatInput([_create_user_message(prompt)], prefers_no_reasoning=True)], sampling=sampling)
        for prompt in prompts
    ]
    return generate_blocking(client, requests)


def _create_user_message(text: str) -> Json:
    return {"role": "user", "content": text}
