"""Times every public interface against its peer on random inputs that nobody tuned for.

Usage: python -m benchmarks.sweep [--seed 0] [--draws 10] [--only NAME]

Each case's results are compared, and it is then timed once with one thread and once with all.
`--splits` times nothing, and reports how evenly our kernels' tasks would fill 16 and 64 threads.
"""

import argparse
import functools
import math
import random
import statistics
import time
from unittest import mock

import torch
from threadpoolctl import threadpool_limits

from benchmarks.race import peak_memory
from benchmarks.sweep_cases import CASES, ESTIMATORS
from mlfast.cli.timing import PAUSE_SECONDS
from mlfast.kernels.cpu.program import BETWEEN_SIGNALS, Program
from mlfast.kernels.sizes import ceil_div

SLOWEST_RATIO = 0.95
MOST_OVERHEAD = 25e-6  # where the peer's call is tiny
_TINY = 100e-6
_SECONDS = 0.25


def _medians(runs, pause):
    """Take turns until the time is up."""
    times, end = [[] for _ in runs], time.perf_counter() + _SECONDS + 2 * pause
    while time.perf_counter() < end or len(times[0]) < 3:
        for run, seconds in zip(runs, times, strict=True):
            time.sleep(pause)
            turn_end = time.perf_counter() + _SECONDS / 25
            while (start := time.perf_counter()) < turn_end:
                run()
                seconds.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def _misses(ours, theirs):
    return ours - theirs > MOST_OVERHEAD if theirs < _TINY else theirs / ours < SLOWEST_RATIO


def _cases(name, seed, draws):
    for draw in range(draws):
        torch.manual_seed(draw)
        # The first draw is the smallest, and the rest are spread evenly over the sizes' logarithm.
        yield CASES[name](random.Random(f"{name} {seed} {draw}"), draw / max(draws - 1, 1))


def time_cases(name, seed, draws):
    """Print each miss, and return the interface's row of the table."""
    ratios, overheads, memory, everything = [], [], [], torch.get_num_threads()
    for label, *runs, agree in _cases(name, seed, draws):
        try:
            agree(*(run() for run in runs))
        except AssertionError as error:
            raise AssertionError(f"{name} {label}: the results differ") from error
        for count in sorted({1, everything}):
            threadpool_limits(count, "blas")
            torch.set_num_threads(count)
            # NumPy's pool and torch's each spin after their work, and would slow the other.
            pause = PAUSE_SECONDS * (name in ESTIMATORS and count > 1)
            for run in runs:
                run()
            ours, theirs = _medians(runs, pause)
            if _misses(ours, theirs):
                print(
                    f"{name} {label}, {count} thread(s): {1e3 * ours:.3f} / {1e3 * theirs:.3f} ms"
                )
            ratios += [theirs / ours] * (theirs >= _TINY or ours > 1e-3)
            overheads += [ours - theirs] * (theirs < _TINY)
        if ours > 0.02:
            memory.append(max(peak_memory(runs[0]), 2**24) / max(peak_memory(runs[1]), 2**24))
    cells = (
        f"{min(ratios):.2f}× | {statistics.geometric_mean(ratios):.1f}×" if ratios else "|",
        f"{1e6 * max(overheads):+.0f} µs" if overheads else "",
        f"{max(memory):.1f}×" if memory else "",
    )
    return f"| {name} | {' | '.join(cells)} |"


def _usable_share(run, count):
    """The kernels' estimated work, over the time they would take on `count` threads times that."""
    jobs, start = [], Program.run

    def note(program, addresses=()):
        for job in program.jobs:
            if job.cost < BETWEEN_SIGNALS:  # a team's phases cannot be seen from here
                jobs.append((job.tasks * job.cost, ceil_div(job.tasks, program.members) * job.cost))
        start(program, addresses)

    torch.set_num_threads(count)
    with mock.patch.object(Program, "run", note):
        run()
    work, span = map(sum, zip((0, 0), *jobs, strict=True))
    return work / (count * span) if work > count * 2**22 else math.nan


def split_cases(name, seed, draws):
    """Print each poor split, and return the interface's row of the table."""
    shares = {16: [], 64: []}
    for label, ours, *_ in _cases(name, seed, draws):
        for count, found in shares.items():
            if (share := _usable_share(ours, count)) < 0.5:
                print(f"{name} {label}: keeps {share:.0%} of {count} threads busy")
            found.extend([] if math.isnan(share) else [share])
    cells = (f"{min(s):.0%} | {statistics.median(s):.0%}" if s else "|" for s in shares.values())
    return f"| {name} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--splits", action="store_true")
    options = parser.parse_args()
    measure = functools.partial(
        split_cases if options.splits else time_cases, seed=options.seed, draws=options.draws
    )
    print(*map(measure, options.only), sep="\n")


if __name__ == "__main__":
    main()
