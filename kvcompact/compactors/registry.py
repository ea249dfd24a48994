"""Maps a method name or `file.py:Class` to its compactor class, and loads the trained weights."""

import reprlib
import shlex
from pathlib import Path

import torch

from kvcompact.compactors.base import Compactor
from kvcompact.compactors.checkpoint import Checkpoint, TargetModel, find_installed_checkpoint, load_checkpoint
from kvcompact.compactors.latent import LatentCompactor
from kvcompact.compactors.match import MatchCompactor
from kvcompact.compactors.quantized import Int4Compactor, Int8Compactor
from kvcompact.compactors.snapkv import SnapKVCompactor
from kvcompact.compactors.still import StillCompactor
from kvcompact.compactors.window import WindowCompactor
from kvcompact.errors import CompactorError, ConfigError, format_option
from kvcompact.plugins import find_source_file, get_short_name, is_plugin, load_plugin
from kvcompact.settings import DEFAULT_TRAINED_TASK_KINDS, UNCOMPACTED_KV_METHODS, validate_kv_method

BUILT_IN_COMPACTORS: dict[str, type[Compactor]] = {
    "still": StillCompactor,
    "latent": LatentCompactor,
    "match": MatchCompactor,
    "window": WindowCompactor,
    "snapkv": SnapKVCompactor,
    "int8": Int8Compactor,
    "int4": Int4Compactor,
}


def get_compactor_class(method: str) -> type[Compactor]:
    """Return the class of a built-in `method` or of a `file.py:Class` plug-in, without loading any weights."""
    if is_plugin(validate_kv_method(method)):
        return load_plugin(method, Compactor)
    if method not in BUILT_IN_COMPACTORS:
        raise ConfigError(f"{format_option('kv', method)} has no compactor")
    return BUILT_IN_COMPACTORS[method]


def get_method_name(compactor_class: object) -> str:
    """Return the name by which the CLI would select `compactor_class`, which also selects its installed weights."""
    if not (isinstance(compactor_class, type) and issubclass(compactor_class, Compactor)):
        expected = "a method's name or a subclass of kvcompact.compactors.Compactor"
        raise ConfigError(f"{format_option('kv')} must be {expected}, not {reprlib.repr(compactor_class)}")
    for name, built_in_class in BUILT_IN_COMPACTORS.items():
        if compactor_class is built_in_class:
            return name
    return f"{find_source_file(compactor_class) or f'{compactor_class.__module__}.py'}:{compactor_class.__name__}"


def build_compactor(
    method: str, model: TargetModel, seed: int = 0, compactor_class: type[Compactor] | None = None
) -> Compactor:
    """Return an untrained compactor with parameters from `seed`. `compactor_class` replaces the class of `method`."""
    compactor_class = compactor_class or get_compactor_class(method)
    with torch.random.fork_rng(devices=[]):  # This preserves the caller's RNG state.
        torch.default_generator.manual_seed(seed)
        return compactor_class(model.shape).to(model.device)


def is_trainable(compactor: Compactor) -> bool:
    return next(compactor.parameters(), None) is not None


def read_checkpoint(method: str, model: TargetModel, path: Path | None) -> Checkpoint:
    """Read the checkpoint at `path`, or the installed checkpoint of `method` if `path` is None."""
    short_name = get_short_name(method)
    path = path or find_installed_checkpoint(short_name, model)
    if not path:
        hint = format_training_hint(method, model)
        if model.backend == "native":  # The external engines cannot supply the reference queries that `match` needs.
            hint += f", or pass {format_option('kv', 'match')}, which needs no training"
        raise CompactorError(
            f"no {method} compactor for the weights of {model.name} (fingerprint {model.fingerprint[:16]}): {hint}"
        )
    checkpoint = load_checkpoint(path, model)
    if checkpoint.method != short_name:
        raise CompactorError(f"{path} holds weights for {checkpoint.method}, not for {short_name}")
    return checkpoint


def load_weights(compactor: Compactor, weights: dict[str, torch.Tensor], method: str, model: TargetModel) -> None:
    try:
        compactor.load_state_dict(weights)
    except RuntimeError:
        raise CompactorError(
            f"the saved tensors' names or shapes differ from the current parameters of {method}: "
            f"{format_training_hint(method, model)}"
        ) from None


def load_compactor(
    method: str,
    model: TargetModel,
    path: Path | None = None,
    uniform: bool = False,
    compactor_class: type[Compactor] | None = None,
) -> Compactor | None:
    """Return the compactor in evaluation mode, or None if `method` is `none`. `path` overrides installed weights."""
    if method in UNCOMPACTED_KV_METHODS:
        return None
    compactor = build_compactor(method, model, compactor_class=compactor_class)
    if is_trainable(compactor):
        checkpoint = read_checkpoint(method, model, path)
        compactor.uniform = uniform and compactor.trains_uniform
        if compactor.uniform and not checkpoint.uniform:
            training_hint = format_training_hint(method, model, uniform=True)
            raise CompactorError(f"the {method} compactor has no weights for a uniform cache: {training_hint}")
        compactor.minimize_position_scale = checkpoint.training.get("auto", {}).get("sparing", False)
        compactor.trained_task_kinds = checkpoint.training.get("task_kinds", DEFAULT_TRAINED_TASK_KINDS)
        load_weights(compactor, checkpoint.uniform if compactor.uniform else checkpoint.weights, method, model)
    return compactor.requires_grad_(False).eval()


def format_training_hint(method: str, model: TargetModel, uniform: bool = False) -> str:
    """Return the part of an error message that gives the command to train `method` for `model`."""
    flags = [] if method == "still" else ["--kv", method]
    if uniform:
        flags.append("--uniform")
    if Path(model.name).is_file():  # A GGUF file cannot be trained on.
        return f"run `{shlex.join(['kvcompact', 'train', 'MODEL', *flags])}` on its base model"
    return f"run `{shlex.join(['kvcompact', 'train', model.name, *flags])}`"
