"""Hashes a model's weights. Stored compactors identify their model by this value, so it must never change."""

import hashlib
from typing import Any

import torch
from torch.nn.functional import pad

from kvcompact.models.module_tree import find_frequency_tables

CHUNK_ELEMENTS = 2**22
# A row of the checksum grid holds 1,024 int64 words, which is 4,096 16-bit weights.
ROW_WORDS = 1024
ROW_ELEMENTS = 4 * ROW_WORDS


def compute_fingerprint(module: Any) -> str:
    """Return a hash of the weights and RoPE frequencies of `module` that is independent of its device and dtype.

    `module` must be unmodified. In particular no long-RoPE table is selected yet, so one compactor serves both tables.
    """
    frequencies = next(iter(find_frequency_tables(module)), torch.zeros(0))
    # Frequencies are rounded to integer powers of about 1.01, because their last bits differ between devices.
    exponents = (frequencies.cpu().clamp_min(1e-30).log() / 0.01).round().long()
    digest = hashlib.sha256(exponents.numpy().tobytes())
    for _, weight in sorted(module.named_parameters(), key=lambda item: item[0]):
        for chunk in weight.detach().flatten().split(CHUNK_ELEMENTS):
            # Only the precision that bfloat16 and float16 have in common is hashed. The row and column sums are
            # computed on the weight's device, because hashing 16 GB on the host would take many seconds.
            words = pad(chunk.bfloat16().half(), (0, -len(chunk) % ROW_ELEMENTS)).view(torch.int64)
            grid = words.view(-1, ROW_WORDS)
            digest.update(torch.cat((grid.sum(0), grid.sum(1))).cpu().numpy().tobytes())
    return digest.hexdigest()
