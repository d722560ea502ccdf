#!/usr/bin/env bash
# Runs the C++ tests, and the Python tests that reach the most native code, on a build that was
# configured with OCTILE_SANITIZE.
#
#   tests/check_sanitized.sh BUILD_FOLDER
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
export CUDA_VISIBLE_DEVICES='' UBSAN_OPTIONS=print_stacktrace=1

"$build/tests/cpp/octile_tests" --gtest_brief=1 --gtest_filter='-*/gpu'

# A copy of the package takes the sanitized binding. With -S, Python cannot find the other one.
rm -rf "$build/package"
mkdir "$build/package"
cp -r python/octile "$build/package"
cp "$build/liboctile_python.so" "$build/package/octile"
PYTHONPATH=$build/package:$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
# ASan must be loaded first, and the C++ runtime with it, or no exception can be thrown.
preload="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)"

# Python never frees everything, and pytest would swallow a report that it had captured. The
# tests of limits need an impossible allocation to fail, and not to end the process.
tests=tests/python
PYTHONPATH=$PYTHONPATH LD_PRELOAD=$preload ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
  "$python" -S -m pytest --quiet --capture=sys -m 'not cuda' \
  $tests/test_random.py::test_in_separate_allocations $tests/test_{each_kernel,errors,limits}.py
