"""How Python starts a kernel: at once, or as one job of a program that is being recorded."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.job import Job, Scratch
from mlfast.kernels.cpu.program import ABSOLUTE, BETWEEN_SIGNALS, Program, zero
from mlfast.kernels.cpu.recording import current, temporary
from mlfast.kernels.cpu.team import COUNTER_WORDS, OWN_WORDS, Team
from mlfast.kernels.cpu.view import View, address, item_bytes

_WORTH_A_MEMBER = 1 << 17  # operations in a step: a phase's end costs each member a cache miss

_is_on_one_thread = contextvars.ContextVar("is_on_one_thread", default=False)


def thread_count() -> int:
    """How many threads will share the tasks of the next launch."""
    return 1 if _is_on_one_thread.get() else torch.get_num_threads()


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """For recording launches that will all run within one task."""
    token = _is_on_one_thread.set(True)
    try:
        yield
    finally:
        _is_on_one_thread.reset(token)


def launch(kernel: Callable[..., None], *arguments: Any, tasks: int, cost: int) -> None:
    """Run `kernel(task, *arguments)` for each task in `range(tasks)`, in any order.

    Arguments are CPU tensors, `Scratch`, `Constant`s, numbers, and tuples of those. `cost` is the
    rough number of arithmetic operations in one task. The kernel is compiled on first use for
    these dtypes and ranks, and kept on disk. A thread starts on its own even share of the tasks, so
    neighbouring tasks should touch neighbouring memory.
    """
    if tasks == 0:
        return
    job = Job(kernel, arguments, tasks, cost)
    if current.recorder is not None:
        current.recorder.jobs.append(job)
        return
    job.place([(ABSOLUTE, tensor.data_ptr()) for tensor in job.tensors])
    Program([job]).run()


@jit
def _zero_line(_: int, line: View) -> None:
    zero(address(line), len(line) * item_bytes(line))


def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    """Like `temporary`, for memory that starts as zeros in each run."""
    if current.recorder is None:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    tensor = temporary(torch.empty(0, dtype=dtype, device="meta"), *shape)
    launch(_zero_line, tensor.view(-1), tasks=1, cost=tensor.numel())
    return tensor


def team_size(step_cost: int) -> int:
    """How many members it pays to have for steps of this many operations."""
    return min(torch.get_num_threads(), 1 + step_cost // _WORTH_A_MEMBER)


def launch_team(kernel: Callable[..., None], size: int, *arguments: Any) -> None:
    """Run `kernel(member, team, *arguments)` for each member. It must call `join` first."""
    counters = zeros(torch.int64, 1 + size, COUNTER_WORDS)
    team = Team(counters[0], counters[1:], Scratch(torch.int64, (OWN_WORDS,)), size)
    launch(kernel, team, *arguments, tasks=size, cost=BETWEEN_SIGNALS)
