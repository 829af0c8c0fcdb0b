"""Lays out the temporaries of a program in one block, reusing memory that is no longer read."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlfast.kernels.cpu.target import CACHE_LINE
from mlfast.kernels.sizes import round_up


class Lifetime(NamedTuple):
    """A temporary, and the first and the last job that touch it."""

    first: int
    last: int
    nbytes: int


@dataclass
class _Shelf:
    """Memory that holds one temporary at a time."""

    start: int
    nbytes: int
    held: list[tuple[int, int]] = field(default_factory=list)  # each first and last job, in order

    def is_free(self, lifetime: Lifetime) -> bool:
        earlier = bisect.bisect(self.held, (lifetime.last, math.inf))
        return earlier == 0 or self.held[earlier - 1][1] < lifetime.first


def lay_out(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Return each temporary's offset, and the arena's size.

    A temporary lies in the middle of its shelf. The first half of the threads then always writes
    below that point and the second half above it, so that reused lines stay in the same caches.
    """
    shelves, offsets, size = list[_Shelf](), [0] * len(lifetimes), 0
    # The largest go first, so that a shelf never grows. Each takes the smallest that is free.
    for index, lifetime in sorted(enumerate(lifetimes), key=lambda item: -item[1].nbytes):
        shelf = next((shelf for shelf in reversed(shelves) if shelf.is_free(lifetime)), None)
        if shelf is None:
            shelves.append(shelf := _Shelf(size, round_up(lifetime.nbytes, CACHE_LINE)))
            size += shelf.nbytes
        bisect.insort(shelf.held, lifetime[:2])
        margin = (shelf.nbytes - lifetime.nbytes) // 2
        offsets[index] = shelf.start + margin // CACHE_LINE * CACHE_LINE
    return offsets, size
