"""Log-probabilities of `/v1/completions`, on a server with the default options."""

import json

import pytest
from server_process import ServerProcess

from tests.support import tiny

EOS_TOKEN_ID = tiny.build_tokenizer().eos_token_id
FORCE_EOS = {"logit_bias": {EOS_TOKEN_ID: 100}}
TRAINED_WINDOW = 1024


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_directory):
    home_directory = tmp_path_factory.mktemp("logprobs") / "home"
    with ServerProcess(home_directory, model_directory, "--kv-memory", "64MiB") as server_process:
        yield server_process


def request_choices(server, prompt, **options):
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0} | options
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]


@pytest.mark.parametrize("prompt_lengths", [(1, 40, 41, 7), (TRAINED_WINDOW - 1,)])
def test_generated_stop_token_is_the_last_entry_of_each_batched_prompt(server, prompt_lengths):
    prompts = [tiny.create_prompt(TRAINED_WINDOW).token_ids[:length] for length in prompt_lengths]
    choices = request_choices(server, prompts, n=2, **FORCE_EOS)
    assert len(choices) == 2 * len(prompts)
    for choice in choices:
        expected = tiny.compute_hf_logprobs(tiny.build_hf_model(), [*prompts[choice["index"] // 2], EOS_TOKEN_ID])
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
        assert (choice["logprobs"]["tokens"][-1], choice["finish_reason"]) == ("<|end|>", "stop")


def test_prompt_that_fills_the_window_is_scored_but_never_lacks_a_requested_token(server):
    token_ids = tiny.create_prompt(TRAINED_WINDOW).token_ids
    (choice,) = request_choices(server, token_ids, max_tokens=0)
    assert len(choice["logprobs"]["token_logprobs"]) == TRAINED_WINDOW
    response = server.http.post("/v1/completions", json={"prompt": token_ids, "echo": True, "logprobs": 1})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_stop_token_adds_no_text_and_chat_omits_its_entry(server):
    (choice,) = request_choices(server, "The river", echo=False, **FORCE_EOS)
    assert (choice["text"], choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == ("", ["<|end|>"], [0])
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, **FORCE_EOS}
    assert server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["logprobs"]["content"] == []


def test_token_that_completes_a_stop_string_has_an_entry(server):
    (token_id,) = tiny.build_tokenizer().encode("x")
    (choice,) = request_choices(server, "The river", stop="x", max_tokens=5, logit_bias={token_id: 100})
    assert (choice["text"], choice["logprobs"]["tokens"][-1]) == ("The river", "x")
    assert len(choice["logprobs"]["tokens"]) == len(tiny.build_tokenizer().encode("The river")) + 1


@pytest.mark.parametrize("as_token_ids", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_text_offsets_index_the_text_whether_streamed_or_not(server, as_token_ids, max_tokens):
    text = "A 🦉 in 서울<|end|> é river"
    encoding = tiny.build_tokenizer()(text, return_offsets_mapping=True)
    # The generated control tokens add no text, so they all have the same offset.
    expected = [start for start, _ in encoding["offset_mapping"]] + [len(text)] * max_tokens
    prompt = encoding["input_ids"] if as_token_ids else text
    options = {"max_tokens": max_tokens, "ignore_eos": True, **FORCE_EOS}
    (choice,) = request_choices(server, prompt, **options)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, expected)
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "stream": True, **options}
    events = server.http.post("/v1/completions", json=body).text.split("\n\n")[:-2]
    chunks = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert [offset for chunk in chunks for offset in chunk["logprobs"]["text_offset"]] == expected


@pytest.mark.parametrize("word_count", [2_000, 200_000])
def test_overlong_prompt_is_rejected_with_the_compaction_flag(server, word_count):
    response = server.http.post("/v1/completions", json={"prompt": "word " * word_count})
    assert response.status_code == 400
    assert "--kv still" in response.json()["error"]["message"]
