"""Helpers that prove which code ran, and under what conditions."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

import mlfast
from mlfast.kernels.gpu import extension
from mlfast.ops.dispatch.availability import BACKENDS
from mlfast.ops.dispatch.plans import forget_plans

ROOT = Path(__file__).parents[1]
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@contextlib.contextmanager
def pretending(backend, missing=None):
    """As if this back end could serve any device, or as if this were missing for it."""
    forget_plans()
    try:
        with mock.patch.dict(BACKENDS, {backend: lambda _: missing}):
            yield
    finally:
        forget_plans()


def _launch_points(backend):
    """Each method that all launches of a back end pass through, and how it names the kernels."""
    if backend == "triton":
        from triton.runtime import interpreter, jit

        kinds = jit.JITFunction, interpreter.InterpretedFunction
        return [(kind, "run", lambda kernel: [kernel.fn.__name__]) for kind in kinds]
    if backend == "cuda":
        return [(extension, "launch", lambda name: [name])]
    from mlfast.kernels.cpu.program import Program

    return [(Program, "run", lambda program: [job.kernel.__name__ for job in program.jobs])]


@contextlib.contextmanager
def launches(backend="numba"):
    """Yields a list that collects the name of every kernel that a back end launches."""
    names = []

    def spying(launch, name_of):
        def spy(kernel, *arguments, **options):
            names.extend(name_of(kernel))
            return launch(kernel, *arguments, **options)

        return spy

    with contextlib.ExitStack() as stack:
        for owner, method, name_of in _launch_points(backend):
            spy = spying(getattr(owner, method), name_of)
            stack.enter_context(mock.patch.object(owner, method, spy))
        yield names


@contextlib.contextmanager
def on_backend(name):
    with mlfast.use_backend(name), launches(name) as names:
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
