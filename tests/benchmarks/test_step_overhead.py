import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "step_overhead.py"


def test_decode_step_reads_once_and_uploads_less_than_a_page_table():
    flags = ["--lengths", "4096", "--temperatures", "1", "--requests", "16", "--steps", "4", "--layers", "8"]
    process = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    full, offload = map(json.loads, process.stdout.splitlines())
    assert (full["host_reads"], offload["host_reads"]) == (1, 1)
    # On average, one of the 16 requests gets a new page in each step.
    table_bytes = 8 * 8 * 4096 // 16 * 4
    assert 0 < full["uploaded_bytes"] < table_bytes / 4
    assert 0 < full["launches"] < 60
