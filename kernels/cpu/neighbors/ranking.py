"""Puts a query's candidates in order of (squared distance, index), and reports the first."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, lowest_bit, to_bits, where
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.nearness import MISSING

SPARE = 64  # entries that a list takes beyond twice its places
STRETCH = 16  # entries that are compared as one vector


class Entries(NamedTuple):
    """A list of candidates, or one for each query. Each has a `STRETCH` to spare at its end."""

    squares: View  # float64
    ids: View  # int64


class Found(NamedTuple):
    """The results."""

    distances: View  # (queries, k)
    indices: View  # (queries, k) int64


def new_found(like: Tensor, queries: int, k: int) -> Found:
    """With distances in the dtype of `like`."""
    return Found(temporary(like, queries, k), temporary(like, queries, k, dtype=torch.int64))


def entries_scratch(places: int, *queries: int) -> Entries:
    """Room enough that a list fills only after it has taken as many entries as it keeps."""
    shape = *queries, round_up(2 * places + SPARE, STRETCH) + STRETCH
    return Entries(
        Scratch(torch.float64, shape, is_zeroed=False), Scratch(torch.int64, shape, is_zeroed=False)
    )


@jit
def _sort_stretches(source: Entries, count: int, target: Entries) -> None:
    """An entry's place is the number of those that come before it."""
    for first in range(0, count, STRETCH):
        squares = vectors(source.squares[first:], STRETCH)[0]
        ids, end = vectors(source.ids[first:], STRETCH)[0], min(first + STRETCH, count)
        places = broadcast(first, ids)
        for entry in range(first, end):
            square, row = source.squares[entry], source.ids[entry]
            places += where((squares > square) | (squares == square) & (ids > row), 1, ids ^ ids)
        for entry in range(first, end):
            place = places[entry - first]
            target.squares[place], target.ids[place] = source.squares[entry], source.ids[entry]


@jit
def _merge_runs(source: Entries, count: int, length: int, target: Entries) -> None:
    """Two by two, and without a branch that could be mispredicted."""
    squares, ids = source
    for first in range(0, count, 2 * length):
        middle, end = min(first + length, count), min(first + 2 * length, count)
        left, right = first, middle
        for place in range(first, end):
            a, b = squares[left], squares[right]
            is_behind = (a > b) | (a == b) & (ids[left] > ids[right])
            from_right = (right < end) & (is_behind | (left == middle))
            entry = left + (right - left) * from_right
            target.squares[place], target.ids[place] = squares[entry], ids[entry]
            left, right = left + 1 - from_right, right + from_right


@subroutine
def rank(entries: Entries, count: int, places: int, spare: Entries) -> int:
    """Sort `count` entries with finite squares, keep at most `places`, and return their number."""
    _sort_stretches(entries, count, spare)
    length, kept = STRETCH, min(count, places)
    while length < count:
        _merge_runs(spare, count, length, entries)
        if 2 * length >= count:
            return kept
        _merge_runs(entries, count, 2 * length, spare)
        length *= 4
    for place in range(kept):
        entries.squares[place], entries.ids[place] = spare.squares[place], spare.ids[place]
    return kept


@subroutine
def select(squares: View, places: int, entries: Entries, spare: Entries) -> int:
    """`rank` the finite ones of these squared distances, which fill whole stretches."""
    count, limit, stretches = 0, math.inf, vectors(squares, STRETCH)
    for index in range(len(stretches)):
        passed = to_bits(stretches[index] < limit)
        while passed != 0:
            row, passed = index * STRETCH + lowest_bit(passed), passed & passed - 1
            entries.squares[count], entries.ids[count], count = squares[row], row, count + 1
        if count >= 2 * places:
            count = rank(entries, count, places, spare)
            limit = entries.squares[places - 1]
    return rank(entries, count, places, spare)


@jit
def report(entries: Entries, count: int, is_cosine: bool, found: Found, row: int, own: int) -> None:
    """Write ranked entries to this row of `found`, but for one with the id `own`."""
    place = 0
    for column in range(found.indices.shape[1]):
        place += entries.ids[place] == own
        square = entries.squares[place] if place < count else math.nan
        found.distances[row, column] = square / 2 if is_cosine else math.sqrt(square)
        found.indices[row, column] = entries.ids[place] if place < count else MISSING
        place += 1
