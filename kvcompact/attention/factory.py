"""Selects the attention backend for a page pool's device."""

from importlib.util import find_spec

from kvcompact.attention.backend import AttentionBackend, AttentionSpec
from kvcompact.attention.cpu.backend import CpuBackend
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.errors import ConfigError, format_option


def create_attention_backend(kv_tensors: KVCacheTensors, spec: AttentionSpec) -> AttentionBackend:
    if kv_tensors.keys.is_cpu:
        return CpuBackend(kv_tensors, spec)
    if find_spec("triton") is None:
        requested = format_option("device", str(kv_tensors.keys.device))
        raise ConfigError(f"{requested} needs Triton: install triton, or pass {format_option('device', 'cpu')}")
    from kvcompact.attention.cuda.backend import TritonBackend

    return TritonBackend(kv_tensors, spec)
