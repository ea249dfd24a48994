"""Every KV method gives the greedy output that release 0.3.0 gave on SmolLM2-135M-Instruct."""

import json
from pathlib import Path

import pytest

from tests.compatibility.greedy_cases import CASE_NAMES, load_llm, run_case

pytestmark = pytest.mark.real_model
EXPECTED_OUTPUTS = json.loads((Path(__file__).parent / "releases/0.3.0/greedy.json").read_text())
# Release 0.3.0 omitted a `still` latent that summarised no token. It is now stored, with a bias that masks it.
CHANGED_SLOT_COUNTS = {"still": 6080, "still-int8": 6080, "still-auto": 6005}
# The two likeliest tokens differ by at least 0.09 in log-probability at every step, so rounding cannot swap them.
LOGPROB_TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def base_llm():
    return load_llm()


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_greedy_output_matches_release(base_llm, case_name):
    expected = dict(EXPECTED_OUTPUTS[case_name])
    expected["logprobs"] = pytest.approx(expected["logprobs"], abs=LOGPROB_TOLERANCE)
    if case_name in CHANGED_SLOT_COUNTS:
        expected["kv_slots"] = CHANGED_SLOT_COUNTS[case_name]
    assert run_case(base_llm, case_name) == expected
