"""Describes the model, hardware and library versions of a run, for the `setup` key of results.json."""

import platform
from importlib.metadata import version

import psutil
import torch

from kvcompact.evals.results import Results
from kvcompact.models.info import ModelInfo
from kvcompact.settings import get_version


def describe_machine() -> Results:
    return {
        "hardware": {
            "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
            "threads": torch.get_num_threads(),
            "memory_bytes": psutil.virtual_memory().total,
            "system": f"{platform.system()} {platform.machine()}",
        },
        "versions": {"kvcompact": get_version()}
        | {name: version(name) for name in ("torch", "transformers")}
        | {"python": platform.python_version()},
    }


def describe_setup(model: ModelInfo) -> Results:
    machine = describe_machine()
    if model.device.type == "cuda":
        gpu_properties = torch.cuda.get_device_properties(model.device)
        device = gpu_properties.name
        machine["hardware"]["gpu_memory_bytes"] = gpu_properties.total_memory
        machine["versions"] |= {"cuda": torch.version.cuda, "triton": version("triton")}
    else:
        num_threads = torch.get_num_threads()
        threads = "1 thread" if num_threads == 1 else f"{num_threads} threads"
        device = f"{machine['hardware']['cpu']} ({torch.backends.cpu.get_cpu_capability()}), {threads}"
    if model.backend != "native":
        device = f"{model.backend}, on a machine with {device}"
    dtype = str(model.dtype).removeprefix("torch.")
    return {"model": model.name, "fingerprint": model.fingerprint, "dtype": dtype, "device": device, **machine}
