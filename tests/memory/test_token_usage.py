"""Test that cost is counted as the tokens that a prefix cache does not hold."""

import random

import pytest

from kvcompact.memory.token_usage import QueryCost, TokenUsage
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.serving.protocol import ChatInput
from kvcompact.tokenization.chat import ChatTokenizer, get_common_prefix_length
from tests.support import tiny
from tests.support.conversations import create_memory, generate_text, generate_turns, make_user_message


def replay_history(memory, history, start=1):
    """Return the `Prepared` prompt of each reply in `history`."""
    prompts = []
    for end in range(start, len(history), 2):
        prompts.append(memory.prepare(history[:end], now=False))
        memory.record(prompts[-1], history[end])
    return prompts


def test_break_even_query_follows_last_cumulative_deficit():
    prefill_counts = [(0, 100, 100), (50, 20, 120), (400, 20, 220), (0, 20, 320), (0, 20, 420)]
    queries = [QueryCost(900, 200, *counts) for counts in prefill_counts]
    usage = TokenUsage.from_queries(queries)
    assert (usage.saved_tokens, usage.spent_tokens, usage.net_tokens, usage.break_even_query) == (1000, 450, 550, 4)
    assert TokenUsage.from_queries(queries[:3]).break_even_query is None


@pytest.mark.parametrize("policy", ["append", "rag", "truncate"])
def test_prefill_counts_match_the_common_prefixes_of_token_ids(policy):
    renderer = PromptRenderer(ChatTokenizer(tiny.build_tokenizer()))

    def count_prefill(prompts, replies):
        num_tokens, cached_ids = 0, []
        for prompt, reply in zip(prompts, replies, strict=True):
            token_ids = renderer.render_prompt(ChatInput(prompt), None).token_ids
            num_tokens += len(token_ids) - get_common_prefix_length(token_ids, cached_ids)
            cached_ids = renderer.render_prompt(ChatInput([*prompt, reply]), None).token_ids
        return num_tokens

    history = [{"role": "system", "content": generate_text(random.Random(1), 40)}, *generate_turns(25)]
    memory = create_memory(1500, policy, model=renderer)
    prompts = replay_history(memory, history, start=2)
    usage = memory.account(prompts[-1].session)
    full_prompts = [history[:end] for end in range(2, len(history), 2)]
    assert usage.omitted_tokens == sum(prepared.saved_tokens for prepared in prompts) > 0
    assert usage.full_prefilled_tokens == pytest.approx(count_prefill(full_prompts, history[2::2]), rel=0.08)
    expected_tokens = count_prefill([prepared.messages for prepared in prompts], history[2::2])
    assert usage.prefilled_tokens == pytest.approx(expected_tokens, rel=0.08)


def test_shorter_prompts_that_miss_the_cache_are_a_cost(cli):
    memory = create_memory(policy="truncate", log=True)
    session_id = replay_history(memory, generate_turns(40))[-1].session
    usage = memory.account(session_id)
    assert usage.saved_tokens < 0 < usage.omitted_tokens and usage.break_even_query is None
    assert f"a net cost of {-usage.net_tokens:,}" in cli("session", "show", session_id)[1]


def test_conversation_within_the_budget_saves_and_costs_nothing():
    memory = create_memory(10_000)
    usage = memory.account(replay_history(memory, generate_turns(10))[-1].session)
    assert usage.prefilled_tokens == usage.full_prefilled_tokens > 0 and usage.break_even_query is None


def test_imported_history_is_a_saving_and_a_restart_is_not(tmp_path):
    history = generate_turns(60)
    (first,) = replay_history(create_memory(log=tmp_path / "log"), history, start=len(history) - 1)
    memory = create_memory(log=tmp_path / "log")
    usage = memory.account(memory.prepare([*history, make_user_message("And then?")]).session)
    assert (usage.queries, usage.unmeasured_queries, usage.break_even_query) == (2, 1, 1)
    assert usage.saved_tokens == first.saved_tokens > 0
