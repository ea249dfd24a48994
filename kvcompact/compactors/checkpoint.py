"""Compactor files: safetensors whose metadata records the format version, method, model and training run."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from kvcompact.compactors.base import Shape, hash_tensors
from kvcompact.compactors.weight_signature import WeightSignature
from kvcompact.errors import CompactorError
from kvcompact.storage import get_data_directory, write_atomically

FORMAT_VERSION = 3
UNIFORM_PREFIX = "uniform/"
BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"


class TargetModel(Protocol):
    """The members of `ModelInfo` that loading a compactor needs. `models` imports this package, not the reverse."""

    name: str
    backend: str
    device: torch.device
    lineage: WeightSignature
    quantization_tolerance: float

    @property
    def fingerprint(self) -> str: ...

    @property
    def shape(self) -> Shape: ...


@dataclass(frozen=True)
class Checkpoint:
    """The content of a compactor file. Fields other than the weights are named after their metadata keys."""

    method: str
    weights: dict[str, Tensor]
    model: str
    fingerprint: str
    held_out_kl: float
    training: dict[str, Any]
    uniform: dict[str, Tensor] = field(default_factory=dict)  # The weights for uniform budgets.
    lineage: WeightSignature | None = None


def get_install_path(method: str, fingerprint: str) -> Path:
    """Return the path at which `kvcompact train` installs the weights of `method` for the model with `fingerprint`."""
    return get_data_directory() / "compactors" / f"{method}-{fingerprint[:16]}.safetensors"


def find_installed_checkpoint(method: str, model: TargetModel) -> Path | None:
    """Return the user's checkpoint for `model`, else the bundled one, else that of a quantised model's base model."""
    install_path = get_install_path(method, model.fingerprint)
    directories = (install_path.parent, BUNDLED_WEIGHTS_DIRECTORY)
    for directory in directories:
        if (directory / install_path.name).exists():
            return directory / install_path.name
    if not model.quantization_tolerance:
        return None
    for directory in directories:
        for path in sorted(directory.glob(f"{method}-{'?' * 16}.safetensors")):
            with suppress(SafetensorError, OSError, KeyError, ValueError, TypeError), safe_open(path, "pt") as file:
                if _is_compatible(file.metadata() or {}, model):
                    return path
    return None


def _parse_weight_signature(metadata: dict[str, str]) -> WeightSignature | None:
    return WeightSignature(**json.loads(metadata["lineage"])) if "lineage" in metadata else None


def _is_compatible(metadata: dict[str, str], model: TargetModel) -> bool:
    base_signature = _parse_weight_signature(metadata) if model.quantization_tolerance else None
    if metadata["fingerprint"] == model.fingerprint:
        return True
    return base_signature is not None and model.lineage.matches_base_model(base_signature, model.quantization_tolerance)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    weights = checkpoint.weights | {UNIFORM_PREFIX + name: tensor for name, tensor in checkpoint.uniform.items()}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "method": checkpoint.method,
        "model": checkpoint.model,
        "fingerprint": checkpoint.fingerprint,
        "held_out_kl": repr(checkpoint.held_out_kl),
        "training": json.dumps(checkpoint.training),
        "sha256": hash_tensors(tensors),
    }
    if checkpoint.lineage:
        metadata["lineage"] = json.dumps(asdict(checkpoint.lineage))
    write_atomically(path, save(tensors, metadata))


def load_checkpoint(path: Path, model: TargetModel) -> Checkpoint:
    """Read `path`, and check that it is intact and was trained on the weights of `model` or of its base model."""
    fingerprint = model.fingerprint  # Computed lazily; a failure to compute it is not an error in the file.
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format_version(path, metadata)
            if not _is_compatible(metadata, model):
                raise CompactorError(
                    f"{path} was trained on other weights ({metadata['model']}, fingerprint "
                    f"{metadata['fingerprint'][:16]}) than those of {model.name} ({fingerprint[:16]}): "
                    f"run `kvcompact train {model.name}`"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return _parse_checkpoint(tensors, metadata)
    except OSError as error:
        raise CompactorError(f"cannot read the compactor {path}: {error}") from None
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise CompactorError(
            f"the compactor {path} is corrupt or truncated ({error}): run `kvcompact train {model.name}`"
        ) from None


def _check_format_version(path: Path, metadata: dict[str, str]) -> None:
    if "format_version" not in metadata:
        raise CompactorError(f"{path} is not a kvcompact compactor: its metadata has no format_version")
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise CompactorError(
            f"{path} has format version {metadata['format_version']}, and this release reads versions up to "
            f"{FORMAT_VERSION}: upgrade kvcompact"
        )


def _parse_checkpoint(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Checkpoint:
    if hash_tensors(tensors) != metadata["sha256"]:
        raise ValueError("its checksum does not match")
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(UNIFORM_PREFIX)}
    uniform_weights = {name.removeprefix(UNIFORM_PREFIX): tensors[name] for name in tensors if name not in weights}
    if metadata["format_version"] == "1":
        weights |= _create_uncalibrated_tensors(weights["own_readout"][..., 0])
    return Checkpoint(
        method=metadata["method"],
        weights=weights,
        model=metadata["model"],
        fingerprint=metadata["fingerprint"],
        held_out_kl=float(metadata["held_out_kl"]),
        training=json.loads(metadata["training"]),
        uniform=uniform_weights,
        lineage=_parse_weight_signature(metadata),
    )


def _create_uncalibrated_tensors(readout: Tensor) -> dict[str, Tensor]:
    """Return zeros for the tensors of automatic budgets, which format version 1 (always `still`) does not store."""
    return {"density_readout": 0 * readout, "threshold": readout.new_zeros(()), "dense_share": readout.new_zeros(())}
