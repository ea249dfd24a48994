"""Real weights: SmolLM2-135M-Instruct with the bundled compactor, Granite, SmolLM3, and the default embedder."""

import os
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvcompact import LLM, Memory
from kvcompact.evals.encoding import encode_questions
from kvcompact.evals.matching import contains_answer
from kvcompact.evals.tasks.items import build_sweep_item
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.evals.trial import run_trial
from kvcompact.models.loader import resolve_device
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.settings import DEFAULT_MODEL
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny
from tests.support.conversations import generate_turns, make_user_message

pytestmark = pytest.mark.real_model
LARGE_MODEL = pytest.mark.skipif(
    not os.environ.get("KVCOMPACT_TEST_LARGE_MODELS"), reason="needs 16 GB; set KVCOMPACT_TEST_LARGE_MODELS=1"
)


@pytest.fixture(scope="module")
def llm():
    return LLM(DEFAULT_MODEL, dtype="float32", kv_memory="256MiB")


def test_uncompacted_generation_matches_transformers(llm):
    messages = [{"role": "user", "content": tiny.generate_prose(2400) + "\n\nWho is mentioned first?"}]
    module = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    prompt = llm.template.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = module.generate(**prompt, max_new_tokens=16, do_sample=False)[0].tolist()
    reply = llm.chat(messages, max_tokens=16)
    assert reply.prompt_tokens > 512 and reply.tokens == expected[reply.prompt_tokens :]
    assert reply.logprobs == pytest.approx(tiny.compute_hf_logprobs(module, expected)[-len(reply.tokens) :], abs=1e-3)


@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-4.0-350m", pytest.param("HuggingFaceTB/SmolLM3-3B", marks=LARGE_MODEL)]
)
def test_logprobs_match_transformers_with_and_without_lossless_compaction(name):
    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    token_ids = ChatTokenizer.load(name).encode_text(tiny.generate_prose(1200))[:160]
    expected = tiny.compute_hf_logprobs(module, token_ids)
    model = TransformersModel(module.to(resolve_device("auto")), name)
    for compactor in (None, tiny.StridedCompactor()):
        engine = tiny.create_engine(
            model, compactor, max_num_batched_tokens=37, ratio=1, squeeze=1, compaction_interval=32
        )
        (request,) = engine.run_until_finished(
            [engine.add_prompt(Prompt(token_ids, 5), tiny.create_greedy_params(0), len(token_ids) - 1)]
        )
        assert request.logprobs == pytest.approx(expected, abs=1e-3)
        assert (engine.compaction_seconds > 0) == bool(compactor)


@pytest.mark.parametrize("task", ["number", "uuid", "prose"])
def test_still_retrieves_a_needle_that_window_evicts(llm, task):
    examples = build_sweep_item(llm.template, task, 1200, [30], TaskSources()).instance.examples
    for kv, is_found in (("still", True), ("window", False)):
        compacting_llm = LLM((llm.model, llm.template), kv=kv, window=0, kv_memory="256MiB")
        (answer,) = run_trial(compacting_llm, encode_questions(llm.template, examples), with_nll=False).answers
        assert contains_answer(answer["prediction"], examples[0].answers[0]) is is_found
        assert answer["kv_bytes"] < llm.model.get_uncompacted_bytes(1200) / 10


def test_readme_example_prints_the_needle(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text(
        f"{tiny.generate_prose(1500)} The door code is 4821. {tiny.generate_prose(1500, seed=1)}"
    )
    exec(example)
    assert "4821" in capsys.readouterr().out


def test_default_embedder_recalls_a_turn_without_lexical_overlap():
    fact = "my puppy keeps chewing the sofa"
    history = [
        *generate_turns(10),
        make_user_message(fact),
        *generate_turns(300, seed=1)[1:],
        make_user_message("Which pet damages furniture?"),
    ]
    prepared = Memory(500, "rag", log=False).prepare(history)
    assert fact in prepared.messages[-1]["content"] and prepared.prompt_tokens <= 500
