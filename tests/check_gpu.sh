#!/usr/bin/env bash
# Runs the checks that need a Hopper GPU, on a library that is already built.
#
#   tests/check_gpu.sh [STEP...]    by default, all but racecheck
#
# PYTHON, WORKERS, CPP_TESTS and SANITIZER_FLAGS override the defaults. pytest takes further options
# from PYTEST_ADDOPTS, and the tests their sizes from OCTILE_TEST_SEEDS and OCTILE_TEST_CALLS.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

# racecheck is left out, since it always reports hazards that docs/testing.md explains.
default_steps=(sweeps cpp python random repeats growth memcheck synccheck)
python=${PYTHON:-.venv/bin/python}
workers=${WORKERS:-$(($(nproc) > 12 ? 12 : $(nproc)))}
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
export OCTILE_TEST_NEEDS_GPU=1 # or without one, every test would be skipped, and pass

# No signal interrupts a wait for a kernel that hangs, but a thread can end the process.
pytest=("$python" -m pytest --quiet --tb=short --timeout-method=thread)
tests=tests/python

within() { timeout --kill-after=10 "$@"; }

sanitize() {
  local tool=$1
  shift
  # Without torch's cache, each tensor is an allocation whose bounds the tool knows. API errors are
  # left out, since torch provokes some on purpose, and Octile raises its own.
  # shellcheck disable=SC2086
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 within 300 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --report-api-errors no --print-limit 20 ${SANITIZER_FLAGS:-} \
    "${pytest[@]}" -m 'cuda and sanitizer' $tests/test_each_kernel.py "$@"
}

# It needs no GPU to fail, but one to be put right.
step_sweeps() { within 300 "$python" -m tools.planner.judge tools/planner/sweeps/*; }

step_cpp() { within 300 "${CPP_TESTS:-build/tests/cpp/octile_tests}" --gtest_brief=1; }

# The two files that need the GPU to themselves have their own steps. After a kernel's fault, all
# of a worker's later tests fail too, and would bury the first.
step_python() {
  within 1800 "${pytest[@]}" -n "$workers" --maxfail=20 --ignore=$tests/test_{repeats,growth}.py
}

step_random() {
  OCTILE_TEST_SEEDS=${OCTILE_TEST_SEEDS:-0-19999} within 900 "${pytest[@]}" -n "$workers" \
    --timeout=60 --max-worker-restart=3 --maxfail=20 -m cuda \
    $tests/test_random.py::test_between_guards
}

step_repeats() { within 300 "${pytest[@]}" --timeout=60 $tests/test_repeats.py; }

step_growth() {
  OCTILE_TEST_CALLS=${OCTILE_TEST_CALLS:-1000000} within 600 "${pytest[@]}" -m cuda \
    $tests/test_growth.py
}

step_memcheck() {
  OCTILE_TEST_SEEDS=0-199 SANITIZER_FLAGS="--padding 256 ${SANITIZER_FLAGS:-}" \
    sanitize memcheck -m cuda $tests/test_random.py::test_in_separate_allocations
}

step_synccheck() { sanitize synccheck; }

step_racecheck() { sanitize racecheck; }

steps=("${@:-${default_steps[@]}}")
for step in "${steps[@]}"; do
  if ! declare -F "step_$step" >/dev/null; then
    echo "check_gpu.sh: there is no step $step; the steps are: ${default_steps[*]} racecheck" >&2
    exit 2
  fi
done

summary='' status=0
for step in "${steps[@]}"; do
  echo "== $step"
  SECONDS=0
  "step_$step"
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome='timed out' status=1 ;;
    *) outcome=FAILED status=1 ;;
  esac
  summary+="$step: $outcome after $SECONDS s"$'\n'
done
printf '== summary\n%s' "$summary"
exit $status
