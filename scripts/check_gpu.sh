#!/usr/bin/env bash
# Checks and times everything that needs a GPU, from a checkout and with no download. Needs pytest-xdist.
#
#   scripts/check_gpu.sh [OUTPUT_DIRECTORY [PYTEST_ARGUMENT...]]
set -uo pipefail
cd "$(dirname "$0")/.."
output_directory=${1:-results/gpu}
mkdir -p "$output_directory"

status=0
# Compiling kernels takes most of the tests' time, so they run on many cores.
OMP_NUM_THREADS=1 python -m pytest --numprocesses auto --maxprocesses 14 -m "not real_model and not external_engine" \
    tests/{attention,retrieval,worker,engine} tests/models/test_{compile,parity}.py "${@:2}" 2>&1 |
    tee "$output_directory/tests.log" || status=1
python kernels/bench.py --json "$output_directory/kernels.json" || status=1
python benchmarks/gpu_speed.py --kv offload,still --tokens 512,64k --repeat 1 --json "$output_directory/speed.json" || status=1
exit "$status"
