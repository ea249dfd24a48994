import pytest

from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return ChatTokenizer(tiny.build_tokenizer())


@pytest.fixture
def text_path(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(tiny.generate_prose(30_000))
    return path
