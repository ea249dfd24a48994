"""Test the location of the directory that passes KV between processes."""

from pathlib import Path

import pytest

from kvcompact import storage


@pytest.mark.parametrize(("min_free_bytes", "is_in_memory"), [(0, True), (2**62, False)])
def test_transfer_directory_uses_shared_memory_only_with_enough_free_bytes(
    tmp_path, monkeypatch, min_free_bytes, is_in_memory
):
    monkeypatch.setattr(storage, "SHARED_MEMORY_DIRECTORY", tmp_path)
    monkeypatch.setattr(storage, "MIN_SHARED_MEMORY_BYTES", min_free_bytes)
    with storage.create_transfer_directory() as directory:
        assert (Path(directory).parent == tmp_path) == is_in_memory
