name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: .ci/run

  slow-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: make test-slow

  oldest-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: make test-oldest
      - run: make test-oldest-triton

  arm:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: pip install . hypothesis pillow pytest pytest-xdist
      - run: mlfast info
      - run: pytest --numprocesses auto -m kernel tests/kernels tests/ops

  # The runners above have no nvcc, and so also show that mlfast installs without it.
  nvcc:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    env:
      CUDAFLAGS: -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error
    steps:
      - run: apt-get update && apt-get install --yes git
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: python3 -m zipfile --list dist/*.whl | grep mlfast/_cuda
