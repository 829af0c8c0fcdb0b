"""Times mlfast and its peers on the same work, after checking that they agree."""

import ctypes
import functools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from mlfast.cli.timing import PAUSE_SECONDS, take_turn

OURS, BFLOAT16 = "mlfast", "bfloat16"
_ROUNDS = 5
_MOST_HELD, _NEW_SHARE = 20, 0.9


def same_values(tolerance=1e-4):
    """An `agree` that bounds each result's relative L2 difference."""

    def agree(ours, theirs):
        for pair in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
            left, right = (torch.as_tensor(value).detach().double() for value in pair)
            assert left.shape == right.shape
            assert (left - right).norm() <= tolerance * right.norm()

    return agree


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(run):
    """How far one call raises the process's resident memory. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    run()
    return resident_bytes("VmHWM") - before


class Meter(NamedTuple):
    """How to measure a contender on one kind of device."""

    timer: Callable  # returns a function that gives the contender a turn, and its seconds per call
    peak_memory: Callable


CPU = Meter(lambda run: functools.partial(take_turn, run), peak_memory)


def first_calls(result_bytes):
    """A meter of calls that get new memory from the system for a result of this size.

    mlfast and Polars write a repeated call's result where the last one was. So results are held,
    until a call has raised the resident memory by most of its own. Linux only.
    """

    def measure(run):
        held = []
        for _ in range(_MOST_HELD):
            before, start = resident_bytes("VmRSS"), time.perf_counter()
            held.append(run())
            seconds, rise = time.perf_counter() - start, resident_bytes("VmRSS") - before
            if rise > _NEW_SHARE * result_bytes:
                return seconds, held
        raise RuntimeError(f"{_MOST_HELD} calls found memory that was already there")

    def turn(run):
        time.sleep(PAUSE_SECONDS)
        return measure(run)[0]

    def memory(run):
        _, _held = measure(run)
        return peak_memory(run)

    return Meter(lambda run: functools.partial(turn, run), memory)


def fastest_peer(seconds):
    return min(seconds.keys() - {OURS, BFLOAT16}, key=seconds.get)


def record(benchmark, table, work, seconds, memory, **optional):
    """Store one row for `benchmarks.tables`. `seconds` and `memory` are by contender."""
    row = {"table": table, "work": work, "seconds": seconds, "memory": memory}
    absent = dict.fromkeys(("target", "flops", "mean"))
    benchmark.extra_info.update(row | absent | optional, peer=fastest_peer(seconds))


def race(
    benchmark,
    table,
    work,
    contenders,
    agree=None,
    *,
    in_bfloat16=None,
    target=None,
    flops=None,
    mean=None,
    rounds=_ROUNDS,
    meter=CPU,
):
    """Record the median time of each of `contenders`, a dict of functions that includes `OURS`.

    A round gives each contender a turn, so that a machine's slow spells hit all of them alike.
    `flops` is the arithmetic of the textbook method. `mean` is the (name, target) of a geometric
    mean that this result counts towards. `in_bfloat16` is a peer that is timed too, but is neither
    checked nor ranked with the others.
    """
    results = {name: run() for name, run in contenders.items()}
    for name in results.keys() - {OURS}:
        (agree or same_values())(results[OURS], results[name])
    del results

    contenders = contenders | ({BFLOAT16: in_bfloat16} if in_bfloat16 else {})
    timers = {name: meter.timer(run) for name, run in contenders.items()}
    turns = {name: [] for name in contenders}

    def one_round():
        for name, timer in timers.items():
            turns[name].append(timer())

    benchmark.pedantic(one_round, rounds=rounds)
    seconds = {name: statistics.median(values) for name, values in turns.items()}
    memory = {name: meter.peak_memory(contenders[name]) for name in (OURS, fastest_peer(seconds))}
    record(benchmark, table, work, seconds, memory, target=target, flops=flops, mean=mean)
