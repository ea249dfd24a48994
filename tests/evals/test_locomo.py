"""The `locomo` command and its metrics."""

import json

import pytest
from mock_upstream import build_completion_response, run_mock_upstream

from kvcompact.evals.locomo.data import LocomoQuestion
from kvcompact.evals.locomo.runner import compute_item_id
from kvcompact.evals.locomo.scoring import compute_locomo_f1, is_correct
from tests.support.conversations import generate_turns, make_assistant_message

FACT = "I bought a green kayak yesterday."


@pytest.fixture
def dataset_path(tmp_path):
    conversation = {"speaker_a": "Ana", "speaker_b": "Ben", "session_11_date_time": "1:00 pm on 1 May, 2024"}
    for session in (10, 2, 1):
        texts = [message["content"] for message in generate_turns(20, session)]
        texts[4] = FACT if session == 1 else texts[4]
        conversation[f"session_{session}_date_time"] = f"1:56 pm on {session + 7} May, 2023"
        conversation[f"session_{session}"] = [
            {"speaker": ("Ana", "Ben")[index % 2], "dia_id": f"D{session}:{index + 1}", "text": text}
            for index, text in enumerate(texts)
        ]
    conversation["session_10"][3]["blip_caption"] = "a photo of 3 otters"
    questions = [
        {"question": "When did Ana buy a kayak?", "answer": "7 May 2023", "evidence": ["D1:5; D9:9"], "category": 2},
        {"question": "How many otters?", "answer": 3, "evidence": ["D10:4"], "category": 4},
        {"question": "Is Ben happy?", "answer": "Yes; he smiles", "evidence": [], "category": 3},
        {"question": "What did Ben buy?", "adversarial_answer": "a kayak", "evidence": ["D1:5"], "category": 5},
    ]
    (tmp_path / "locomo.json").write_text(
        json.dumps([{"conversation": conversation, "qa": questions, "observation": "LABEL"}])
    )
    return tmp_path / "locomo.json"


@pytest.fixture
def run_locomo(cli, dataset_path, model_directory, tmp_path):
    def run_command(*options):
        status, output = cli(
            "locomo", dataset_path, "--model", model_directory, "--embedder", "none", "--out", tmp_path, *options
        )
        assert status == 0, output
        return json.loads((tmp_path / "results.json").read_text())

    return run_command


def test_evidence_only_measures_recall_without_generating(run_locomo):
    results = run_locomo("--evidence-only", "--memory", "append,truncate")
    summary = results["summary"]
    assert (summary["questions"], summary["f1"], summary["evidence_recall"]) == (3, None, 1)
    assert summary["prompt_tokens"] <= 0.2 * summary["raw_tokens"]
    assert results["arms"][1]["summary"]["evidence_recall"] == 0
    annotation = "(yesterday = 7 May 2023: I bought a green kayak on 7 May 2023)"
    assert f"Ana: {FACT} {annotation}" in results["rows"][0]["prompt"]
    assert "LABEL" not in json.dumps(results)
    truncated = run_locomo("--evidence-only", "--first-tokens", 3000, "--budget-fraction", 0.1)["summary"]
    assert 200 < truncated["prompt_tokens"] <= 0.1 * truncated["raw_tokens"]
    assert truncated["questions"] == 1 and 2900 < truncated["raw_tokens"] < 3150


def test_arms_are_compared_on_the_same_questions(run_locomo):
    def create_response(body):
        prompt = body["messages"][0]["content"]
        if "Reference answer" in prompt:
            return build_completion_response(
                make_assistant_message("Yes." if "Given answer: Three" in prompt else "No")
            )
        if "Question: When" in prompt:
            return build_completion_response(
                make_assistant_message("On May 7, 2023\nor so" if "= 7 May" in prompt else "Yesterday")
            )
        return build_completion_response(make_assistant_message("Three" if prompt.count("otters") > 1 else "Who knows"))

    with run_mock_upstream(create_response) as (url, bodies):
        results = run_locomo("--backend", url.replace("//", "//me:password@"))
        assert results["rows"][0]["prompt"] in [body["messages"][0]["content"] for body in bodies]
        judged_summary = run_locomo("--backend", url, "--judge", url)["summary"]
    assert [arm["name"] for arm in results["arms"]] == ["append", "none", "no context", "none, reworded"]
    temporal = results["summary"]["categories"]["temporal"]
    assert results["rows"][0]["prediction"] == "On May 7, 2023" and "password" not in json.dumps(results)
    assert (temporal["right"], temporal["f1_over_raw"]["difference"]) == (1, pytest.approx(6 / 7))
    assert results["summary"]["retained"] is None
    assert (judged_summary["retained"]["count"], judged_summary["retained"]["accuracy"]) == (1, 1)


def test_reworded_arm_changes_only_the_instruction_and_reports_retention(run_locomo):
    def create_response(body):
        prompt = body["messages"][0]["content"]
        answer = "7 May 2023" if "Question: When" in prompt and prompt.endswith("Short answer:") else "3"
        return build_completion_response(make_assistant_message(answer))

    with run_mock_upstream(create_response) as (url, bodies):
        arms = run_locomo("--backend", url, "--memory", "none")["arms"]
    assert [arms[index]["summary"]["retained"]["accuracy"] for index in (0, 2)] == [1, 0.5]
    prompts = [body["messages"][0]["content"] for body in bodies]
    raw_prompts = [prompt for prompt in prompts if FACT in prompt]
    assert len(set(raw_prompts)) == 6 and len({prompt.rpartition("\n\n")[0] for prompt in raw_prompts}) == 1


def test_raw_transcript_over_the_length_limit_is_skipped_with_a_note(run_locomo):
    results = run_locomo("--budget", 800)
    assert "raw transcript was not answered" in results["notes"][-1] and results["summary"]["f1"] is not None


def test_file_in_another_format_reports_the_missing_key(cli, tmp_path):
    (tmp_path / "other.json").write_text('[{"qa": []}]')
    assert (
        "conversation 1: not in LoCoMo's published format ('conversation' is missing)"
        in cli("locomo", tmp_path / "other.json")[1]
    )


@pytest.mark.parametrize(
    ("prediction", "answer", "category", "expected_f1", "expected_correct"),
    [
        ("the Painting and camps!", "painted camping", 4, 1, True),
        ("pottery, swimming laps", "pottery, camping, swimming", 1, (1 + 0 + 2 / 3) / 3, True),
        ("Likely no", "Likely no; she reads", 3, 1, True),
        ("8 May 2023", "7 May 2023", 2, 2 / 3, False),
        ("2023-06-05", "The week before 9 June 2023", 2, 0, True),
        ("Friday 14 July 2023", "The friday before 15 July 2023", 2, 2 / 3, True),
        ("13 July 2023", "The friday before 15 July 2023", 2, 1 / 2, False),
        ("2023", "June 2023", 2, 2 / 3, False),
    ],
)
def test_f1_and_correctness_follow_the_question_category(prediction, answer, category, expected_f1, expected_correct):
    question = LocomoQuestion("?", answer, category, ())
    assert compute_locomo_f1(prediction, question) == pytest.approx(expected_f1)
    assert is_correct(prediction, question) == expected_correct


def test_prediction_with_a_different_number_is_incorrect():
    question = LocomoQuestion("How many?", "3 dogs", 4, ())
    assert [is_correct(text, question) for text in ("3", "three dogs", "2 dogs", "-3 dogs")] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(("key", "value"), [("category", "2"), ("answer", None)])
def test_question_with_an_invalid_field_is_rejected(cli, dataset_path, key, value):
    (record,) = json.loads(dataset_path.read_text())
    record["qa"][0][key] = value
    dataset_path.write_text(json.dumps([record]))
    status, output = cli("locomo", dataset_path)
    assert status == 2 and f"{key} is {value!r}" in output


def test_item_id_matches_stored_results():
    assert compute_item_id("conv-26", 1234, LocomoQuestion("Who's there?", "Ana", 4, (7,))) == "c7b2f80bdb9a7fe3"


def test_offload_reports_host_bytes_beside_device_bytes(run_locomo, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcompact.config.engine.MAX_RESIDENT_LENGTH", 1)
    results = run_locomo("--kv", "offload", "--first-tokens", 700, "--memory", "truncate", "--budget", 300)
    assert "The KV method is offload." in results["notes"]
    assert results["summary"]["host_bytes"] >= 0.9 * results["summary"]["kv_bytes"] > 0
    assert "MiB host" in (tmp_path / "report.html").read_text()
