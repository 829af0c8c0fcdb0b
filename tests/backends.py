"""Helpers that prove which code ran, and under what conditions."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

import mlfast
from mlfast.kernels.cpu import threads

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def launches():
    """Yields a list that collects the name of every kernel launched."""
    names, run = [], threads.Job.run

    def spy(job, addresses):
        names.append(job.kernel.__name__)
        run(job, addresses)

    with mock.patch.object(threads.Job, "run", spy):
        yield names


@contextlib.contextmanager
def on_backend(name):
    with mlfast.use_backend(name), launches() as names:
        yield names
    assert bool(names) == (name != "reference"), f"on {name}, these kernels ran: {names}"


@contextlib.contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(*arguments, cwd=ROOT, **environment):
    """Run a fresh interpreter, and return what it printed."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST")}
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=inherited
        | {"OMP_NUM_THREADS": "1"}
        | {key: str(value) for key, value in environment.items()},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout
