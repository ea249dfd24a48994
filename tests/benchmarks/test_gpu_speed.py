import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_speed.py"


def test_json_output_has_engine_and_baseline_metrics_per_method_and_length(tmp_path):
    output_path = tmp_path / "speed.json"
    flags = ["--toy", "--tokens", "200,9k", "--window", "32", "--kv-memory", "5MiB", "--repeat", "1"]
    flags += ["--host-memory", "10MiB"]
    process = subprocess.run([sys.executable, SCRIPT, *flags, "--json", output_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    rows = json.loads(output_path.read_text())
    expected = [(method, length) for method in ("still", "offload", "none") for length in (200, 9000)]
    assert [(row["kv"], row["tokens"]) for row in rows] == expected
    for name in ("ttft_s", "baseline_ttft_s", "decode_tokens_per_s", "baseline_decode_tokens_per_s"):
        assert all(row[name] > 0 for row in rows)
    assert [row["fetched_tokens"] for row in rows[:3]] == [None, None, 0]
    assert 476 / 2 < rows[3]["fetched_tokens"] < 476 * 2
    assert rows[0]["baseline_sequences"] > rows[1]["baseline_sequences"] >= 1
