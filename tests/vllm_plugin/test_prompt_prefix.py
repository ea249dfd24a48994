import pytest

from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.vllm_plugin.prompt_prefix import UserHeader
from tests.support import tiny


@pytest.mark.parametrize("system_messages", [[], [{"role": "system", "content": "The user is busy."}]])
def test_prefix_length_equals_that_of_the_native_engine(system_messages):
    tokenizer = ChatTokenizer(tiny.build_tokenizer())
    turns = [{"role": role, "content": "Some text."} for role in ("user", "assistant", "user")]
    prompt = tokenizer.encode_messages(system_messages + turns)
    assert UserHeader.from_tokenizer(tokenizer).find_prefix_length(prompt.token_ids) == prompt.prefix_length > 0


@pytest.mark.parametrize(
    ("prompt_ids", "expected"), [([7, 1, 2, 3, 8], 4), ([7, 1, 2, 9, 1, 2, 3], 3), ([7, 1, 2], 0), ([1], 0)]
)
def test_final_whitespace_of_the_header_is_optional(prompt_ids, expected):
    assert UserHeader((1, 2), whitespace_id=3).find_prefix_length(prompt_ids) == expected


def test_model_without_a_chat_template_has_no_prefix():
    user_header = UserHeader.from_tokenizer(ChatTokenizer(tiny.build_tokenizer(template=None)))
    assert user_header.find_prefix_length([5, 6, 7]) == 0
