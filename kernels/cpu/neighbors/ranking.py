"""A query's nearest rows so far, kept in order of (squared distance, index)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, where
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.nearness import MISSING

LEAD = lane_count(torch.float64)  # a sorted list starts with one vector that is less than all else


class Ranking(NamedTuple):
    """One sorted list for each query of a block."""

    squares: View  # (queries, LEAD + padded places) float64
    ids: View  # the same shape, int64
    places: int


class Found(NamedTuple):
    """The results. If they have a column less than the ranking has places, a row skips itself."""

    distances: View  # (queries, k)
    indices: View  # (queries, k) int64


def new_found(like: Tensor, queries: int, k: int) -> Found:
    """With distances in the dtype of `like`."""
    return Found(temporary(like, queries, k), temporary(like, queries, k, dtype=torch.int64))


def sorted_lists(queries: int, places: int, dtype: torch.dtype = torch.float64) -> Scratch:
    """Room for this many."""
    return Scratch(dtype, (queries, LEAD + round_up(places, LEAD)), is_zeroed=False)


def ranking_scratch(queries: int, places: int) -> Ranking:
    """For this many queries at a time."""
    return Ranking(
        sorted_lists(queries, places), sorted_lists(queries, places, torch.int64), places
    )


@jit
def empty_list(line: View) -> None:
    """Put infinity in each place."""
    for index in range(len(vectors(line))):
        vectors(line)[index] = math.inf if index else -math.inf


@jit
def reset(ranking: Ranking, query: int) -> None:
    """Empty all places."""
    empty_list(ranking.squares[query])
    for index in range(len(vectors(ranking.ids[query]))):
        vectors(ranking.ids[query])[index] = MISSING


@jit
def last_square(ranking: Ranking, query: int) -> float:
    """What a row must not exceed to get a place."""
    return ranking.squares[query, LEAD + ranking.places - 1]


@jit
def _is_behind(squares: Vector, ids: Vector, square: float, row: int) -> Vector:
    return (squares > square) | (squares == square) & (ids > row)


@jit
def offer(ranking: Ranking, query: int, square: float, row: int, taken: int) -> None:
    """Insert a row if it is near enough. At most `taken` places are, and those behind move back."""
    squares, ids = vectors(ranking.squares[query]), vectors(ranking.ids[query])
    squares_before = vectors(ranking.squares[query, LEAD - 1 :])
    ids_before = vectors(ranking.ids[query, LEAD - 1 :])
    for index in range(ceil_div(min(taken + 1, ranking.places), LEAD), 0, -1):
        square_before, id_before = squares_before[index - 1], ids_before[index - 1]
        changes = _is_behind(squares[index], ids[index], square, row)
        shifts = _is_behind(square_before, id_before, square, row)
        squares[index] = where(changes, where(shifts, square_before, square), squares[index])
        ids[index] = where(changes, where(shifts, id_before, row), ids[index])


@jit
def report(ranking: Ranking, query: int, is_cosine: bool, found: Found, row: int, own: int) -> None:
    """Write a query's neighbours to this row of `found`. `own` is its index among the rows."""
    squares, ids = ranking.squares[query, LEAD:], ranking.ids[query, LEAD:]
    k, place = found.indices.shape[1], 0
    for column in range(k):
        place += k < ranking.places and ids[place] == own
        distance = squares[place] / 2 if is_cosine else math.sqrt(squares[place])
        found.distances[row, column] = math.nan if ids[place] == MISSING else distance
        found.indices[row, column] = ids[place]
        place += 1
