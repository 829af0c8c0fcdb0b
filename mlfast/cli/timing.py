"""How one contender of a race is timed."""

import statistics
import time
from collections.abc import Callable

PAUSE_SECONDS = 0.15  # a thread pool spins after its work, which would slow the next contender
_TURN_SECONDS = 0.1


def take_turn(run: Callable[[], object]) -> float:
    """The median seconds of the calls that fit in one turn."""
    time.sleep(PAUSE_SECONDS)
    seconds, end = [], time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < end:
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
