"""Lays out the temporaries of a program in one block, reusing memory that is no longer read."""

from collections.abc import Sequence
from dataclasses import dataclass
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

    nbytes: int = 0
    busy_until: int = -1
    start: int = 0


def lay_out(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Return each temporary's offset, and the arena's size. `lifetimes` are in order of `first`.

    A temporary lies in the middle of its shelf. The first half of the threads then always writes
    below that point and the second half above it, so that reused lines stay in the same caches.
    """
    shelves, chosen = list[_Shelf](), list[_Shelf]()
    for first, last, nbytes in lifetimes:
        free = [shelf for shelf in shelves if shelf.busy_until < first]
        if not free:
            shelves.append(_Shelf())
        # The one that has to grow least, and of those the smallest.
        shelf = min(free or shelves[-1:], key=lambda s: (max(nbytes - s.nbytes, 0), s.nbytes))
        shelf.nbytes, shelf.busy_until = max(shelf.nbytes, round_up(nbytes, CACHE_LINE)), last
        chosen.append(shelf)
    size = 0
    for shelf in shelves:
        shelf.start, size = size, size + shelf.nbytes
    margins = (
        (shelf.nbytes - each.nbytes) // 2 for shelf, each in zip(chosen, lifetimes, strict=True)
    )
    return [
        s.start + m // CACHE_LINE * CACHE_LINE for s, m in zip(chosen, margins, strict=True)
    ], size
