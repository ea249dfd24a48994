import random
from itertools import islice

import pytest

from kvcompact.evals.tasks.needles import NEEDLE_TEMPLATES
from kvcompact.inputs import EvalExample
from kvcompact.training import facts
from kvcompact.training.corpus import Corpus
from kvcompact.training.examples import ExampleGenerator
from tests.support import tiny


@pytest.mark.parametrize(
    "text",
    [tiny.generate_prose(9000), "서울에는 강이 흐른다 그리고 산이 있다 " * 300, "x" * 5000],
    ids=["prose", "korean", "no whitespace"],
)
def test_examples_have_span_size_and_contain_their_facts(tokenizer, text):
    generator = ExampleGenerator(Corpus(text), tokenizer, 256, random.Random(0))
    for example in islice(generator.generate_examples(), 60):
        assert len(example.token_ids) == len(example.dense_mask) == 256
        assert all(fact.value in tokenizer.decode(example.token_ids) for fact in example.facts)
        assert all(len(probe.token_ids) == len(probe.loss_weights) for probe in generator.sample_probes(example))


def test_long_context_is_truncated_around_its_answer(tokenizer):
    context = f"{tiny.generate_prose(9000)} The pilot was Orla. {tiny.generate_prose(9000, seed=1)}"
    corpus = Corpus("", [EvalExample(context, "Who was the pilot?", ("Orla",))])
    generator = ExampleGenerator(corpus, tokenizer, 512, random.Random(0))
    examples = [example for example in islice(generator.generate_examples({"passages": 1}), 10) if example.qa_examples]
    assert examples
    assert all("Orla" in tokenizer.decode(example.token_ids) for example in examples)


def test_training_templates_exclude_needle_templates():
    plain_statements = [statement for statement, _, _ in facts.PLAIN_FACTS]
    training_text = " ".join([*facts.STATEMENTS, *facts.ANSWER_PREFIXES, *plain_statements])
    assert "{key}" in training_text
    needle_prefixes = [prefix for templates in NEEDLE_TEMPLATES.values() for prefix, _, _ in templates]
    assert len(needle_prefixes) == 9
    assert not any(prefix.replace("{}", "{key}") in training_text for prefix in needle_prefixes)


def test_continuation_probe_labels_occur_in_the_span(tokenizer, tmp_path, text_path):
    table_path = tmp_path / "table.csv"
    table_path.write_text("".join(f"{index},zebra{index % 7},0\n" for index in range(900)))
    generator = ExampleGenerator(Corpus.from_files([text_path, table_path]), tokenizer, 256, random.Random(0))
    examples = [example for example in islice(generator.generate_examples({"files": 1}), 30) if example.is_dense]
    assert any("zebra" in tokenizer.decode(example.token_ids) for example in examples)
    for example in examples:
        if not example.facts:
            for probe in generator.sample_probes(example):
                label_text = tokenizer.decode([probe.token_ids[index] for index in probe.label_range])
                assert label_text in tokenizer.decode(example.token_ids)
