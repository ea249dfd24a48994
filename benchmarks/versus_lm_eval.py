"""Compare lm-evaluation-harness's log-likelihoods through `kvcompact serve` with those of its transformers backend.

    uv venv .engines/lm-eval && uv pip install --python .engines/lm-eval "lm_eval[api]" transformers accelerate
    python benchmarks/versus_lm_eval.py .engines/lm-eval/bin/python

The exit status is 1 if a log-likelihood differs by more than --tolerance, or if an `is_greedy` flag differs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from server_process import ServerProcess
from transformers import AutoTokenizer

from kvcompact.settings import DEFAULT_MODEL

TASK_NAME = "local_choices"
QUESTIONS = {
    "Is ice cold? Answer with one word.": ["Yes.", "No.", "Yes"],
    "Is the sun a planet? Answer yes or no.": ["Yes.", "No.", "No"],
    "What is the capital of France?": ["The capital of France is Paris.", "The capital of France is Lyon.", "Paris"],
    "What is 2 + 2?": ["2 + 2 = 4", "2 + 2 = 5.", "4"],
    "Translate 'thank you' into Korean.": ["감사합니다.", "안녕하세요.", "Merci !"],
    "Reply with one emoji.": ["🙂", "🦉🦉", "No emoji."],
    "Which colour is grass?": ["Grass is green.", "Grass is blue.", "green"],
    "Say goodbye.": ["Goodbye!", "Goodbye! Have a great day!", "Hello"],
}


def write_task(model_name: str, task_directory: Path) -> None:
    """Write each question as a chat prompt, after whose answers the model tends to stop, and as plain text."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    documents = []
    for question, answers in QUESTIONS.items():
        messages = [{"role": "user", "content": question}]
        chat_prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        documents.append({"prompt": chat_prompt, "choices": [*answers, f"{answers[0]}{tokenizer.eos_token}"]})
        documents.append({"prompt": f"Question: {question}\nAnswer:", "choices": [f" {text}" for text in answers]})
    data_path = task_directory / "documents.jsonl"
    data_path.write_text("\n".join(map(json.dumps, documents)))
    task = {
        "task": TASK_NAME,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}, "cache_dir": str(task_directory / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (task_directory / "task.yaml").write_text(json.dumps(task))  # JSON is valid YAML.


def run_harness(python: Path, task_directory: Path, backend: str, model_args: str) -> dict[str, tuple[float, bool]]:
    """Return the log-likelihood and `is_greedy` of each request, keyed by its context and continuation."""
    output_directory = task_directory / backend
    command = [str(python), "-m", "lm_eval", "--model", backend, "--model_args", model_args, "--device", "cpu"]
    command += ["--tasks", str(task_directory / "task.yaml"), "--batch_size", "8"]
    subprocess.run([*command, "--log_samples", "--output_path", output_directory], check=True, stdout=sys.stderr)
    (samples_path,) = output_directory.rglob("samples_*.jsonl")
    scores = {}
    for sample in map(json.loads, samples_path.read_text(encoding="utf-8").splitlines()):
        for request, (logprob, is_greedy) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True):
            scores[request["arg_0"] + request["arg_1"]] = float(logprob), str(is_greedy) == "True"
    return scores


def count_stopping_prompts(server: ServerProcess, prompts: list[str]) -> int:
    """Count the prompts whose greedy next token is a stop token."""
    body = {"prompt": prompts, "max_tokens": 1, "temperature": 0}
    choices = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return sum(choice["finish_reason"] == "stop" for choice in choices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path, help="the interpreter of an environment that has lm_eval")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tolerance", type=float, default=1e-3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        task_directory = Path(directory_name)
        write_task(options.model, task_directory)
        expected = run_harness(options.python, task_directory, "hf", f"pretrained={options.model},dtype=float32")
        with ServerProcess(task_directory / "home", options.model, "--dtype", "float32", "--device", "cpu") as server:
            model_args = f"model={options.model},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
            actual = run_harness(options.python, task_directory, "local-completions", model_args)
            stop_count = count_stopping_prompts(server, list(expected))
    max_difference = max(abs(actual[request][0] - expected[request][0]) for request in expected)
    mismatch_count = sum(actual[request][1] != expected[request][1] for request in expected)
    print(f"{len(expected)} log-likelihoods, {stop_count} of them followed by a stop token")
    print(f"Largest difference: {max_difference:.2e}; is_greedy differs for {mismatch_count}")
    sys.exit(int(max_difference > options.tolerance or mismatch_count > 0))


if __name__ == "__main__":
    main()
