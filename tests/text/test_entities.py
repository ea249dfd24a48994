import pytest

from kvcompact.text.entities import has_non_name_entity


@pytest.mark.parametrize(("text", "expected"), [("담당은 홍길동 과장입니다", True), ("담당은 아직 없습니다", False)])
def test_korean_name_with_a_title_is_an_entity(text, expected):
    assert has_non_name_entity(text) is expected
