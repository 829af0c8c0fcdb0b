"""Lets the programs of one launch wait for each other.

A program's work is given by a ticket that it draws as it starts, and it waits only for the holders
of earlier tickets. Those have all started, so there is no deadlock, however few programs fit the
device and in whatever order it runs them. The atomics order the work, and touch no result.
"""

import triton
import triton.language as tl


@triton.jit
def draw(dispenser: tl.tensor) -> tl.tensor:
    """The next ticket."""
    return tl.atomic_add(dispenser, 1, sem="relaxed")


@triton.jit
def wait(finished: tl.tensor, count: tl.tensor) -> None:
    """Return once `count` programs have called `finish`. What they wrote can then be read."""
    while tl.atomic_add(finished, 0, sem="acquire") < count:
        pass


@triton.jit
def finish(finished: tl.tensor) -> None:
    """Publish this program's writes."""
    tl.debug_barrier()  # one thread signals for all
    tl.atomic_add(finished, 1, sem="release")
