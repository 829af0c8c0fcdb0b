PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/installed
	$(BIN)/mlfast demo --out plots

test: $(VENV)/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -p no:benchmark

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# `make benchmark ONLY=eigh` measures some tables again and leaves the others.
# The two variables would hold NumPy's BLAS, a peer, to an older instruction set.
benchmark: $(VENV)/installed
	mkdir -p build
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/pytest benchmarks --benchmark-quiet --benchmark-json build/benchmarks.json -k "$(ONLY)"
	$(BIN)/python -m benchmarks.report build/benchmarks.json docs

$(VENV)/installed: pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
