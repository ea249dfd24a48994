from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")
from kvcompact.kernels.cuda.tiles import save_tuned_tiles, select_tiles


def test_tuned_tiles_apply_to_their_architecture_dtype_and_head_size_only(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    tuned_key = 90, torch.bfloat16, 128
    other_keys = [(89, torch.bfloat16, 128), (90, torch.float32, 128), (90, torch.bfloat16, 64)]
    expected = [select_tiles(*key) for key in other_keys]
    tuned_tiles = [replace(tile, num_stages=7) for tile in select_tiles(*tuned_key)]
    assert save_tuned_tiles(*tuned_key, tuned_tiles).is_relative_to(tmp_path)
    assert list(select_tiles(*tuned_key)) == tuned_tiles
    assert [select_tiles(*key) for key in other_keys] == expected
