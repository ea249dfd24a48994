import pytest

from kvcompact.errors import InputError
from kvcompact.inputs import EvalExample
from kvcompact.training.corpus import Corpus


def test_training_and_held_out_splits_are_disjoint():
    qa_examples = [EvalExample(f"passage {index // 2}", "q", ("a",)) for index in range(200)]
    training, held_out = Corpus(" ".join(f"w{index}" for index in range(1000)), qa_examples).split_held_out()
    assert len(training.qa_examples) == 190
    assert len(held_out.qa_examples) == 10
    training_contexts = {example.context for example in training.qa_examples}
    assert training_contexts.isdisjoint(example.context for example in held_out.qa_examples)
    assert "w990" in held_out.prose
    assert "w990" not in training.get_excerpt(0, 20_000)


def test_corpus_below_minimum_size_is_rejected(tmp_path):
    (tmp_path / "short.txt").write_text("A few words.")
    with pytest.raises(InputError, match="12 characters"):
        Corpus.from_files([tmp_path / "short.txt"])


def test_digest_matches_value_stored_by_release_0_3_0():
    corpus = Corpus("prose", [EvalExample("context", "question", ("answer",))] * 2, "dense")
    assert corpus.compute_digest() == "1d55e71e150106eecce1355bb7c7baa10d895193a1796f0964e1d4c14dd00cec"
