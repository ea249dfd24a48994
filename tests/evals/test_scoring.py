"""Answer matching, metrics and confidence intervals."""

import pytest

from kvcompact.evals.matching import contains_answer
from kvcompact.evals.scoring import METRICS, compute_paired_difference, compute_wilson_interval, summarize_scores


@pytest.mark.parametrize(
    ("prediction", "answer", "expected"),
    [
        ("It is 42.", "42", True),
        ("in new  YORK, I think", "New York", True),
        ("번호는 42입니다", "42", True),
        ("서울입니다", "서울", True),
        ("It costs $5.", "$5", True),
        ("in C++17", "C++", True),
        ("pages 40-42", "42", True),
        *((text, "42", False) for text in ("425", "142", "42.5", "1,42", "3.42", "-42", "x42", "")),
        ("Parisian", "Paris", False),
        ("abc", "a.c", False),
    ],
)
def test_answer_matches_only_a_complete_value(prediction, answer, expected):
    assert contains_answer(prediction, answer) is expected


@pytest.mark.parametrize("metric", ["any", "all", "f1"])
@pytest.mark.parametrize(
    ("answer", "equal_predictions", "different_predictions"),
    [
        ("42", ["42.0", "42.", "**42**", "`42`"], ["x=-42", "\u221242", "(\u201342)", "-$42", "4.2", ".42", "4²"]),
        ("42", ["- 42", "\uff14\uff12"], ["6:42", "1/42", "1e-42", "42,000", "042"]),
        ("42.0", ["42", "42.00"], ["420", "42.01", "42.0.1"]),
        ("-42", ["\u221242", "-42.0"], ["42", "40-42"]),
        ("1250", ["1,250", "1,250.00", "1\u202f250"], ["12,50", "1.250", "1,250,000", "-1,250"]),
        ("1,250", ["1250"], ["250", "11,250"]),
        ("0.50", [".5", "0.5"], ["50", "0.05", "-.5"]),
        ("-$5", ["$-5", "\u2212$5.00"], ["5"]),
        ("1998-99", ["1998\u201399"], ["199899"]),
        ("A", ["A", "a", "(A)", "A."], ["B, because it is a ferry", "A ferry, so B", "B, as it is a", "B at 9 a.m."]),
        ("I", ["I", "I."], ["I think B", "I'm sure of B"]),
        ("D", ["d)"], ["I'd say B", "I\u2019d say B"]),
        ("C", ["C"], ["C++", "C#", "C-section", "Washington, D.C."]),
        ("US", ["US", "us"], ["Tell us more", "bus"]),
        ("The", ["the"], ["a"]),
        ("can", ["Can"], ["can't", "scan"]),
        ("राम", ["राम"], ["रामायण"]),
        ("?", ["?"], ["!"]),
    ],
)
def test_every_metric_compares_values(metric, answer, equal_predictions, different_predictions):
    scores = {text: METRICS[metric](text, [answer]) for text in (*equal_predictions, *different_predictions)}
    assert scores == dict.fromkeys(equal_predictions, 1) | dict.fromkeys(different_predictions, 0)


@pytest.mark.parametrize(
    "prediction", ["A is correct", "The answer is A because it is a ferry", "A) the ferry", "Answer: a", "A\nIt sails."]
)
def test_option_label_in_a_sentence_is_not_an_article(prediction):
    assert contains_answer(prediction, "A")


def test_labels_and_versions_match_inside_longer_answers():
    assert [METRICS["f1"](text, ["plan A"]) for text in ("The plan A", "plan B")] == [1, 0.5]
    assert METRICS["f1"]("ferry", ["A ferry"]) == 1
    assert [contains_answer(text, "Python 3.10") for text in ("python 3.10.", "Python 3.1")] == [True, False]
    assert contains_answer("about 1,250 metres", "1250 metres") and contains_answer("on 5/8/2023", "2023")


def test_metrics_and_wilson_interval_match_reference_values():
    scores = {name: METRICS[name]("The red fox!", ["red", "red hen"]) for name in ("any", "all", "f1")}
    assert scores == {"any": 1, "all": 0.5, "f1": pytest.approx(2 / 3)}
    assert compute_wilson_interval(0.8, 200) == pytest.approx((0.7391, 0.8495), abs=1e-4)


def test_paired_interval_depends_on_discordant_items():
    result = compute_paired_difference([1] * 16 + [0] * 3 + [1] * 67, [0] * 16 + [1] * 3 + [1] * 67)
    margin = 1.96 * (20 - 13**2 / 88) ** 0.5 / 88
    assert result["interval"] == pytest.approx((13 / 88 - margin, 13 / 88 + margin), abs=1e-4)
    assert (result["gained"], result["lost"], result["difference"]) == (16, 3, pytest.approx(13 / 86))
    assert compute_paired_difference([1, 1], [1, 1])["interval"][1] > 0.4


def test_more_questions_on_the_same_contexts_do_not_narrow_an_interval():
    scores = [1, 1, 0, 1, 1, 1, 0, 1]
    context_ids = [*range(8)] * 20
    assert summarize_scores(scores * 20, context_ids)["interval"] == pytest.approx(summarize_scores(scores)["interval"])
    repeated = compute_paired_difference(scores * 20, [0] * 160, context_ids)
    assert repeated["interval"] == pytest.approx(compute_paired_difference(scores, [0] * 8)["interval"])


def test_context_with_most_of_the_questions_counts_as_nearly_the_only_one():
    interval = summarize_scores([1] * 1000, [0] * 991 + [*range(1, 10)])["interval"]
    assert interval == pytest.approx(compute_wilson_interval(1, 1), abs=0.01)


@pytest.mark.parametrize(("num_contexts", "expected"), [(3, False), (5, False), (6, True)])
def test_difference_is_significant_only_over_enough_contexts(num_contexts, expected):
    context_ids = [*range(num_contexts)] * 5
    assert (
        compute_paired_difference([1] * len(context_ids), [0] * len(context_ids), context_ids)["significant"]
        is expected
    )
    assert not compute_paired_difference([1, 1, 0] * num_contexts, [0, 0, 1] * num_contexts)["significant"]
