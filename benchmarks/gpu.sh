#!/usr/bin/env bash
# The tests that need a GPU, then the quick benchmark. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
JLRS_TEST_OPTIMISED=1 python -m pytest -o addopts= -m gpu tests/test_devices.py
python benchmarks/run.py --quick --dtype float32 "$@"
