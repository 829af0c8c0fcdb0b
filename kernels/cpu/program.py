"""Runs a list of jobs on torch's thread pool, as one team, without returning to Python between.

Numba's own pool would overwrite torch's thread count, and aborts after a fork.
"""

import array
import contextlib
import ctypes
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils, types

from mlfast.kernels.cpu.compiler.entry import ARGUMENTS, BASES, FAILED, FRAME_WORDS, SCRATCH
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.job import Job, entry_point
from mlfast.kernels.cpu.memory import Workspace, ceil_div
from mlfast.kernels.cpu.team import COUNTER_WORDS, OWN_WORDS, Team, claim, join, task_of
from mlfast.kernels.cpu.view import Layout, ViewType, local
from mlfast.kernels.forking import torch_cpu

# In arithmetic operations, of which a core does about 10^10 a second.
_WORTH_A_THREAD = 1 << 16  # waking a thread takes a few microseconds
BETWEEN_SIGNALS = 1 << 32  # Python handles Ctrl-C only when a team returns

ABSOLUTE, ARENA, FIRST_TENSOR = range(3)  # the bases: 0, the temporaries, then one for each tensor

_parallel_for = torch_cpu.torch_parallel_for  # (begin, end, grain, callback, context)
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

_WORD = ir.IntType(64)


class _Profile(threading.local):
    seconds: list[tuple[Job, float]] | None = None


_memory, _profile = Workspace(), _Profile()


class _Step(NamedTuple):
    """Some or all tasks of one job."""

    entry: int
    arguments: int
    first_task: int
    end_task: int
    grain: int  # how many tasks a member takes at a time
    zeroed_bytes: int


class _Stretch(NamedTuple):
    """What a team does in one call."""

    steps: array.array  # a table of `_Step`s
    jobs: list[Job]  # one for each


class _Run(NamedTuple):
    """Addresses and sizes, for all members of the team."""

    steps: int
    step_count: int
    members: int
    scratch: int  # of the first member
    scratch_bytes: int  # of each
    bases: int
    counters: int  # the team's, then the entry point of a kernel that failed
    ticks: int  # if not 0, where the first member notes when each step ends


_STEP_WORDS = len(_Step._fields)


@primitive
def _words_at(*_: types.Integer) -> Lowering:
    """`_words_at(address, rows, columns)` is the int64 matrix there."""
    kind = ViewType(types.int64, 2)

    def emit(context: Any, builder: Any, address: Any, rows: Any, columns: Any) -> Any:
        data = builder.inttoptr(address, _WORD.as_pointer())
        return Layout(data, [rows, columns], [columns, _WORD(1)]).pack(context, builder, kind)

    return kind, emit


@primitive
def zero(*_: types.Integer) -> Lowering:
    """`zero(address, nbytes)`."""

    def emit(_: Any, builder: Any, address: Any, nbytes: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), nbytes, 0)

    return types.none, emit


@primitive
def call_entry(*_: types.Type) -> Lowering:
    """`call_entry(entry, first_task, end_task, frame)` runs a compiled kernel."""

    def emit(_: Any, builder: Any, entry: Any, first: Any, end: Any, frame: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, _WORD.as_pointer()])
        function = builder.inttoptr(entry, kind.as_pointer())
        builder.call(function, [first, end, Layout.unpack(builder, frame).data])

    return types.none, emit


@primitive
def _ticks() -> Lowering:
    """A clock of unknown rate."""

    def emit(_: Any, builder: Any) -> Any:
        kind, name = ir.FunctionType(_WORD, []), "llvm.readcyclecounter"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.int64, emit


@jit
def _run_steps(member: int, run: _Run) -> None:
    steps = _words_at(run.steps, run.step_count, _STEP_WORDS)
    counters = _words_at(run.counters, 2 + run.members, COUNTER_WORDS)
    team = Team(counters[0], counters[1:], local(steps, OWN_WORDS), run.members)
    frame = local(steps, FRAME_WORDS)
    frame[BASES], frame[SCRATCH] = run.bases, run.scratch + member * run.scratch_bytes
    join(team, member)
    start_tick = _ticks() if run.ticks else 0
    for index in range(len(steps)):
        entry, arguments, start, end, grain, zeroed_bytes = tuple(
            steps[index, word] for word in unrolled(_STEP_WORDS)
        )
        frame[ARGUMENTS], frame[FAILED] = arguments, 0
        while claim(team, ceil_div(end - start, grain)):
            zero(frame[SCRATCH], zeroed_bytes)
            first, zeroed_bytes = start + task_of(team) * grain, 0
            call_entry(entry, first, min(first + grain, end), frame)
        if frame[FAILED]:
            counters[1 + run.members, 0] = entry
        if run.ticks and member == 0:
            _words_at(run.ticks, 1, len(steps))[0, index] = _ticks() - start_tick


_RUN_SIGNATURE = ((_Run, (int,) * len(_Run._fields)),)


class Program:
    """Jobs that run one after the other. Their tensors have been given places."""

    def __init__(self, jobs: Sequence[Job], arena_bytes: int = 0) -> None:
        self.jobs, self.arena_bytes = jobs, arena_bytes
        self._entry = entry_point(_run_steps, _RUN_SIGNATURE)
        wanted = zeroed = unzeroed = 0
        for job in jobs:
            wanted = max(wanted, min(job.tasks, 1 + job.tasks * job.cost // _WORTH_A_THREAD))
            zeroed, unzeroed = max(zeroed, job.zeroed_bytes), max(unzeroed, job.unzeroed_bytes)
        self.members = min(torch.get_num_threads(), wanted)
        self._first_scratch, self._scratch_bytes = arena_bytes + unzeroed, zeroed + unzeroed
        self._counters = bytes(8 * COUNTER_WORDS * (2 + self.members))
        self._stretches = self._cut_into_stretches(jobs)

    def _cut_into_stretches(self, jobs: Sequence[Job]) -> list[_Stretch]:
        """Each is short enough that Ctrl-C need not wait long."""
        stretches, budget = list[_Stretch](), 0
        for job in jobs:
            grain, arguments = (
                1 + _WORTH_A_THREAD // (job.cost + 1) // 2,
                job.words.buffer_info()[0],
            )
            at_once = self.members * (1 + BETWEEN_SIGNALS // (job.cost + 1))
            for first in range(0, job.tasks, at_once):
                if budget <= 0:
                    stretches.append(_Stretch(array.array("q"), []))
                    budget = self.members * BETWEEN_SIGNALS
                end = min(first + at_once, job.tasks)
                budget -= (end - first) * job.cost
                step = _Step(job.entry, arguments, first, end, grain, job.zeroed_bytes)
                stretches[-1].steps.extend(step)
                stretches[-1].jobs.append(job)
        return stretches

    def _run_stretch(self, stretch: _Stretch, bases: array.array, ticks: int = 0) -> None:
        counters = array.array("q", self._counters)
        steps = stretch.steps.buffer_info()[0], len(stretch.jobs)
        scratch = self.members, bases[ARENA] + self._first_scratch, self._scratch_bytes
        shared = bases.buffer_info()[0], counters.buffer_info()[0], ticks
        run = array.array("q", (*steps, *scratch, *shared))
        frame = array.array("q", (run.buffer_info()[0], 0, 0, 0))
        status = _parallel_for(0, self.members, 1, self._entry, frame.buffer_info()[0])
        if (culprit := counters[-COUNTER_WORDS]) or status or frame[FAILED]:
            kernel = next((job.kernel for job in self.jobs if job.entry == culprit), _run_steps)
            raise RuntimeError(f"the kernel {kernel.__module__}.{kernel.__name__} failed")

    def _time_stretch(self, stretch: _Stretch, bases: array.array) -> list[tuple[Job, float]]:
        ends, start = array.array("q", [0] * len(stretch.jobs)), time.perf_counter()
        self._run_stretch(stretch, bases, ends.buffer_info()[0])
        tick = (time.perf_counter() - start) / max(ends[-1], 1)
        spans = zip(stretch.jobs, itertools.pairwise([0, *ends]), strict=True)
        return [(job, (end - begin) * tick) for job, (begin, end) in spans]

    def run(self, addresses: Sequence[int] = ()) -> None:
        """Run all jobs. `addresses` are the bases from `FIRST_TENSOR` on."""
        memory = _memory.take(self.arena_bytes + self.members * self._scratch_bytes)
        bases = array.array("q", (0, memory.data_ptr(), *addresses))
        for stretch in self._stretches:
            if _profile.seconds is None:
                self._run_stretch(stretch, bases)
            else:
                _profile.seconds += self._time_stretch(stretch, bases)
        _memory.give_back(memory)


@contextlib.contextmanager
def timing_jobs() -> Iterator[list[tuple[Job, float]]]:
    """Yields a list that collects each job that this thread runs, with its seconds."""
    _profile.seconds = []
    try:
        yield _profile.seconds
    finally:
        _profile.seconds = None
