"""Time kvcompact, vLLM, llama.cpp and transformers sequentially, on the same model, dtype and prompts.

`scripts/engines.sh` installs the other engines. Their context limit is overridden beyond the model's trained window,
which is valid for timing only. No engine decodes speculatively, because replies to generated prose repeat themselves.
"""

import argparse
import json
import os
import queue
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import IO, Any, NamedTuple

import httpx
import psutil
from peer_worker import (
    ENGINE_LOADERS,
    OUTPUT_TOKENS,
    RESULT_PREFIX,
    SECOND_TURN_TOKENS,
    Measurements,
    Prompts,
    measure_round,
)
from transformers import AutoConfig, AutoTokenizer

from kvcompact.config.offload import MAX_RESIDENT_LENGTH
from kvcompact.evals.filler import generate_filler_text
from kvcompact.models.hf_config import derive_model_config
from kvcompact.settings import DEFAULT_MODEL, parse_token_count


class MetricColumn(NamedTuple):
    title: str
    divisor: int = 1
    higher_is_better: bool = False


KVCOMPACT = "kvcompact"
PEER_NAMES = [name for name in ENGINE_LOADERS if name != KVCOMPACT]
# This is long enough to be offloaded, so that no timed round loads the retrieval kernels.
WARM_UP_TOKENS = MAX_RESIDENT_LENGTH + 256
KVCOMPACT_OPTIONS = ("dtype", "max_context", "kv_memory", "kv", "window", "ratio")
WORKER_PATH = Path(__file__).with_name("peer_worker.py")
ENVIRONMENT_DIRECTORY_NAMES = {"vllm": "vllm", "llama.cpp": "llama-cpp"}
# These variables restrict vLLM to loopback, disable its usage reporting, and let it use every core.
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
COLUMNS = {
    "cold_s": MetricColumn("cold TTFT, s"),
    "next_s": MetricColumn("next TTFT, s"),
    "decode": MetricColumn("tokens/s", higher_is_better=True),
    "kv_bytes": MetricColumn("KV, MiB", 2**20),
    "process_bytes": MetricColumn("process, MiB", 2**20),
}


@contextmanager
def run_monitored_process(
    command: list[str], num_threads: int, log_file: IO[str], peak_memory: Measurements
) -> Iterator[subprocess.Popen[str]]:
    """Run `command`, and record the peak resident memory of its process tree in `peak_memory["process_bytes"]`."""
    with tempfile.TemporaryDirectory() as data_directory:
        environment = os.environ | VLLM_ENVIRONMENT
        environment |= {"OMP_NUM_THREADS": str(num_threads), "KVCOMPACT_HOME": data_directory, "KVCOMPACT_STORE": ""}
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log_file, stderr=log_file, env=environment, text=True
        )
        root_process = psutil.Process(process.pid)

        def list_process_tree() -> list[psutil.Process]:
            return [*root_process.children(recursive=True), root_process]

        def sample_memory() -> None:
            while process.poll() is None:
                with suppress(psutil.Error):
                    resident_bytes = sum(member.memory_info().rss for member in list_process_tree())
                    peak_memory["process_bytes"] = max(resident_bytes, peak_memory.get("process_bytes", 0))
                time.sleep(0.5)

        threading.Thread(target=sample_memory, daemon=True).start()
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                for member in list_process_tree():
                    member.kill()


def measure_python_api(
    python: str, job: dict[str, Any], log_file: IO[str], peak_memory: Measurements
) -> list[Measurements]:
    with run_monitored_process([python, str(WORKER_PATH)], job["threads"], log_file, peak_memory) as process:
        process.communicate(json.dumps(job))
    log_file.seek(0)
    return [json.loads(line.partition(RESULT_PREFIX)[2]) for line in log_file if RESULT_PREFIX in line]


def build_server_arguments(job: dict[str, Any], port: int) -> list[str]:
    max_context = job["max_context"]
    flags: dict[str, Any] = {"host": "127.0.0.1", "port": port, "model": job["model"]}
    if job["engine"] == KVCOMPACT:
        arguments = ["-m", "kvcompact", "serve", "--no-speculation"]
        for name, value in job["options"].items():
            arguments += [f"--{name.replace('_', '-')}", str(value)]
    elif job["engine"] == "vllm":
        arguments = ["-m", "vllm.entrypoints.openai.api_server"]
        if job["vllm_eager"]:
            arguments.append("--enforce-eager")
        flags |= {"dtype": job["dtype"], "max-model-len": max_context, "kv-cache-memory-bytes": job["kv_memory"]}
        flags["hf-overrides"] = json.dumps({"max_position_embeddings": max_context})
    else:
        arguments = ["-m", "llama_cpp.server"]
        flags |= {"model": job["gguf"], "n_ctx": max_context, "n_gpu_layers": -1}
        flags |= {"flash_attn": True, "logits_all": False, "interrupt_requests": False}
        flags |= {"n_threads": job["threads"], "n_threads_batch": job["threads"]}
    for name, value in flags.items():
        arguments += [f"--{name}", str(value)]
    return arguments


def measure_http_api(
    python: str, job: dict[str, Any], log_file: IO[str], peak_memory: Measurements
) -> list[Measurements]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=None, trust_env=False)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])

    def generate_tokens(prompts: Prompts, max_tokens: int) -> Iterator[int]:
        # A prompt's index is queued for each of its tokens, and None at the end of each stream.
        token_queue: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        body = {"model": job["model"], "max_tokens": max_tokens, "temperature": 0, "stream": True, "ignore_eos": True}

        def stream_completion(prompt_index: int) -> None:
            token_ids = prompts[prompt_index]
            # llama-cpp-python's server accepts only text prompts.
            prompt = tokenizer.decode(token_ids) if job["engine"] == "llama.cpp" else token_ids
            try:
                with client.stream("POST", "/completions", json=body | {"prompt": prompt}) as response:
                    events = (line for line in response.raise_for_status().iter_lines() if line.startswith("data: {"))
                    for event_index, _ in enumerate(events):
                        if event_index < max_tokens:
                            token_queue.put(prompt_index)
            finally:
                token_queue.put(None)

        with ThreadPoolExecutor(len(prompts)) as executor:
            futures = [executor.submit(stream_completion, index) for index in range(len(prompts))]
            for _ in prompts:
                yield from iter(token_queue.get, None)
            for future in futures:
                future.result()

    command = [python, *build_server_arguments(job, port)]
    with run_monitored_process(command, job["threads"], log_file, peak_memory) as process:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                client.get("/models")
                return [measure_round(generate_tokens, prompts) for prompts in job["rounds"]]
            time.sleep(0.2)
    return []


def generate_rounds(options: argparse.Namespace, num_tokens: int, num_conversations: int) -> list[Prompts]:
    """Return the prompts of a short warm-up round, followed by those of the timed rounds."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rng = random.Random(options.seed)

    def generate_prompt(length: int) -> list[int]:
        text = f"{rng.getrandbits(32)} {generate_filler_text(rng, 6 * length + 400)}"
        return list(tokenizer.encode(text, verbose=False)[: length + SECOND_TURN_TOKENS])

    round_lengths = [min(num_tokens, WARM_UP_TOKENS), *[num_tokens] * options.rounds]
    return [[generate_prompt(length) for _ in range(num_conversations)] for length in round_lengths]


def measure_engines(
    options: argparse.Namespace, interface: str, num_tokens: int, num_conversations: int
) -> dict[str, list[Measurements]]:
    """Return each engine's measurements for each timed round of one workload."""
    config = derive_model_config(AutoConfig.from_pretrained(options.model), options.model)
    final_length = num_tokens + SECOND_TURN_TOKENS + OUTPUT_TOKENS
    slot_bytes = 2 * config.head_dim * (4 if options.dtype == "float32" else 2)
    uncompacted_bytes = num_conversations * config.get_uncompacted_slots(final_length) * slot_bytes
    round_prompts = generate_rounds(options, num_tokens, num_conversations)
    job = {name: getattr(options, name) for name in ("model", "dtype", "threads", "vllm_eager")} | {
        "rounds": round_prompts,
        "conversations": num_conversations,
        "max_context": final_length + 16,
        "kv_memory": int(1.1 * uncompacted_bytes) + 2**26,
        "gguf": str(options.gguf or options.engines / "model.gguf"),
    }
    all_options = vars(options) | job
    job["options"] = {name: all_options[name] for name in KVCOMPACT_OPTIONS if all_options[name] is not None}
    measure_api = measure_http_api if interface == "http" else measure_python_api
    results = {}
    for engine in (KVCOMPACT, *options.peers):
        if interface == "http" and engine == "transformers":
            continue
        directory_name = ENVIRONMENT_DIRECTORY_NAMES.get(engine)
        python = str(options.engines / directory_name / "bin/python") if directory_name else sys.executable
        peak_memory: Measurements = {}
        with tempfile.TemporaryFile("w+") as log_file:
            rounds = measure_api(python, job | {"engine": engine}, log_file, peak_memory)
            if len(rounds) < len(round_prompts):
                log_file.seek(0)
                raise SystemExit(f"{engine} failed:\n{log_file.read()[-3000:]}")
        defaults: Measurements = {} if engine == KVCOMPACT else {"kv_bytes": uncompacted_bytes}
        results[engine] = [defaults | measurements | peak_memory for measurements in rounds[1:]]
    return results


def format_cell(results: dict[str, list[Measurements]], engine: str, metric: str) -> str:
    """Format the median of `metric`. For a peer, append the median and range of kvcompact's advantage per round."""
    if metric not in results[engine][0]:
        return ""
    column = COLUMNS[metric]
    values = [measurements[metric] for measurements in results[engine]]
    text = f"{statistics.median(values) / column.divisor:.4g}"
    if engine == KVCOMPACT or metric not in results[KVCOMPACT][0]:
        return text
    exponent = 1 if column.higher_is_better else -1
    ratios = [
        (kvcompact_round[metric] / peer_value) ** exponent
        for kvcompact_round, peer_value in zip(results[KVCOMPACT], values, strict=True)
    ]
    ratio_range = f" ({min(ratios):.2f}-{max(ratios):.2f})" if min(ratios) < max(ratios) else ""
    return f"{text}: {statistics.median(ratios):.2f}x{ratio_range}"


def print_results(results: dict[str, list[Measurements]]) -> None:
    print(f"{'':14}" + "".join(f"{column.title:28}" for column in COLUMNS.values()))
    for engine in results:
        print(f"{engine:14}" + "".join(f"{format_cell(results, engine, metric):28}" for metric in COLUMNS), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--engines", type=Path, default=Path(".engines"), help="the directory of scripts/engines.sh")
    parser.add_argument("--gguf", type=Path, help="the same model in the same dtype (default: model.gguf in --engines)")
    parser.add_argument("--peers", nargs="*", default=PEER_NAMES, choices=PEER_NAMES)
    parser.add_argument("--lengths", type=parse_token_count, nargs="+", default=[512, 8000, 32_000])
    parser.add_argument("--conversations", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--interfaces", nargs="+", default=["python", "http"], choices=["python", "http"])
    parser.add_argument("--kv", default="offload", help="kvcompact's method, which the next two options configure")
    parser.add_argument("--ratio", type=float)
    parser.add_argument("--window", type=parse_token_count)
    parser.add_argument("--vllm-eager", action="store_true", help="disable vLLM's model compilation")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for interface, num_tokens, num_conversations in product(options.interfaces, options.lengths, options.conversations):
        print(f"\n{num_conversations} x {num_tokens:,} tokens through {interface}, {options.rounds} rounds", flush=True)
        print_results(measure_engines(options, interface, num_tokens, num_conversations))


if __name__ == "__main__":
    main()
