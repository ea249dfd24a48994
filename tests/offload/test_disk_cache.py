"""Tests a disk cache directory that several processes share."""

import subprocess
import sys

from kvcompact.offload.disk_cache import DiskCache

CAPACITY_BYTES = 3_000_000
WRITER_PROGRAM = """
import itertools
import sys
from pathlib import Path
from kvcompact.offload.disk_cache import DiskCache
disk_cache = DiskCache(Path(sys.argv[1]), int(sys.argv[2]))
for index in itertools.count():
    disk_cache.claim_blocks("writer", 0, [f"group/variant/{index % 40}"])
    disk_cache.write_file(f"group/variant/{index % 40}", bytes([index % 40]) * 100_000)
    if index == 100:
        print(flush=True)
"""


def test_killed_concurrent_writers_leave_only_complete_files(tmp_path):
    command = [sys.executable, "-c", WRITER_PROGRAM, tmp_path, str(CAPACITY_BYTES)]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        assert [writer.stdout.readline() for writer in writers] == [b"\n", b"\n"]
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    (tmp_path / "group/variant/.7.kv.0000.partial").write_bytes(b"half")
    disk_cache = DiskCache(tmp_path, CAPACITY_BYTES)
    contents = {index: content for index in range(40) if (content := disk_cache.read_file(f"group/variant/{index}"))}
    assert len(contents) > 10
    assert all(content == bytes([index]) * 100_000 for index, content in contents.items())
    assert disk_cache.num_corrupt_files == 0
    assert not list(tmp_path.rglob("*.partial"))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.kv")) <= CAPACITY_BYTES
