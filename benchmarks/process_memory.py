"""Compare the engine's KV accounting with the resident memory that the operating system reports. Linux and CPU only.

The script prefills one long context. It compares the pool's peak usage with the resident size of the pool's tensors
(from /proc/self/pagemap) and with the growth of the process, which includes activations.
"""

import argparse
import random
import re
from mmap import PAGESIZE
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kvcompact import LLM
from kvcompact.engine.native import NativeEngine
from kvcompact.evals.filler import generate_filler_text
from kvcompact.evals.trial import warm_up
from kvcompact.settings import DEFAULT_MODEL, DEFAULT_RATIO, UNCOMPACTED_KV_METHODS, format_bytes, parse_token_count

PAGE_PRESENT_BIT = 63


def read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_resident_bytes(tensor: Tensor) -> int:
    """Count the tensor's own pages. Its mapping in /proc/self/smaps may be merged with those of the weights."""
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        pagemap.seek(tensor.data_ptr() // PAGESIZE * 8)
        entries = np.frombuffer(pagemap.read(-(-tensor.nbytes // PAGESIZE) * 8), np.uint64)
    return PAGESIZE * int(np.count_nonzero(entries >> PAGE_PRESENT_BIT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kv", default="still")
    parser.add_argument("--ratio", type=float, default=DEFAULT_RATIO)
    parser.add_argument("--tokens", type=parse_token_count, default="32k")
    options = parser.parse_args()
    compaction_options: dict[str, Any] = (
        {} if options.kv in UNCOMPACTED_KV_METHODS else {"ratio": options.ratio, "window": 0}
    )
    llm = LLM(options.model, kv=options.kv, device="cpu", **compaction_options)
    token_ids = llm.template.encode_text(generate_filler_text(random.Random(0), 6 * options.tokens))
    text = llm.template.decode(token_ids[: options.tokens])
    warm_up(llm)

    initial_resident_bytes = read_status_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    with llm.read(text) as context:
        assert isinstance(llm.engine, NativeEngine)
        runner = llm.engine.offload_runner
        pools = [llm.engine.kv_tensors, *([runner.storage.sketches] if runner else [])]
        tensors = [field for pool in pools for field in vars(pool).values() if isinstance(field, Tensor)]
        uncompacted_bytes = llm.model.get_uncompacted_bytes(context.tokens)
        sizes = {
            "full cache": uncompacted_bytes,
            "KV held, by the pool's count": context.kv_bytes,
            "KV at peak, by the pool's count": context.peak_kv_bytes,
            "pool tensors resident": sum(map(measure_resident_bytes, tensors)),
            "process growth at peak": read_status_bytes("VmHWM") - initial_resident_bytes,
        }
        if context.host_bytes:
            sizes["host copy, in a mapped file"] = context.host_bytes
    print(
        f"{context.tokens:,} tokens: prefill {context.prefill_seconds:.1f} s, "
        f"compaction {context.compact_seconds:.1f} s"
    )
    for name, num_bytes in sizes.items():
        print(f"{name:34}{format_bytes(num_bytes):>12}   1/{uncompacted_bytes / num_bytes:.1f} of the full cache")


if __name__ == "__main__":
    main()
