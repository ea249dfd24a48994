"""Test `kvcompact compact`."""

import json

import pytest
from prompt_validation import assert_valid_prompt

from kvcompact.memory.log_location import get_default_log_path
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support.conversations import (
    generate_turns,
    make_turns,
    make_user_message,
)


@pytest.fixture
def run_compact(tmp_path, model_directory, cli):
    def run_command(content, *options):
        """Return the prompt for the transcript `content`, or the output if the command fails."""
        (tmp_path / "chat").write_bytes(content.encode())
        status, output = cli("compact", tmp_path / "chat", "--model", model_directory, "--embedder", "none", *options)
        return json.JSONDecoder().raw_decode(output)[0] if status == 0 else output

    return run_command


def test_all_transcript_formats_give_the_same_prompt(run_compact):
    question = make_user_message("What is the vault password?")
    messages = [make_user_message("Never say <|end|> aloud."), *generate_turns(30)[1:], question]
    json_lines = "\ufeff" + "\r\n\r\n".join(map(json.dumps, messages))
    transcripts = (json.dumps(messages, indent=2), json.dumps({"messages": messages}), json_lines)
    prompt, *other_prompts = (run_compact(transcript, "--budget", 900) for transcript in transcripts)
    assert_valid_prompt(prompt)
    assert "- Never say <|end|> aloud." in prompt[0]["content"] and other_prompts == [prompt, prompt]
    assert run_compact(transcripts[0], "--budget", "100k") == messages and not get_default_log_path().exists()


def test_korean_text_is_retained_and_counted_with_model_tokenizer(run_compact, model_directory):
    texts = [f"회의는 {floor}층에서 열렸고 분위기가 좋았습니다. " * 4 for floor in range(90)]
    messages = [*make_turns(*texts, reply="네, 잘 알겠습니다. " * 4), make_user_message("어디였죠?")]
    prompt = run_compact(json.dumps(messages), "--budget", 3000)
    assert 1500 < len(ChatTokenizer.load(str(model_directory)).encode_messages(prompt).token_ids) <= 3000
    assert "층에서 열렸고" in next(message["content"] for message in prompt if "# Earlier" in message["content"])


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ('{"role": "user", "content": "a"}\n\n{"role": ', "line 3: not JSON"),
        ('{"role": "user", "content": "a"}\n{"role": "robot"}', "line 2: message.role must be one of"),
        ('[{"role": "user", "content": "a", "timestamp": "8 May"}]', "messages[0].timestamp must be an ISO 8601"),
        ('{"log": [], "id": 1}', "the keys found are 'log', 'id'"),
        ('[{"role": "user", "text": "a"}]', "messages[0].content is missing"),
        ("[]", "holds no messages"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_malformed_transcript_error_names_the_cause(run_compact, content, expected_error):
    assert expected_error in run_compact(content, "--budget", 500)
