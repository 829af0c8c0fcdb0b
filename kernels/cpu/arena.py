"""Lays out the temporaries of a program in one block, reusing memory that is no longer read."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from mlfast.kernels.cpu.target import CACHE_LINE
from mlfast.kernels.sizes import round_up


class Lifetime(NamedTuple):
    """A temporary, and the first and the last job that touch it."""

    first: int
    last: int
    nbytes: int


def lay_out(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Return each temporary's offset, and the arena's size. `lifetimes` are in order of `first`.

    Each takes the lowest gap that fits, so a network keeps returning to memory that is in cache.
    """
    offsets, size, live = [], 0, list[tuple[int, int, int]]()
    for first, last, nbytes in lifetimes:
        live = [block for block in live if block[2] >= first]
        offset, length = 0, round_up(nbytes, CACHE_LINE)
        for start, end, _ in live:
            if offset + length <= start:
                break
            offset = end
        bisect.insort(live, (offset, offset + length, last))
        offsets.append(offset)
        size = max(size, offset + length)
    return offsets, size
