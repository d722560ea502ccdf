# Each target sets up what it needs: tools in .venv, and one incremental CMake build in build/.
#
#   make demo            quantize, multiply, and print the error and the speed
#   make test            the C++ and Python tests (or test-cpp, test-python)
#   make test-models     the slow tests of models: two processes, and every family of transformers
#   make test-engines    the plugins, inside vLLM's and SGLang's own layers
#   make test-sanitized  the host code and the CPU back end under ASan and UBSan
#   make check-gpu       every check that needs a Hopper GPU (or only some: STEPS="random memcheck")
#   make lint            check formatting, clang-tidy, ruff and mypy
#   make format          apply the formatters
#   make wheel           build a manylinux wheel in dist/
#   make clean           remove what was built, but keep .venv

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CMAKE := "$(BIN)/cmake" -S . -G Ninja --log-level=WARNING \
	-DOCTILE_PYTHON=ON -DPython_EXECUTABLE="$(BIN)/python"
CONFIGURE := $(CMAKE) -B build
BUILD := "$(BIN)/cmake" --build build --parallel $(JOBS)

COMPILE_NOTHING := SKBUILD_WHEEL_CMAKE=false SKBUILD_EDITABLE_MODE=inplace

# Each worker has a core, so torch's own threads would only get in the way.
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n $(JOBS) --maxprocesses 8 --dist worksteal

# The engines pin another torch, so they have an environment of their own.
ENGINES := build/engines
INSTALL_FOR_ENGINES := $(COMPILE_NOTHING) "$(BIN)/python" -m uv pip install --quiet --python $(ENGINES)

CPP_FILES = $(shell find include src tests examples -regex '.*\.\(h\|cpp\|cuh\|cu\)')
CLANG_TIDY := xargs -n 1 -P $(JOBS) "$(BIN)/clang-tidy" --quiet

.PHONY: build demo test test-cpp test-python test-models test-engines test-sanitized check-gpu lint format wheel clean configure-tests
.NOTPARALLEL:

# The binding goes next to the Python sources, where the editable install finds it.
build: .venv/has-build
	$(CONFIGURE)
	$(BUILD) --target octile_python
	"$(BIN)/cmake" --install build --component python --prefix python

demo: build
	"$(BIN)/octile" demo

test: .venv/has-test test-cpp test-python

test-cpp: configure-tests
	$(BUILD)
	"$(BIN)/ctest" --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error

test-python: build .venv/has-test
	$(PYTEST)

test-models: build .venv/has-test
	$(PYTEST) -m slow
	"$(BIN)/python" tests/python/model_walk.py

test-engines: build $(ENGINES)/ready
	tests/engines/run.sh $(ENGINES)/bin/python

test-sanitized: build .venv/has-test
	$(CMAKE) -B build/sanitized -DOCTILE_TESTS=ON -DOCTILE_SANITIZE=ON \
		-DOCTILE_KERNELS_FROM="$(CURDIR)/build/liboctile.a"
	"$(BIN)/cmake" --build build/sanitized --parallel $(JOBS) --target octile_tests octile_python
	tests/check_sanitized.sh build/sanitized

check-gpu: build configure-tests .venv/has-test
	$(BUILD) --target octile_tests
	tests/check_gpu.sh $(STEPS)

lint: configure-tests .venv/has-test .venv/has-lint
	"$(BIN)/clang-format" --dry-run --Werror $(CPP_FILES)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	echo $(filter %.cpp,$(CPP_FILES)) | $(CLANG_TIDY) -p build
	echo $(filter %.cu,$(CPP_FILES)) | $(CLANG_TIDY) -p build/clang_cuda

format: .venv/has-lint
	"$(BIN)/clang-format" -i $(CPP_FILES)
	"$(BIN)/ruff" check --select I --fix
	"$(BIN)/ruff" format

wheel: | .venv/bin/python
	rm -rf build/wheel
	"$(BIN)/python" -m pip install --quiet auditwheel patchelf
	"$(BIN)/python" -m pip wheel --no-deps --wheel-dir build/wheel .
	"$(BIN)/python" -m auditwheel repair --wheel-dir dist build/wheel/*.whl

clean:
	rm -rf build dist python/octile/*.so

configure-tests: .venv/has-build
	$(CONFIGURE) -DOCTILE_TESTS=ON

.venv/bin/python:
	$(PYTHON) -m venv .venv

# Installs an extra of pyproject.toml. pip compiles nothing, so the kernels are built only once. It
# then leaves out what CMake installs, such as the file that reads OCTILE_REPLACE_DEEP_GEMM.
.venv/has-%: pyproject.toml | .venv/bin/python
	$(COMPILE_NOTHING) "$(BIN)/python" -m pip install --no-compile --editable '.[build,tools,$*]'
	cp python/octile_deep_gemm.pth .venv/lib/python*/site-packages/
	touch $@ .venv/has-build

$(ENGINES)/ready: pyproject.toml $(wildcard tests/engines/*.txt) | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet uv
	"$(BIN)/python" -m venv --clear --without-pip $(ENGINES)
	$(INSTALL_FOR_ENGINES) --editable . -r tests/engines/requirements.txt \
		--excludes tests/engines/not-needed.txt
	$(INSTALL_FOR_ENGINES) --no-deps -r tests/engines/sglang.txt
	touch $@
