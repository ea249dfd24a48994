"""Runs the plug-in in vLLM on a random-weight model, and compares its outputs with those of the native engine."""

import json
import os
import socket
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import httpx
import pytest

from kvcompact.compactors.checkpoint import save_checkpoint
from kvcompact.compactors.window import WindowCompactor
from kvcompact.config.args import EngineArgs
from kvcompact.engine.external.vllm.adapter import create_vllm_engine
from kvcompact.engine.factory import create_engine
from kvcompact.errors import ConfigError, ModelError
from kvcompact.kernels.rope import Rope
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny

pytestmark = [
    pytest.mark.external_engine,
    pytest.mark.skipif(not find_spec("vllm"), reason="vLLM has a separate environment: run scripts/engines.sh test"),
]
BLOCK_SIZE = 32
# The pool holds less than a third of MAX_MODEL_LEN, and the model has a quarter as many positions.
NUM_BLOCKS = 80
MAX_MODEL_LEN = 8400
VLLM_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": BLOCK_SIZE,
    "kv_cache_memory_bytes": 2**24,
    "num_gpu_blocks_override": NUM_BLOCKS,
    "max_model_len": MAX_MODEL_LEN,
    "max_num_batched_tokens": 300,
    "max_num_seqs": 32,
}
# The first compaction is at 180 tokens, and another follows every 128.
COMPACTION_OPTIONS = {"ratio": 8, "window": 48, "span_size": 64, "compaction_interval": 128}
LOGPROB_TOLERANCE = 2e-3
SERVER_TIMEOUT_SECONDS = 600


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tiny.save_model(tmp_path_factory.mktemp("model"), head_dim=32, max_position_embeddings=2048)
    model = TransformersModel.load(str(directory), "cpu", "float32")
    checkpoint = tiny.create_checkpoint(model)
    save_checkpoint(directory.parent / "still.safetensors", replace(checkpoint, uniform=deepcopy(checkpoint.weights)))
    return model


def get_plugin_options(model, kv):
    compactor_options = {"compactor": f"{model.name}/../still.safetensors"} if kv == "still" else {}
    return {"kv": kv, **compactor_options, **COMPACTION_OPTIONS}


@cache
def get_native_engine(model, kv):
    options = get_plugin_options(model, kv)
    args = EngineArgs(uniform=True, max_context=MAX_MODEL_LEN, prefix_cache=False, kv_memory=2**25, **options)
    return create_engine(args, model)


def get_attributes(value):
    """A CPU worker calls `vars` on every module attribute. For one of llvmlite's, the result is no mapping."""
    # torch's deprecated attributes warn, which pytest would turn into an error of this module.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return {} if "llvmlite" in str(type(value)) else vars(value)


@pytest.fixture(scope="module")
def start_vllm(model):
    """Return a function that starts vLLM in this process, where a test can inspect its scheduler."""
    from vllm import envs
    from vllm.platforms import current_platform
    from vllm.triton_utils import dispatcher

    def start_engine(kv, is_async=False, **options):
        def update_config(vllm_config):
            update_original(vllm_config)
            vllm_config.scheduler_config.async_scheduling = is_async  # vLLM's CPU platform always turns it off.

        patch.setattr(type(current_platform), "check_and_update_config", staticmethod(update_config))
        options = VLLM_OPTIONS | {"additional_config": {"kvcompact": get_plugin_options(model, kv)}} | options
        engines.append(create_vllm_engine(model.name, options, use_connector=False))
        return engines[-1]

    engines = []  # Collecting one engine would destroy the process groups that all of them share.
    update_original = current_platform.check_and_update_config
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setattr(dispatcher, "vars", get_attributes, False)
        yield start_engine
    envs.disable_envs_cache()


@pytest.fixture(
    scope="module",
    params=[("still", False, "fcfs"), ("window", False, "fcfs"), ("still", True, "priority")],
    ids=["still", "window", "still-async-priority"],
)
def running_engine(request, start_vllm):
    kv, is_async, policy = request.param
    return start_vllm(kv, is_async, scheduling_policy=policy)


@pytest.fixture
def engine(running_engine):
    yield running_engine
    assert count_used_blocks(running_engine) == 0
    assert running_engine.reset_prefix_cache()


def get_core(engine):
    return engine.engine_core.engine_core


def count_used_blocks(engine):
    return NUM_BLOCKS - 1 - get_core(engine).scheduler.kv_cache_manager.block_pool.get_num_free_blocks()


def create_prompt(num_tokens, seed=0):
    return tiny.create_prompt(num_tokens, seed, prefix_length=0)


def add_request(engine, request_id, prompt, max_tokens, cache_salt=None, **sampling_options):
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, detokenize=False, **sampling_options
    )
    # Under the priority policy, a later request preempts an earlier one that the same step has already scheduled.
    priority = -request_id if engine.vllm_config.scheduler_config.policy == "priority" else 0
    salt_option = {"cache_salt": cache_salt} if cache_salt else {}
    engine.add_request(
        str(request_id), {"prompt_token_ids": prompt.token_ids, **salt_option}, params, priority=priority
    )


def run_prompts(engine, prompts, max_tokens, **options):
    """Add one of `prompts` before each step, and return their final outputs."""
    outputs = {}
    waiting = list(enumerate(prompts))
    while waiting or engine.has_unfinished_requests():
        if waiting:
            add_request(engine, *waiting.pop(0), max_tokens, **options)
        outputs |= {int(output.request_id): output for output in engine.step()}
    return [outputs[index] for index in range(len(prompts))]


def run_native_engine(model, kv, prompts, max_tokens, **options):
    engine = get_native_engine(model, kv)
    params = tiny.create_greedy_params(max_tokens)
    return engine.run_until_finished(
        [engine.add_request(engine.create_request(prompt, params, **options)) for prompt in prompts]
    )


def get_method(engine):
    return engine.vllm_config.additional_config["kvcompact"]["kv"]


def assert_matches_native_engine(engine, model, prompts, max_tokens, **options):
    """Return vLLM's outputs."""
    outputs = run_prompts(engine, prompts, max_tokens, **options)
    for output, expected in zip(
        outputs, run_native_engine(model, get_method(engine), prompts, max_tokens), strict=True
    ):
        (actual,) = output.outputs
        assert list(actual.token_ids) == expected.output_token_ids
        assert get_logprobs(actual.token_ids, actual.logprobs) == pytest.approx(
            expected.logprobs, abs=LOGPROB_TOLERANCE
        )
    return outputs


def get_logprobs(token_ids, entries):
    return [entry[token_id].logprob for token_id, entry in zip(token_ids, entries, strict=True)]


def test_continuous_batch_matches_the_native_engine(engine, model):
    """The lengths cover no compaction, the trigger length and its neighbours, and more tokens than positions."""
    prompts = [create_prompt(length, seed=length) for length in (2, 2300, 170, 179, 180, 181, 900)]
    assert_matches_native_engine(engine, model, prompts, 30)


def test_preempted_requests_match_the_native_engine(engine, model, monkeypatch):
    scheduler = get_core(engine).scheduler
    preempt_original = scheduler._preempt_request
    preempted_lengths = []

    def preempt_request(request, *args, **kwargs):
        preempted_lengths.append(request.num_computed_tokens)
        preempt_original(request, *args, **kwargs)

    monkeypatch.setattr(scheduler, "_preempt_request", preempt_request)
    assert_matches_native_engine(engine, model, [create_prompt(190 + seed, seed) for seed in range(22)], 130)
    assert sum(length > 180 for length in preempted_lengths) >= 3


def test_next_turn_and_branches_reuse_compacted_blocks(engine, model):
    document = create_prompt(850)
    (first_turn,) = assert_matches_native_engine(engine, model, [document], 40)
    history_ids = document.token_ids + list(first_turn.outputs[0].token_ids)
    # The branches run together, so one compacts blocks that the others still read.
    prefixes = [history_ids, history_ids, history_ids[:800], history_ids[:150]]
    prompts = [Prompt(ids + create_prompt(150, seed).token_ids, 0) for seed, ids in enumerate(prefixes, 1)]
    for output, prefix_ids in zip(assert_matches_native_engine(engine, model, prompts, 10), prefixes, strict=True):
        assert len(prefix_ids) - 2 * BLOCK_SIZE <= output.num_cached_tokens <= len(prefix_ids)
    (salted,) = assert_matches_native_engine(engine, model, prompts[:1], 10, cache_salt="other")
    assert salted.num_cached_tokens == 0


def test_live_conversation_of_8k_tokens_holds_at_most_a_sixth_of_the_blocks(engine):
    """The reply covers a whole compaction interval. The peak includes the prefill."""
    add_request(engine, 0, create_prompt(8192 - 130), 130)
    block_counts = []
    while engine.has_unfinished_requests():
        engine.step()
        block_counts.append(count_used_blocks(engine))
    assert 8192 / BLOCK_SIZE / 8 < max(block_counts) <= 8192 / BLOCK_SIZE / 6


def test_system_prompt_is_not_compacted(engine, model):
    tokenizer = ChatTokenizer.load(model.name)
    user_message = {"role": "user", "content": tiny.generate_prose(1500)}
    prompts = [
        tokenizer.encode_messages([{"role": "system", "content": tiny.generate_prose(length, 1)}, user_message])
        for length in (300, 700)
    ]
    assert all(BLOCK_SIZE < prompt.prefix_length < len(prompt.token_ids) - 300 for prompt in prompts)
    assert_matches_native_engine(engine, model, prompts, 10)


def test_prompt_logprobs_match_the_native_engine(engine, model):
    prompt = create_prompt(500)
    run_prompts(engine, [prompt], 1)
    (output,) = run_prompts(engine, [prompt], 1, prompt_logprobs=0)
    (expected,) = run_native_engine(model, get_method(engine), [prompt], 1, num_prompt_logprobs=499)
    actual_logprobs = get_logprobs(prompt.token_ids[1:], output.prompt_logprobs[1:])
    assert actual_logprobs == pytest.approx(expected.logprobs[:499], abs=LOGPROB_TOLERANCE)


def test_abort_releases_the_blocks_of_a_compacted_request(engine):
    add_request(engine, 0, create_prompt(900), 10)
    for _ in range(3):
        engine.step()
    assert count_used_blocks(engine) > 0
    engine.abort_request(["0"])
    run_prompts(engine, [create_prompt(5)], 2)
    assert count_used_blocks(engine) == 0


def test_startup_check_detects_unshifted_lengths_and_a_different_rope(start_vllm, model, monkeypatch):
    from kvcompact.vllm_plugin import worker
    from kvcompact.vllm_plugin.startup_check import check_compaction

    core = get_core(start_vllm("window"))
    wrong_shape = replace(model.shape, rope=Rope(model.rope.frequencies**1.1))
    with pytest.raises(ModelError, match="raw window has the wrong keys"):
        check_compaction(core.scheduler, core.model_executor, WindowCompactor(wrong_shape))

    class UnshiftedLengths(worker._BatchOffsets):
        def __init__(self, *args):
            super().__init__(*args)
            self._lengths = []

    monkeypatch.setattr(worker, "_BatchOffsets", UnshiftedLengths)
    with pytest.raises(ModelError, match="after a dropped span has the wrong KV"):
        check_compaction(core.scheduler, core.model_executor, WindowCompactor(model.shape))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative_config"),
        ({"num_gpu_blocks_override": 20}, "after compaction"),
    ],
)
def test_unsupported_settings_fail_at_startup(start_vllm, options, message):
    with pytest.raises(ConfigError, match=message):
        start_vllm("window", **options)


def test_server_with_tensor_parallelism_matches_the_native_engine(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = VLLM_OPTIONS | {"model": model.name, "host": "127.0.0.1", "port": port, "tensor_parallel_size": 2}
    options["additional_config"] = json.dumps({"kvcompact": get_plugin_options(model, "still")})
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": tiny.generate_prose(2000)}]
    (expected,) = run_native_engine(model, "still", [ChatTokenizer.load(model.name).encode_messages(messages)], 12)
    body = {"messages": messages, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    log_path = tmp_path / "server.log"
    with log_path.open("w") as log:
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags]
        server = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
    try:
        response = post_when_ready(
            server, f"http://127.0.0.1:{port}/v1/chat/completions", body | {"return_token_ids": True}
        )
    finally:
        server.terminate()
        server.wait()
    assert response, log_path.read_text()
    assert response.json()["choices"][0]["token_ids"] == expected.output_token_ids


def post_when_ready(server, url, body):
    """Return None if `server` exits or does not start in time."""
    deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            return httpx.post(url, json=body, timeout=SERVER_TIMEOUT_SECONDS, trust_env=False)
        time.sleep(1)
    return None
