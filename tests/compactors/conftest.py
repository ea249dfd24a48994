import pytest

from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return ChatTokenizer(tiny.build_tokenizer())
