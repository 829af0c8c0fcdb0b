"""A race against peers that take minutes: one call of each gives its time, memory and result."""

import time

from benchmarks.race import OURS, fastest_peer, peak_memory, record
from mlfast.cli.timing import PAUSE_SECONDS


def measure(run):
    """The result, the seconds and the rise in memory of one call."""
    outcome = []

    def timed():
        start = time.perf_counter()
        outcome.extend((run(), time.perf_counter() - start))

    time.sleep(PAUSE_SECONDS)
    memory = peak_memory(timed)
    return *outcome, memory


def slow_race(benchmark, table, work, contenders, judge, *, target=None):
    """As `race`, for contenders that have been warmed up.

    `judge(ours, theirs)` raises if our result is worse than a peer's. What it returns for the
    fastest peer is recorded as the "quality".
    """
    outcomes = benchmark.pedantic(lambda: {name: measure(run) for name, run in contenders.items()})
    results, seconds, memory = (
        dict(zip(outcomes, column, strict=True)) for column in zip(*outcomes.values(), strict=True)
    )
    qualities = {name: judge(results[OURS], results[name]) for name in results.keys() - {OURS}}
    quality = qualities[fastest_peer(seconds)]
    record(benchmark, table, work, seconds, memory, target=target, quality=quality)
