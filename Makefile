PYTHON ?= python3
VENV ?= .venv
REPORT ?= build/gpu-report.md
MINUTES ?= 8
BIN := $(VENV)/bin
# The one that comes with the oldest torch in pyproject.toml.
OLDEST_TRITON := 3.6.0
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -p no:benchmark

.PHONY: demo test test-slow test-oldest-triton lint docs benchmark sweep install-check gpu-check

demo: $(VENV)/installed
	$(BIN)/mlfast demo --out plots

test: $(VENV)/installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed
	$(PYTEST) -m slow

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
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/triton-%: | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==$*
