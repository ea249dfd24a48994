"""Test the timeline, and that the prompt only grows between compactions."""

import json
import random
from itertools import pairwise
from statistics import median

import pytest
from prompt_validation import assert_valid_prompt

from kvcompact import Written
from kvcompact.memory.policies import Append
from kvcompact.memory.rendering import NEW_MESSAGE_HEADING, RECALL_HEADING
from tests.support.conversations import (
    FakeTokenCounter,
    create_memory,
    generate_text,
    generate_turns,
    get_prompt_text,
    make_assistant_message,
    make_step,
    make_turns,
    make_user_message,
)

SYSTEM_MESSAGE = {"role": "system", "content": "You are an agent."}
count_prompt_tokens = FakeTokenCounter().count_prompt


def generate_reads(count, num_words=80):
    rng = random.Random(count)
    steps = (
        make_step("read_file", {"path": f"part{index}.py"}, generate_text(rng, num_words)) for index in range(count)
    )
    return [message for step in steps for message in step]


def generate_refunds(count):
    messages = []
    for index in range(count):
        result = {"refund_id": f"RF{index}", "log": generate_text(random.Random(index), 150), "status": "paid"}
        messages += make_step("refund_order", {"reason": "late", "order_id": f"W{index}"}, result)
    return messages


def replay_requests(memory, messages):
    """Return the valid prompt for each reply in `messages`, and for the reply that would follow them."""
    ends = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = [memory.prepare(messages[:end], now=False).messages for end in (*ends, len(messages))]
    assert max(map(count_prompt_tokens, prompts)) <= memory.budget
    assert_valid_prompt(prompts[-1])
    return prompts


def count_prefill(prompts):
    """Return the tokens of each prompt from its first message that differs from the previous prompt's."""
    counts = []
    for old, new in pairwise([[], *prompts]):
        start = next((index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), len(old))
        counts.append(count_prompt_tokens(new[start:]))
    return counts


def build_prompt(messages, budget, is_replayed):
    memory = create_memory(budget)
    return replay_requests(memory, messages)[-1] if is_replayed else memory.prepare(messages).messages


@pytest.mark.parametrize("is_replayed", [False, True])
def test_every_call_is_listed_with_its_outcome_after_the_request(is_replayed):
    messages = [SYSTEM_MESSAGE, *make_turns("Refund my late orders."), make_user_message("Go ahead.")]
    text = get_prompt_text(build_prompt([*messages, *generate_refunds(5), *generate_reads(8, 500)], 4000, is_replayed))
    assert "[1] user: Refund my late orders.\n" in text and NEW_MESSAGE_HEADING not in text
    later_text = text.partition("[3] user: Go ahead.\n")[2]
    for index in range(5):
        expected = f"refund_order(order_id=W{index}, reason=late) -> refund_id=RF{index}, status=paid"
        assert f"[{5 + 2 * index}] {expected}" in later_text
    assert "[15] read_file(path=part0.py) -> " in later_text


@pytest.mark.parametrize("budget", [100, 200, 500])
def test_state_changing_calls_leave_the_prompt_last(budget):
    messages = [SYSTEM_MESSAGE, *generate_turns(3), make_user_message("Go ahead."), *generate_refunds(8)]
    text = json.dumps(build_prompt([*messages, *generate_reads(40)], budget, True))
    assert all(f"W{index} RF{index}" in text or f"refund_id=RF{index}" in text for index in range(8))


def test_ledger_that_exceeds_the_budget_keeps_the_newest_calls_and_counts_the_others():
    text = get_prompt_text(build_prompt([make_user_message("Go."), *generate_refunds(200)], 400, False))
    assert "W198 RF198" in text and "W0 " not in text and "earlier calls are left out" in text


def test_masked_tool_output_is_not_summarised_and_can_be_recalled():
    sources = []

    def generate_notes(messages, *_):
        sources.append(messages[0]["content"])
        return Written("", 1)

    step = make_step("read_file", {"path": "valve.txt"}, f"{'Unrelated words. ' * 8}The valve code is zebra.")
    messages = [make_user_message("Look around."), *step, *generate_reads(20)]
    memory = create_memory(1000, chunker="model", summariser=generate_notes)
    assert "zebra" not in get_prompt_text(memory.prepare(messages)) + "".join(sources)
    assert "read_file(path=valve.txt)" in sources[0]
    question = [make_assistant_message("Done."), make_user_message("What is the valve code?")]
    assert "zebra" in memory.prepare([*messages, *question]).messages[-1]["content"]


def test_compacted_request_keeps_its_lines_inside_a_code_fence():
    request = "Fix this:\n```python\ndef add(a, b):\n    return a - b\n```"
    text = get_prompt_text(build_prompt([make_user_message(request), *generate_reads(30)], 1000, True))
    assert f"[1] user:\n````text\n{request}\n````\n" in text


@pytest.mark.parametrize(
    "arguments",
    [
        {"path": "a.py", "text": f"BEGIN\n{'x = 1\n' * 3000}END"},
        {"path": "a.py", "rows": ["BEGIN", *range(4000), "END"]},
    ],
    ids=["string", "array"],
)
def test_oversized_arguments_keep_their_start_and_end_as_json(arguments):
    messages = [make_user_message("Write it."), *make_step("write_file", arguments, "Wrote it.")]
    prompt = build_prompt(messages, 1000, True)
    path, text = json.loads(prompt[-2]["tool_calls"][0]["function"]["arguments"]).values()
    assert path == "a.py" and prompt[-1] == messages[-1] and count_prompt_tokens(prompt) > 700
    assert "BEGIN" in text[:10] and "END" in text[-10:] and "message 2 has them" in text


@pytest.mark.parametrize("template", ["<total_tokens>{} tokens left</total_tokens>", "You must stop: {} tokens left."])
def test_countdown_is_not_pinned_and_only_the_newest_survives_a_compaction(template):
    messages = [SYSTEM_MESSAGE, make_user_message("Fix the import.")]
    for index in range(60):
        messages += [*generate_reads(1), {"role": "system", "content": template.format(9000 - index)}]
    prompt = build_prompt(messages, 1000, False)
    assert prompt[0] == SYSTEM_MESSAGE and get_prompt_text(prompt).count("tokens left") == 1
    assert prompt[-2] == messages[-2] and "8941" in prompt[-1]["content"]
    assert build_prompt(messages, 1000, True)[0] == SYSTEM_MESSAGE


def test_final_notice_that_the_next_request_omits_keeps_the_prefix():
    memory = create_memory(1500)
    messages = [SYSTEM_MESSAGE, make_user_message("Fix the import."), *generate_reads(40)]
    notice = {"role": "system", "content": "Hurry."}
    prompts = [memory.prepare([*messages[:end], notice]).messages[:-1] for end in range(4, len(messages), 2)]
    assert sum(old != new[: len(old)] for old, new in pairwise(prompts)) <= 5


def test_command_output_in_user_messages_becomes_ledger_lines():
    messages = [SYSTEM_MESSAGE, make_user_message("Fix the import.")]
    for index in range(12):
        output = f"OBSERVATION:\nGoal: win.\n{generate_text(random.Random(index), 150)}"
        messages += [make_assistant_message(f"```bash\ntouch file{index}\n```"), make_user_message(output)]
    prompt = build_prompt(messages, 1000, True)
    text = get_prompt_text(prompt)
    assert prompt[0] == SYSTEM_MESSAGE and RECALL_HEADING not in text and "[1] user: Fix the import." in text
    assert all(f"touch file{index}" in text for index in range(12))


def test_user_messages_are_quoted_in_order_and_no_goal_is_inferred():
    texts = ["Create a sample config file.", "Can we ship this?", "yep, all of them"]
    messages = [SYSTEM_MESSAGE, *make_turns(*texts)[:-1], *generate_reads(30)]
    prompt = build_prompt(messages, 1000, True)
    user_lines = [line for line in prompt[1]["content"].splitlines() if "] user: " in line]
    assert prompt[0] == SYSTEM_MESSAGE
    assert user_lines == [f"[{2 * index + 1}] user: {text}" for index, text in enumerate(texts)]


def test_agent_run_of_three_budgets_prefills_at_most_half_more_than_a_cached_full_prompt():
    messages = [SYSTEM_MESSAGE]
    for question in generate_turns(8)[::2]:
        messages += [question, *generate_reads(5), *generate_refunds(1), make_assistant_message("Done.")]
    full_tokens = count_prompt_tokens(messages)
    assert sum(count_prefill(replay_requests(create_memory(full_tokens // 3), messages))) <= 1.5 * full_tokens


def test_recalled_passages_stay_in_place_in_a_chat_of_questions():
    rng = random.Random(0)
    messages = []
    for index in range(80):
        reply = f"Box{index} is by the river. {generate_text(rng, 150)}"
        messages += make_turns(f"Where is box{index - 30}?", reply=reply)
    prompts = replay_requests(create_memory(3000), messages[:-1])[30:]
    extended_prompts = [new for old, new in pairwise(prompts) if old == new[: len(old)]]
    assert len(extended_prompts) > 0.75 * len(prompts) and median(count_prefill(prompts)) < 400
    assert max(get_prompt_text(prompt).count(RECALL_HEADING) for prompt in extended_prompts) >= 4


@pytest.mark.parametrize(("text", "expected"), [("Tell me the locker code.", True), ("Yes, proceed.", False)])
def test_message_without_question_mark_recalls_only_passages_with_its_keywords(text, expected):
    messages = [*make_turns("Hello.", reply="Your locker code is 4471."), *generate_turns(45), make_user_message(text)]
    content = build_prompt(messages, 1000, True)[-1]["content"]
    assert (RECALL_HEADING in content, "4471" in content) == (expected, expected)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_single_question_after_a_long_history_gets_most_of_the_budget(is_replayed):
    prompt = build_prompt([*generate_turns(150), make_user_message("Where is the river?")], 1500, is_replayed)
    assert count_prompt_tokens(prompt[-1:]) > 1000


def test_restart_and_regeneration_build_the_same_prompts(tmp_path):
    rng = random.Random(0)
    messages = [SYSTEM_MESSAGE]
    for _ in range(12):
        question = make_user_message(generate_text(rng, 10)[:-1] + "?")
        messages += [question, *generate_reads(2), make_assistant_message(generate_text(rng, 60))]
    prompts = replay_requests(create_memory(1000, log=tmp_path / "log"), messages)
    ends = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for end, expected in reversed(list(zip(ends, prompts, strict=False))):
        assert create_memory(1000, log=tmp_path / "log").prepare(messages[:end], now=False).messages == expected


def test_plugin_text_is_shown_with_the_ledger():
    class MessageCounts(Append):
        def chunk(self, stretch, previous):
            return stretch.chunk(f"{len(stretch.messages)} messages passed.")

    messages = [make_user_message("Go."), *generate_refunds(2), *generate_reads(30)]
    text = get_prompt_text(create_memory(1000, MessageCounts).prepare(messages))
    assert "messages passed." in text and "RF0" in text
