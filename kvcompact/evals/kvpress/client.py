"""Starts the kvpress worker, and converts its results into trials."""

import pickle
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn import functional

from kvcompact.errors import ConfigError, KvcompactError
from kvcompact.evals.arms import Arm
from kvcompact.evals.encoding import EncodedQuestion, group_by_context
from kvcompact.evals.fidelity import measure_fidelity, pack_logits
from kvcompact.evals.kvpress.names import parse_press_specs
from kvcompact.evals.results import Results
from kvcompact.evals.trial import TrialResult
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS
from kvcompact.models.info import ModelInfo
from kvcompact.storage import get_data_directory, lock_directory
from kvcompact.tokenization.chat import ChatTokenizer

KVPRESS_VERSION = "0.5.5"
WORKER_PATH = Path(__file__).with_name("worker.py")


class KvpressClient:
    """The worker starts on first use, and holds its own copy of the weights until `close` is called."""

    def __init__(self, model: ModelInfo, tokenizer: ChatTokenizer, python_path: Path | None) -> None:
        """Without `python_path`, kvpress is installed into an environment in the data directory."""
        self._model = model
        self._tokenizer = tokenizer
        self._python_path = python_path
        self._process: subprocess.Popen[bytes] | None = None

    def check_press(self, arm: Arm) -> Results:
        """Raise ConfigError unless the arm's press can be created. Returns the versions of the worker's libraries."""
        if not self._model.config.is_all_global:
            raise ConfigError(f"--kv {arm.kv} needs a model with global attention in every layer")
        versions: Results = self._send_job(arm, eviction_fraction=0.5, num_sink_tokens=SINK_TOKENS, questions=[])[
            "versions"
        ]
        return versions

    def run_trial(self, arm: Arm, questions: Sequence[EncodedQuestion], with_nll: bool) -> TrialResult:
        """Like `trial.run_trial`. The press keeps as many slots as a compactor does at the arm's ratio."""
        assert isinstance(arm.ratio, float)
        trial = TrialResult([{} for _ in questions])
        for indices in group_by_context(questions):
            context = questions[indices[0]].context
            num_tokens = len(context.token_ids)
            num_sink_tokens = max(context.prefix_length, SINK_TOKENS)
            result = self._send_job(
                arm,
                eviction_fraction=max(0, 1 - num_sink_tokens / num_tokens) * (1 - 1 / arm.ratio),
                num_sink_tokens=num_sink_tokens,
                context_token_ids=context.token_ids,
                eos_token_ids=list(self._model.eos_token_ids),
                questions=[_serialize_question(questions[index], with_nll) for index in indices],
            )
            trial.prefill_s += result["prefill_s"]
            trial.ttft_s = trial.ttft_s or result["prefill_s"] + result["answers"][0]["first_token_s"]
            for index, answer in zip(indices, result["answers"], strict=True):
                trial.answers[index] = self._convert_answer(questions[index], answer) | {
                    "context_tokens": num_tokens,
                    "kv_slots": result["kv_slots"],
                    "kv_bytes": result["kv_slots"] * self._model.config.slot_bytes,
                    "host_kv_bytes": 0,
                    "peak_kv_bytes": self._model.get_uncompacted_bytes(num_tokens),
                }
        return trial

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()

    def _convert_answer(self, question: EncodedQuestion, answer: Results) -> Results:
        token_ids = answer["output_token_ids"]
        text = self._tokenizer.decode([token_id for token_id in token_ids if token_id not in self._model.eos_token_ids])
        row: Results = {"prediction": text, "output_tokens": len(token_ids)}
        logits = {name: torch.from_numpy(array) for name, array in answer["logits"].items()}
        if "answer" in logits:
            answer_ids = torch.tensor(question.answer_token_ids)
            row["answer_nll"] = float(functional.cross_entropy(logits["answer"], answer_ids, reduction="sum"))
        if question.reference and "reference" in logits:
            row |= measure_fidelity(question.reference, pack_logits(logits["reference"]))
        return row

    def _send_job(self, arm: Arm, **job: object) -> Results:
        if not self._process:
            model = self._model
            arguments = model.name, str(model.dtype).removeprefix("torch."), str(model.device)
            command: list[str | Path] = [self._python_path or _install_kvpress(), "-P", WORKER_PATH, *arguments]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(job | {"specs": parse_press_specs(arm.kv)}, self._process.stdin)
            self._process.stdin.flush()
            result: Results = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            raise KvcompactError(
                f"the worker for {arm.name} exited with status {status} after the error above"
            ) from None
        if "error" in result:
            raise ConfigError(result["error"])
        return result


def _serialize_question(question: EncodedQuestion, with_nll: bool) -> Results:
    forced_token_ids = {
        "answer": question.answer_token_ids if with_nll else None,
        "reference": question.reference.token_ids if question.reference else None,
    }
    return {
        "token_ids": question.question_token_ids,
        "max_new_tokens": question.max_new_tokens,
        "forced_token_ids": {name: token_ids for name, token_ids in forced_token_ids.items() if token_ids},
    }


def _install_kvpress() -> Path:
    """Return the interpreter of an environment with kvpress, which needs an older transformers than kvcompact does.

    The environment also sees this one's packages, so that torch is not installed again.
    """
    directory = get_data_directory() / f"kvpress-{KVPRESS_VERSION}-python{sysconfig.get_python_version()}"
    paths = sysconfig.get_paths("venv", {"base": str(directory), "platbase": str(directory)})
    python_path = Path(paths["scripts"]) / Path(sys.executable).name
    marker_path = directory / "installed-from"
    with lock_directory(directory):
        if not (marker_path.exists() and marker_path.read_text() == sys.prefix):
            print(f"Installing kvpress {KVPRESS_VERSION} into {directory}", file=sys.stderr, flush=True)
            venv.create(directory, with_pip=True)
            Path(paths["purelib"], "parent-environment.pth").write_text("\n".join(site.getsitepackages()))
            install_command = ["-m", "pip", "install", "--quiet", "--no-warn-conflicts", f"kvpress=={KVPRESS_VERSION}"]
            if subprocess.run([python_path, *install_command], check=False).returncode:
                raise ConfigError("pip cannot install kvpress: pass an interpreter that has it as --kvpress-python")
            marker_path.write_text(sys.prefix)
    return python_path
