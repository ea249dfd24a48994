"""OpenAI's Chat Completions and Completions APIs, called with the official SDK against a server process."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pydantic
import pytest
from server_process import ServerProcess

from kvcompact import LLM
from tests.support import tiny

MESSAGES = [{"role": "user", "content": "Hello there"}]
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "서울"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY_SCHEMA}} for name in ("weather", "trains")]


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_directory, compactor_file):
    data_directory = tmp_path_factory.mktemp("server") / "home"
    options = ("--compactor", compactor_file, "--ratio", 4, "--window", 64, "--served-model-name", "tiny,alias")
    with ServerProcess(data_directory, model_directory, *options, "--kv-memory", "64MiB") as server_process:
        yield server_process
        server_process.wait_for_metrics(lambda metrics: metrics["kv_pages_used"] == 0)
        assert server_process.stop() == 0
        assert "page audit clean, 0 in use" in server_process.output
        assert "Traceback" not in server_process.output


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def create_chat(client):
    def create_chat_completion(messages=MESSAGES, **options):
        options = {"model": "tiny", "max_tokens": 12, "temperature": 0} | options
        return client.chat.completions.create(messages=messages, **options)

    return create_chat_completion


def get_text(reply):
    return reply.choices[0].message.content


def get_cached_tokens(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_kv_method_and_model_names_are_reported(server, client):
    assert "KV method: still at 4x, newest 64 tokens raw" in server.output
    model, alias = client.models.list().data
    assert (model.id, alias.id, model.kv, model.ratio, model.window) == ("tiny", "alias", "still", 4, 64)
    assert client.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="this server has tiny, alias"):
        client.chat.completions.create(model="other", messages=MESSAGES)


def test_reply_matches_the_python_api(create_chat, model_directory, compactor_file):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": tiny.generate_prose(2000)}]
    llm = LLM(model_directory, kv="still", compactor=compactor_file, ratio=4, window=64, kv_memory="16MiB")
    expected = llm.chat(messages, max_tokens=12)
    reply = create_chat(messages, logprobs=True)
    (choice,) = reply.choices
    assert choice.message.content == expected.text
    assert choice.finish_reason == expected.finish_reason == "length"
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-3)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_tokens, 12)
    assert expected.prompt_tokens - 200 < reply.compaction["kv_tokens"] < expected.prompt_tokens
    assert create_chat().compaction == {"kv_tokens": 0, "memory_tokens": 0, "memory_spent_tokens": 0}


def test_continued_message_gets_the_rest_of_the_reply(create_chat, server, model_directory):
    messages = [*MESSAGES, {"role": "assistant", "content": "The sea "}]
    reply = create_chat(messages, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    body = {"model": "tiny", "max_tokens": 12, "temperature": 0}
    prompt = tiny.build_tokenizer().apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    expected = server.http.post("/v1/completions", json=body | {"prompt": prompt + "The sea "}).json()
    message = server.http.post("/v1/messages", json=body | {"messages": messages}).json()
    assert get_text(reply) == message["content"][0]["text"] == expected["choices"][0]["text"]
    assert reply.usage.prompt_tokens == expected["usage"]["prompt_tokens"]
    llm = LLM(model_directory, kv_memory="8MiB")
    assert llm.chat(messages, max_tokens=12, continue_final_message=True).text == get_text(reply)
    with pytest.raises(openai.BadRequestError, match="only if the last is an assistant message"):
        create_chat(extra_body={"continue_final_message": True})
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        create_chat(extra_body={"add_generation_prompt": False})


def test_stream_chunks_concatenate_to_the_unstreamed_reply(create_chat):
    options = {"n": 3, "seed": 5, "temperature": 1, "max_tokens": 60, "logprobs": True, "top_logprobs": 3}
    expected = create_chat(**options)
    *chunks, usage_chunk = create_chat(stream=True, stream_options={"include_usage": True}, **options)
    assert len({choice.message.content for choice in expected.choices}) == 3
    for choice in expected.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        entries = [entry for part in parts for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob >= entry.logprob for entry in entries)
    assert not usage_chunk.choices
    assert usage_chunk.usage.total_tokens == expected.usage.total_tokens


def test_seeded_reply_is_independent_of_concurrent_requests(create_chat):
    def sample_text(seed):
        return get_text(create_chat(seed=seed, temperature=1, top_p=0.9))

    expected_texts = [sample_text(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(sample_text, range(8))) == expected_texts
    assert len(set(expected_texts)) == 8


@pytest.mark.parametrize("options", [{"top_p": 1e-9}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}])
def test_sampling_from_one_candidate_equals_greedy_decoding(create_chat, options):
    assert get_text(create_chat(temperature=2, **options)) == get_text(create_chat())


def test_logit_bias_penalties_and_token_limits_apply(create_chat):
    token_id = tiny.build_tokenizer().convert_tokens_to_ids("a")
    for bias in (100, 12):
        assert get_text(create_chat(logit_bias={token_id: bias})) == "a" * 12
    for penalty in ({"frequency_penalty": 2}, {"extra_body": {"repetition_penalty": 50}}):
        assert get_text(create_chat(logit_bias={token_id: 12}, **penalty)) != "a" * 12

    def generate_with_eos_bias(**options):
        reply = create_chat(logit_bias={1: 100}, extra_body=options)
        return reply.choices[0].finish_reason, reply.usage.completion_tokens

    assert generate_with_eos_bias() == ("stop", 1)
    assert generate_with_eos_bias(min_tokens=5) == ("stop", 6)
    assert generate_with_eos_bias(ignore_eos=True) == ("length", 12)
    assert create_chat(max_completion_tokens=3).usage.completion_tokens == 3


def test_stop_string_ends_the_reply_and_is_not_returned(create_chat):
    full_text = get_text(create_chat(max_tokens=40))
    stop_string = full_text[20:29]
    expected_text = full_text[: full_text.index(stop_string)]
    reply = create_chat(max_tokens=40, stop=["never generated", stop_string])
    assert (get_text(reply), reply.choices[0].finish_reason) == (expected_text, "stop")
    assert reply.usage.completion_tokens < 30
    chunks = create_chat(max_tokens=40, stop=stop_string, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected_text
    assert get_text(create_chat(max_tokens=40, stop=full_text[-3:] + "\0")) == full_text


def test_content_parts_and_developer_role_equal_plain_messages(create_chat):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two", "cache_control": {}}]
    messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}]
    plain_messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "One\nTwo"}]
    assert get_text(create_chat(messages)) == get_text(create_chat(plain_messages))


def test_next_turn_hits_the_prefix_cache_unless_the_salt_differs(create_chat, server):
    history = [{"role": "user", "content": tiny.generate_prose(2500, seed=3)}]
    first_reply = create_chat(history)
    initial_metrics = server.get_metrics()
    history += [first_reply.choices[0].message, {"role": "user", "content": "And then?"}]
    assert get_cached_tokens(first_reply) == 0
    cached_tokens = get_cached_tokens(create_chat(history))
    assert cached_tokens > first_reply.usage.prompt_tokens - 16
    assert get_cached_tokens(create_chat(history, extra_body={"cache_salt": "other"})) == 0
    metrics = server.get_metrics()
    expected_increases = {"cached_tokens_total": cached_tokens, "prefix_cache_hits_total": 1, "ttft_seconds_count": 2}
    assert {name: metrics[name] - initial_metrics[name] for name in expected_increases} == expected_increases
    assert 0.25 < metrics["kv_slots_per_token"] < 0.6
    assert metrics["disk_cache_bytes"] > 0


def test_response_format_is_enforced(client, create_chat):
    class Trip(pydantic.BaseModel):
        booked: bool
        stops: list[bool] = pydantic.Field(max_length=3)

    for seed in range(4):
        reply = client.chat.completions.parse(model="tiny", messages=MESSAGES, response_format=Trip, seed=seed)
        assert isinstance(reply.choices[0].message.parsed, Trip)
        assert reply.choices[0].finish_reason == "stop"
    brace_token_id = tiny.build_tokenizer().convert_tokens_to_ids("}")
    reply = create_chat(response_format={"type": "json_object"}, logit_bias={brace_token_id: 100})
    assert json.loads(get_text(reply)) == {}


def test_tool_choice_is_enforced_in_a_tool_loop(client, create_chat):
    options = {"tools": TOOLS, "max_tokens": 200, "parallel_tool_calls": False}
    choice = create_chat(tool_choice={"type": "function", "function": {"name": "trains"}}, **options).choices[0]
    (first_call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, first_call.function.name) == ("tool_calls", None, "trains")
    assert json.loads(first_call.function.arguments).keys() == {"city", "days"}

    history = [*MESSAGES, choice.message, {"role": "tool", "tool_call_id": first_call.id, "content": "At nine."}]
    with client.chat.completions.stream(model="tiny", messages=history, tool_choice="required", **options) as stream:
        (second_call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(second_call.function.arguments)["city"] in ("Oslo", "서울")
    assert second_call.id != first_call.id
    assert create_chat(history, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_completions_accept_batches_token_ids_echo_and_streaming(server, client):
    create_completion = partial(client.completions.create, model="tiny", temperature=0)
    token_ids = tiny.build_tokenizer().encode("The river")
    batch = create_completion(prompt=["The river", "A hill"], n=2)
    assert [choice.index for choice in batch.choices] == [0, 1, 2, 3]
    assert batch.usage.completion_tokens == 64
    assert create_completion(prompt=token_ids).choices[0].text == batch.choices[1].text != batch.choices[2].text
    assert create_completion(prompt=[token_ids], echo=True).choices[0].text == "The river" + batch.choices[0].text

    body = {"prompt": "The river", "temperature": 0, "stream": True}
    *events, last_event = server.http.post("/v1/completions", json=body).text.split("\n\n")[:-1]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == batch.choices[0].text
    assert last_event == "data: [DONE]"


def test_echo_returns_prompt_logprobs_for_a_cached_prompt(server):
    prompt = "The 서울 river. " + tiny.generate_prose(150)[:150]
    expected_logprobs = tiny.compute_hf_logprobs(tiny.build_hf_model(), tiny.build_tokenizer().encode(prompt))
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    for _ in range(2):
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(expected_logprobs, abs=1e-3)
        assert choice["text"] == prompt
        assert prompt[logprobs["text_offset"][-1] :] == logprobs["tokens"][-1]


@pytest.mark.parametrize(
    ("expected_param", "options"),
    [
        ("audio", {"audio": {"voice": "alloy"}}),
        ("use_beam_search", {"use_beam_search": True}),
        ("functions", {"functions": []}),
        ("store", {"store": True}),
        ("temperature", {"temperature": -1}),
        ("top_p", {"top_p": 0}),
        ("top_k", {"top_k": "many"}),
        ("n", {"n": 1000}),
        ("max_tokens", {"max_tokens": 0}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("top_logprobs", {"top_logprobs": 50, "logprobs": True}),
        ("logit_bias", {"logit_bias": {"99999": 1}}),
        ("reasoning_effort", {"reasoning_effort": "HIGH!"}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "boats"}}}),
        ("tools[0].type", {"tools": [{"type": "custom"}]}),
        ("ignore_eos", {"ignore_eos": True, "response_format": {"type": "json_object"}}),
        ("response_format", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
        ("messages", {"messages": []}),
        ("messages[0].role", {"messages": [{"role": "robot", "content": "x"}]}),
        ("messages[0].content[0]", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    ],
)
def test_unsupported_option_returns_400_that_names_it(create_chat, expected_param, options):
    with pytest.raises(openai.BadRequestError) as error:
        create_chat(stream=True, extra_body=options)
    assert error.value.param == expected_param
    assert expected_param in error.value.message


def test_reasoning_effort_is_ignored_by_a_model_without_reasoning(create_chat):
    assert get_text(create_chat(reasoning_effort="high")) == get_text(create_chat())


def test_context_limit_rejects_long_prompts_and_truncates_output(client):
    limit = client.models.list().data[0].max_model_len
    for prompt_length, expected_count in ((limit + 1, f"{limit + 1:,}"), (5_000_000, "about 5,000,000")):
        with pytest.raises(openai.BadRequestError, match=f"{expected_count} tokens.*{limit:,}") as error:
            client.completions.create(model="tiny", prompt="~" * prompt_length)
        assert error.value.code == "context_length_exceeded"
    reply = client.completions.create(model="tiny", prompt=[5] * (limit - 3), extra_body={"ignore_eos": True})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", limit)


@pytest.mark.parametrize(
    "path", ["responses", "responses/compact", "responses/input_tokens", "messages", "messages/count_tokens"]
)
def test_long_message_is_rejected_without_tokenizing_all_of_it(server, path):
    messages = [{"role": "user", "content": "~" * 5_000_000}]
    body = {"input": messages} if path.startswith("responses") else {"messages": messages, "max_tokens": 1}
    response = server.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400
    assert "the prompt has about" in response.json()["error"]["message"]
