import pytest

from kvcompact import LLM
from kvcompact.errors import CompactorError
from tests.support import tiny

PLUGIN_TEMPLATE = """
from dataclasses import replace
from kvcompact.compactors import *

class Faulty(Compactor):
    def compact(self, span, budget):
        slots = CompactSpan.keeping(span, choose(span.keys[..., 0], 9))
        return {expression}
"""


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("1 / 0", "Faulty failed: ZeroDivisionError"),
        ("CompactSpan.keeping(span, span.keys[..., 0] < 99)", "for a budget of"),
        ("replace(slots, bias=slots.bias[:1])", "have shapes"),
        ("replace(slots, bias=slots.bias / 0)", "overflowed"),
        ("replace(slots, positions=slots.positions + 999)", "outside its span"),
        ("None", "Faulty failed"),
    ],
)
def test_invalid_compactor_output_fails_only_its_request(model, tokenizer, tmp_path, expression, expected_message):
    (tmp_path / "faulty.py").write_text(PLUGIN_TEMPLATE.format(expression=expression))
    llm = LLM((model, tokenizer), kv=f"{tmp_path}/faulty.py:Faulty", window=0)
    with pytest.raises(CompactorError, match=expected_message):
        llm.read(tiny.generate_prose(2400))
    assert llm.engine.get_stats().num_used_pages == 0
    assert tiny.generate_greedy(llm.engine, tiny.create_prompt(8), 2).finish_reason == "length"
