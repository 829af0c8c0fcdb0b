PYTHON ?= python3
VENV ?= .venv
REPORT ?= build/gpu-report.md
MINUTES ?= 8
BIN := $(VENV)/bin
# The one that comes with the oldest torch in pyproject.toml.
OLDEST_TRITON := 3.6.0
TEST_TOOLS := hypothesis pytest pytest-xdist
# On all cores, where pip uses one. Like pip, it passes over the packages' broken sample files.
COMPILE_ALL := $(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal -p no:benchmark
PYTEST := $(BIN)/pytest $(PARALLEL)

.PHONY: demo test test-slow test-oldest test-oldest-triton arm-check lint docs benchmark sweep install-check gpu-check

demo: $(VENV)/installed
	$(BIN)/mlfast demo --out plots

test: $(VENV)/installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed
	$(PYTEST) -m slow

# With the oldest version of each dependency, in an environment of its own.
test-oldest: $(VENV)/oldest/installed
	$(VENV)/oldest/bin/pytest $(PARALLEL) tests/ops tests/graph tests/storage $(ARGS)

# Emulation is slow: `make arm-check ARGS="-k eigh"` runs a part.
arm-check:
	.ci/arm -m kernel tests/kernels tests/ops $(ARGS)

test-oldest-triton: $(VENV)/triton-$(OLDEST_TRITON)
	PYTHONPATH="$(abspath $<)" $(PYTEST) tests/gpu/triton/test_compilation.py -k test_any

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed
	$(BIN)/python docs/build_api.py > docs/api.md

# `make benchmark ONLY=eigh` measures some tables again and leaves the others.
# The two variables would hold NumPy's BLAS, a peer, to an older instruction set.
benchmark: $(VENV)/installed
	mkdir -p build
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/pytest benchmarks --ignore benchmarks/gpu --benchmark-quiet --benchmark-json build/benchmarks.json -k "$(ONLY)"
	$(BIN)/python -m benchmarks.report build/benchmarks.json docs

sweep: $(VENV)/installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.sweep $(ARGS)

install-check:
	.ci/install

# Installs and downloads nothing: it builds with, and runs on, the packages that $(PYTHON) has.
gpu-check:
	$(PYTHON) .ci/gpu_check.py --report "$(REPORT)" --minutes $(MINUTES)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(wildcard csrc/* csrc/*/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	$(COMPILE_ALL)
	touch $@

$(VENV)/oldest/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PYTHON) .ci/oldest.py > $(@D)/versions.txt
	CMAKE_ARGS=-DMLFAST_CUDA=OFF $(@D)/bin/pip install --quiet --requirement $(@D)/versions.txt --editable . $(TEST_TOOLS)
	touch $@

$(VENV)/triton-%: | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==$*
