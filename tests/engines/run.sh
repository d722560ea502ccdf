#!/usr/bin/env bash
# Runs each engine's tests in a process of its own, side by side. Usage: run.sh PYTHON
set -uo pipefail
cd "$(dirname "$0")/../.."
export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE # the engines take a minute to import without it

log=$(mktemp)
trap 'rm -f "$log"' EXIT
"$1" -m pytest -q tests/engines/test_{sglang,packaging}.py >"$log" 2>&1 &
"$1" -m pytest -q tests/engines/test_vllm_*.py
vllm=$?
wait $!
sglang=$?
cat "$log"
exit $((vllm || sglang))
