"""Generation of sweep tasks."""

import json
import random
import re

import pytest

from kvcompact.errors import InputError
from kvcompact.evals.encoding import encode_questions, split_into_messages
from kvcompact.evals.scoring import METRICS
from kvcompact.evals.tasks.items import TASK_BUILDERS, build_sweep_item
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.memory.chunks import Stretch
from kvcompact.memory.pinned_state import PinnedState
from kvcompact.memory.sections import get_pinned_rules
from kvcompact.messages import read_messages
from kvcompact.settings import DEFAULT_TASKS, GENERATION_TASK_NAMES, MAX_DEPTHS, RULER_TASK_NAMES, TASK_NAMES
from kvcompact.text.entities import find_entity_spans
from kvcompact.text.words import extract_keyword_stems
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny

DEPTHS = (0, 10, 50, 75, 100)


@pytest.fixture(scope="module")
def tokenizer():
    return ChatTokenizer(tiny.build_tokenizer())


def build_instance(tokenizer, task, length=6000, depths=DEPTHS, sources=None, sample=0):
    return build_sweep_item(tokenizer, task, length, depths, sources or TaskSources(), sample=sample).instance


def count_context_tokens(tokenizer, examples):
    return len(tokenizer.encode_context(examples[0].context).token_ids)


def convert_to_messages(instance):
    return split_into_messages(instance.examples[0].context, instance.atomic_segments, instance.user_role_only)


def write_windows_json_lines(path, records):
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, records)).encode())
    return path


def test_every_task_name_has_a_builder():
    assert tuple(TASK_BUILDERS) == (*TASK_NAMES, *GENERATION_TASK_NAMES, *RULER_TASK_NAMES)


@pytest.mark.parametrize("task", [task for task in TASK_NAMES if task != "length"])
def test_context_has_the_requested_length_and_needle_depths(tokenizer, task):
    examples = build_instance(tokenizer, task, 9000).examples
    context = examples[0].context
    assert count_context_tokens(tokenizer, examples) == pytest.approx(9000, abs=110)
    for depth, example in zip(DEPTHS, examples, strict=True):
        answer_depths = [100 * context.index(answer) / len(context) for answer in example.answers]
        assert answer_depths == pytest.approx([depth] * len(answer_depths), abs=7)
        assert example.context == context
        assert not any(answer in example.question + example.answer_prefix for answer in example.answers)


@pytest.mark.parametrize("task", DEFAULT_TASKS)
@pytest.mark.parametrize("haystack", ["One sentence of text. " * 9, "강이흐른다" * 3000], ids=["short", "unspaced"])
def test_needles_are_inserted_into_short_and_unspaced_haystacks(tokenizer, task, haystack):
    examples = build_instance(tokenizer, task, sources=TaskSources(haystack)).examples
    assert count_context_tokens(tokenizer, examples) == pytest.approx(6000, abs=15)
    assert all(example.context.count(f"{example.answer_prefix} {example.answers[0]}") == 1 for example in examples)


@pytest.mark.parametrize("task", TASK_NAMES)
def test_needles_are_distinct_at_the_maximum_depth_count(tokenizer, task):
    examples = build_instance(tokenizer, task, 9000, range(0, 3 * MAX_DEPTHS, 3)).examples
    assert len({example.answers for example in examples}) == MAX_DEPTHS
    assert len({example.question for example in examples}) == MAX_DEPTHS


def test_mixed_needles_use_distinct_templates(tokenizer):
    examples = build_instance(tokenizer, "mixed", 3000, range(0, 90, 10)).examples
    assert len({re.sub(r"[A-Z]\w+ [A-Z]\w+", "", example.question) for example in examples}) == 9


@pytest.mark.parametrize("sample", range(6))
def test_unguarded_and_paraphrase_needles_are_not_found_by_entity_or_keyword_matching(tokenizer, sample):
    unguarded = build_instance(tokenizer, "unguarded", 4000, range(MAX_DEPTHS), sample=sample)
    paraphrase = build_instance(tokenizer, "paraphrase", 4000, range(MAX_DEPTHS), sample=sample)
    assert not any(map(find_entity_spans, (*unguarded.atomic_segments, *paraphrase.atomic_segments)))
    for needle, example in zip(paraphrase.atomic_segments, paraphrase.examples, strict=True):
        assert not extract_keyword_stems(needle) & extract_keyword_stems(example.question)


def test_length_control_varies_only_the_text_before_the_needles(tokenizer):
    short_examples = build_instance(tokenizer, "length", 500).examples
    long_examples = build_instance(tokenizer, "length", 5000).examples
    assert long_examples[0].context.endswith(short_examples[0].context)
    for short_example, long_example in zip(short_examples, long_examples, strict=True):
        assert (short_example.question, short_example.answers) == (long_example.question, long_example.answers)
    assert count_context_tokens(tokenizer, long_examples) == pytest.approx(5000, abs=15)


@pytest.mark.parametrize("task", ["rule", "uuid", "kv", "multidoc", "variable"])
@pytest.mark.parametrize("sample", range(4))
def test_splitting_into_messages_preserves_text_and_needles(tokenizer, task, sample):
    depths = sorted(random.Random(sample).choices(range(101), k=9))
    instance = build_instance(tokenizer, task, 4000, depths, sample=sample)
    messages = convert_to_messages(instance)
    assert [message["role"] for message in messages] == ["user", "assistant"] * (len(messages) // 2)
    joined_text = "".join(message["content"] for message in messages if message["content"] != "Noted.")
    assert "".join(joined_text.split()) == "".join(instance.examples[0].context.split())
    contents = [message["content"] for message in messages if message["role"] == "user" or task != "rule"]
    for segment in (*instance.atomic_segments, *(example.answers[0] for example in instance.examples)):
        assert any(segment in content for content in contents)


def test_rule_task_needles_are_pinned_as_rules(tokenizer):
    instance = build_instance(tokenizer, "rule", 4000, range(10, 100, 10))
    pinned_state = PinnedState()
    pinned_state.apply_updates(Stretch(1, read_messages(convert_to_messages(instance))).state_updates)
    assert {rule.text for rule in get_pinned_rules(pinned_state)} >= set(instance.atomic_segments) != set()


def test_lost_in_the_middle_files_supply_pairs_and_hard_distractors(tokenizer, tmp_path):
    key_value_records = [
        {"ordered_kv_records": [[f"key{record}-{pair}", f"value{record}-{pair}"] for pair in range(75)]}
        for record in range(4)
    ]
    retrieval_records = [
        {
            "question": f"who won {record}",
            "answers": [f"Winner{record}x"],
            "ctxs": [{"title": "Hard", "text": f"about {record} {passage} " * 9} for passage in range(9)]
            + [{"title": "Gold", "text": f"Winner{record}x won.", "isgold": True}],
        }
        for record in range(30)
    ]
    path = write_windows_json_lines(tmp_path / "data.jsonl", [*key_value_records, *retrieval_records])
    sources = TaskSources.from_files(None, [path])
    for example in build_instance(tokenizer, "kv", 1000, sources=sources).examples:
        json_object = json.loads(example.context.partition("\n")[2])
        assert json_object[re.search(r'"(.*)"', example.question)[1]] == example.answers[0]
        assert example.answers[0].startswith("value")
    (example,) = build_instance(tokenizer, "multidoc", 400, [50], sources).examples
    assert set(re.findall(r"about (\d+)", example.context)) == set(re.findall(r"\d+", example.question))
    with pytest.raises(InputError, match="too few pairs"):
        build_instance(tokenizer, "kv", 50_000, sources=sources)


@pytest.mark.parametrize(
    "record",
    [[1], {"ordered_kv_records": [["a"]]}, {"answers": ["a"], "ctxs": [{"text": "a"}]}, {"answers": [], "ctxs": []}],
)
def test_invalid_record_reports_its_line(tmp_path, record):
    path = write_windows_json_lines(tmp_path / "data.jsonl", [{"ordered_kv_records": [["a", "b"]]}, record])
    with pytest.raises(InputError, match="line 3"):
        TaskSources.from_files(None, [path])


def test_each_turn_follows_the_earlier_turns_in_the_chat_template(tokenizer):
    instance = build_instance(tokenizer, "turns", 1500)
    first, *middle, last = instance.examples
    messages = []
    for example in (first, *middle):
        messages.append({"role": "user", "content": example.question.strip()})
        messages.append({"role": "assistant", "content": f"{example.answer_prefix} {example.answers[0]}"})
    messages[0]["content"] = first.context + first.question
    prompt = tokenizer.encode_messages([*messages, {"role": "user", "content": last.question.strip()}])
    question = encode_questions(tokenizer, instance.examples, instance.is_conversation)[-1]
    decode = tokenizer.tokenizer.decode
    assert len(instance.examples) == 10
    assert (
        decode(question.context.token_ids + question.question_token_ids)
        == decode(prompt.token_ids) + last.answer_prefix
    )


def test_copy_is_scored_up_to_its_first_error(tokenizer):
    instance = build_instance(tokenizer, "copy", 3000)
    (example,) = instance.examples
    (answer,) = example.answers
    assert f"{example.answer_prefix} {answer}" in example.context
    assert 490 < len(tokenizer.encode_text(answer)) < example.max_new_tokens < 560
    middle = len(answer) // 2
    predictions = (f" {answer}\nEnd", f"{answer[:middle]}#{answer[middle + 1 :]}", "")
    scores = [METRICS[instance.metric](prediction, example.answers) for prediction in predictions]
    assert scores == [1, middle / len(answer), 0]
