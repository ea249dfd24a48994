"""Runs training from the corpus to the checkpoint, and decides whether to install the checkpoint."""

import copy
import hashlib
import math
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from kvcompact.compactors.base import Compactor, hash_tensors
from kvcompact.compactors.checkpoint import Checkpoint, get_install_path, save_checkpoint
from kvcompact.compactors.registry import build_compactor, is_trainable, load_compactor, load_weights, read_checkpoint
from kvcompact.config.compaction import get_default_span_size
from kvcompact.engine.factory import require_compactable
from kvcompact.errors import CompactorError, ConfigError, format_option
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.plugins import get_short_name
from kvcompact.settings import UNCOMPACTED_KV_METHODS, ProgressCallback
from kvcompact.storage import create_archive_directory, get_data_directory, lock_directory
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.training.corpus import Corpus
from kvcompact.training.frozen_model import FrozenModelRunner
from kvcompact.training.loop import TrainingConfig, TrainingLoop
from kvcompact.training.synthetic_corpus import generate_corpus
from kvcompact.training.validation import HELD_OUT_RATIO, Validator

# The fraction of `minutes` that a run without a corpus spends on generating one.
GENERATION_FRACTION = 0.2
# The validation timeout as a fraction of `minutes`. It is additional to the training time.
VALIDATION_FRACTION = 0.1
# The uniform weights start from the trained compactor, and get this fraction of `minutes`, or of `steps` in addition.
UNIFORM_FRACTION = 0.15


@dataclass(frozen=True)
class TrainingResult:
    checkpoint: Checkpoint
    baseline_kl: float | None  # The KL of the previously installed compactor on the same held-out spans.
    installed_path: Path | None  # None if the previously installed compactor was not replaced.


class _TrainedPhase(NamedTuple):
    compactor: Compactor
    metadata: dict[str, object]


def train_compactor(
    model: TransformersModel,
    tokenizer: ChatTokenizer,
    corpus: Corpus | None,
    config: TrainingConfig,
    progress: ProgressCallback,
) -> TrainingResult | None:
    """Train on `corpus`, or on generated text if it is None, and install the result if it beats the installed one.

    A killed run resumes from its last saved state if the model, method, data and seed are the same.
    In a distributed run, every process but the main one returns None.
    """
    require_compactable(model)
    distributed_state = PartialState(cpu=model.device.type == "cpu")
    compactor, initial_checkpoint = _create_initial_compactor(model, config)
    data_digest = corpus.compute_digest() if corpus else "generated"
    span_size = get_default_span_size(model.config.max_position_embeddings)
    run_key = f"{model.fingerprint} {compactor.identity} {data_digest} {config.seed} {config.uniform}"
    state_directory = get_data_directory() / "training" / hashlib.sha256(run_key.encode()).hexdigest()[:16]
    with lock_directory(state_directory) if distributed_state.is_main_process else nullcontext():
        minutes = config.minutes * (1 if corpus else 1 - GENERATION_FRACTION)
        if not corpus and distributed_state.is_main_process:
            max_seconds = 60 * config.minutes * GENERATION_FRACTION
            max_tokens = (config.steps or math.inf) * span_size * GENERATION_FRACTION
            corpus = generate_corpus(model, tokenizer, state_directory, max_seconds, max_tokens, config.seed, progress)
        training_corpus, held_out_corpus = broadcast_object_list([corpus])[0].split_held_out()
        runner = FrozenModelRunner(model, tokenizer.encode_context("").token_ids)

        def run_phase(compactor: Compactor, steps: int | None, time_fraction: float, file_name: str) -> _TrainedPhase:
            phase_config = replace(config, steps=steps, minutes=minutes * time_fraction)
            loop = TrainingLoop(compactor, phase_config, state_directory / file_name, distributed_state)
            loop.run_steps(runner, tokenizer, training_corpus, span_size, progress)
            metadata = {
                "steps": loop.num_steps,
                "seconds": round(loop.elapsed_seconds),
                "seed": config.seed,
                "data": data_digest,
                "processes": distributed_state.num_processes,
                "continued": bool(initial_checkpoint),
            }
            return _TrainedPhase(compactor, metadata)

        uniform_fraction = UNIFORM_FRACTION if compactor.trains_uniform and not config.uniform else 0
        phases = [run_phase(compactor, config.steps, 1 - uniform_fraction, "state.pt")]
        if uniform_fraction:
            uniform_compactor = copy.deepcopy(compactor)
            uniform_compactor.uniform = True
            uniform_steps = config.steps and math.ceil(uniform_fraction * config.steps)
            phases.append(run_phase(uniform_compactor, uniform_steps, uniform_fraction, "uniform.pt"))
        if not distributed_state.is_main_process:
            return None
        timeout_seconds = 60 * config.minutes * VALIDATION_FRACTION
        validator = Validator(runner, tokenizer, held_out_corpus, span_size, timeout_seconds, progress)
        result = _validate_and_install(phases, initial_checkpoint, model, config.method, validator)
    shutil.rmtree(state_directory)
    return result


def _create_initial_compactor(model: TransformersModel, config: TrainingConfig) -> tuple[Compactor, Checkpoint | None]:
    """Return the compactor to train, and the checkpoint from which its weights were loaded, if any."""
    method_option = format_option("kv", config.method)
    if config.method in UNCOMPACTED_KV_METHODS or not is_trainable(
        compactor := build_compactor(config.method, model, config.seed)
    ):
        raise ConfigError(f"{method_option} has no parameters to train")
    if compactor.wants_queries:
        raise ConfigError(f"{method_option} sets wants_queries, but training does not compute reference queries")
    if config.uniform and not compactor.trains_uniform:
        raise ConfigError(f"{method_option} has no uniform mode to train with {format_option('uniform', True)}")
    compactor.uniform = config.uniform
    if not (config.initial_checkpoint or config.uniform):
        return compactor, None
    checkpoint = read_checkpoint(config.method, model, config.initial_checkpoint)
    weights = checkpoint.uniform if config.uniform and checkpoint.uniform else checkpoint.weights
    load_weights(compactor, weights, config.method, model)
    return compactor, checkpoint


def _load_installed_compactor(method: str, model: TransformersModel, uniform: bool) -> Compactor | None:
    try:
        return load_compactor(method, model, uniform=uniform)
    except CompactorError:  # No file is installed, or it is corrupt and this run replaces it.
        return None


def _validate_and_install(
    phases: list[_TrainedPhase],
    initial_checkpoint: Checkpoint | None,
    model: TransformersModel,
    method: str,
    validator: Validator,
) -> TrainingResult:
    """Build the checkpoint, and install it if `phases[0]` has a lower held-out KL than the installed compactor."""
    compactor, metadata = phases[0]
    short_name = get_short_name(method)
    baseline = _load_installed_compactor(method, model, compactor.uniform)
    kls = validator.measure_kl([phase.compactor for phase in phases] + ([baseline] if baseline else []))
    baseline_kl = kls.pop() if baseline else None
    if compactor.uniform and initial_checkpoint:
        checkpoint = initial_checkpoint
        # The non-uniform weights were not evaluated, so they must not replace different installed weights.
        installed = _load_installed_compactor(method, model, uniform=False)
        can_replace = not installed or hash_tensors(installed.state_dict()) == hash_tensors(checkpoint.weights)
    else:
        metadata = metadata | {"held_out_ratio": HELD_OUT_RATIO}
        if compactor.adaptive:
            metadata["auto"] = validator.calibrate_compactor(compactor)
        checkpoint = Checkpoint(short_name, compactor.state_dict(), model.name, model.fingerprint, kls[0], metadata)
        # An uncalibrated compactor does not replace a calibrated one, which `--ratio auto` needs.
        can_replace = not baseline or compactor.calibrated >= baseline.calibrated
    checkpoint = replace(checkpoint, model=model.name, fingerprint=model.fingerprint, lineage=model.lineage)
    last_phase = phases[-1]
    if last_phase.compactor.uniform:
        training_metadata = checkpoint.training | {"uniform": last_phase.metadata | {"held_out_kl": kls[-1]}}
        checkpoint = replace(checkpoint, uniform=last_phase.compactor.state_dict(), training=training_metadata)
    is_improvement = baseline_kl is None or kls[0] < baseline_kl
    if not (can_replace and is_improvement):
        return TrainingResult(checkpoint, baseline_kl, installed_path=None)
    install_path = get_install_path(short_name, model.fingerprint)
    if install_path.exists():
        shutil.copy2(install_path, create_archive_directory(install_path))
    save_checkpoint(install_path, checkpoint)
    return TrainingResult(checkpoint, baseline_kl, install_path)
