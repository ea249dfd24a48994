"""The optimisation loop and its resumable state. Under `accelerate launch`, each process samples different examples."""

import io
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, reduce

from kvcompact.compactors.base import Compactor
from kvcompact.settings import ProgressCallback
from kvcompact.storage import write_atomically
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.training.corpus import Corpus
from kvcompact.training.example_sampler import ExampleSampler
from kvcompact.training.examples import ExampleGenerator
from kvcompact.training.frozen_model import FrozenModelRunner

WARMUP_STEPS = 10
# Scales the learning rate when training starts from trained weights, which the full rate would degrade at first.
FINE_TUNE_LR_SCALE = 0.4
SAVE_INTERVAL_SECONDS = 15
KL_AVERAGE_STEPS = 50


@dataclass(frozen=True)
class TrainingConfig:
    """Training stops after `steps` if it is set, and otherwise after `minutes`."""

    minutes: float = math.inf
    steps: int | None = None
    seed: int = 0
    method: str = "still"
    initial_checkpoint: Path | None = None  # The weights to fine-tune.
    uniform: bool = False  # Train only the weights for uniform budgets.


class TrainingLoop:
    def __init__(
        self, compactor: Compactor, config: TrainingConfig, state_path: Path, distributed_state: PartialState
    ) -> None:
        """If `state_path` exists, the loop resumes from the weights, optimiser state and progress in it."""
        self._compactor = compactor
        self._config = config
        self._state_path = state_path
        self._distributed_state = distributed_state
        self._optimizer = torch.optim.Adam(compactor.parameters(), betas=(0.9, 0.98))
        self.num_steps = 0
        self.elapsed_seconds = 0.0
        if state_path.exists():
            self._load_state()

    def run_steps(
        self,
        runner: FrozenModelRunner,
        tokenizer: ChatTokenizer,
        corpus: Corpus,
        span_size: int,
        progress: ProgressCallback,
    ) -> None:
        compactor = self._compactor
        config = self._config
        device = runner.model.device
        # The seed includes the step, so that a resumed run does not repeat its examples.
        rng = random.Random(f"{config.seed} {self.num_steps} {self._distributed_state.process_index}")
        sampler = ExampleSampler(compactor, runner, ExampleGenerator(corpus, tokenizer, span_size, rng), span_size, rng)
        start_time = time.monotonic() - self.elapsed_seconds
        if self.num_steps:
            progress("resuming", 1, f"from step {self.num_steps}")
        elif not (config.initial_checkpoint or compactor.uniform):
            compactor.prepare(sampler.fill_span_buffer())
            broadcast(list(compactor.state_dict().values()))

        last_save_seconds = self.elapsed_seconds
        recent_kls: deque[float] = deque(maxlen=KL_AVERAGE_STEPS)
        with torch.random.fork_rng([device] * (device.type == "cuda")), _use_matmul_precision(runner.model.dtype):
            torch.manual_seed(rng.getrandbits(63))
            while self._completed_fraction < 1:
                recent_kls.append(self._run_step(sampler))
                self.num_steps += 1
                # All processes use the main process's clock, so that they stop at the same step.
                self.elapsed_seconds = float(broadcast(torch.tensor(time.monotonic() - start_time, device=device)))
                is_save_due = self.elapsed_seconds - last_save_seconds > SAVE_INTERVAL_SECONDS
                if is_save_due or self.num_steps == 1 or self._completed_fraction >= 1:
                    self._save_state()
                    last_save_seconds = self.elapsed_seconds
                progress(
                    "uniform mode" if compactor.uniform else "training",
                    min(1, self._completed_fraction),
                    f"step {self.num_steps}, KL {statistics.fmean(recent_kls):.3f}",
                )

    @property
    def _completed_fraction(self) -> float:
        if self._config.steps:
            return self.num_steps / self._config.steps
        return self.elapsed_seconds / 60 / self._config.minutes

    def _get_learning_rate(self) -> float:
        """Return the rate of a schedule with a linear warm-up and a linear decay over the second half."""
        peak_scale = FINE_TUNE_LR_SCALE if self._config.initial_checkpoint or self._config.uniform else 1
        schedule_scale = min(1, (self.num_steps + 1) / WARMUP_STEPS, 2 * (1 - self._completed_fraction))
        return peak_scale * schedule_scale * self._compactor.learning_rate

    def _run_step(self, sampler: ExampleSampler) -> float:
        """Update the weights with the mean gradient of all processes, and return this process's KL."""
        self._optimizer.param_groups[0]["lr"] = self._get_learning_rate()
        self._optimizer.zero_grad()
        kl = sampler.compute_step_gradients()
        parameters = list(self._compactor.parameters())
        gradients = [
            (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).flatten()
            for parameter in parameters
        ]
        mean_gradient = reduce(torch.cat(gradients), "sum") / self._distributed_state.num_processes
        # A single overflow in half precision would corrupt the weights permanently, so such a step is skipped.
        if mean_gradient.isfinite().all():
            for parameter, gradient in zip(parameters, mean_gradient.split(list(map(len, gradients))), strict=True):
                parameter.grad = gradient.view_as(parameter)
            self._optimizer.step()
        return kl

    def _load_state(self) -> None:
        state = torch.load(self._state_path, map_location="cpu", weights_only=True)
        self._compactor.load_state_dict(state["network"])
        self._optimizer.load_state_dict(state["optimiser"])
        self.num_steps = state["step"]
        self.elapsed_seconds = state["seconds"]

    def _save_state(self) -> None:
        if not self._distributed_state.is_main_process:
            return
        state = {
            "network": self._compactor.state_dict(),
            "optimiser": self._optimizer.state_dict(),
            "step": self.num_steps,
            "seconds": self.elapsed_seconds,
        }
        buffer = io.BytesIO()
        torch.save(state, buffer)
        write_atomically(self._state_path, buffer.getvalue())


@contextmanager
def _use_matmul_precision(model_dtype: torch.dtype) -> Iterator[None]:
    """For a bfloat16 model, round the inputs of float32 matmuls on a CPU to bfloat16, which doubles their speed."""
    matmul_backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision = matmul_backend.fp32_precision
    matmul_backend.fp32_precision = "bf16" if model_dtype == torch.bfloat16 else previous_precision
    try:
        yield
    finally:
        matmul_backend.fp32_precision = previous_precision
