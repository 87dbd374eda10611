#!/usr/bin/env bash
# A million replicates, the tests that need a GPU, then the quick benchmark, which takes any arguments.
# It runs from a checkout, ends within 8 minutes, and leaves each result in $OUT or in a temporary folder.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${OUT:=$(mktemp -d)}" && cd "$OUT" || exit
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
status=0

step() { # its name, the second by which it must end, and Python's arguments
  timeout --kill-after 5 $(($2 - SECONDS)) python3 "${@:3}" 2>&1 | tee "$1.log"
  case $? in
    0) ;;
    124) echo "$1 ran out of time; what it finished is saved." | tee -a "$1.log" ;;
    *) status=1 ;;
  esac
}

step million 180 "$root/benchmarks/million.py"
JLRS_TEST_OPTIMISED=1 step tests 300 -m pytest -o addopts= -p no:cacheprovider -m gpu "$root/tests/test_devices.py"
step speed 470 "$root/benchmarks/run.py" --quick --dtype float32 "$@"
echo "The results are in $PWD."
exit $status
