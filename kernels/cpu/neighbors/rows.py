"""Rows of a table as points, and the float64 distance that ranks them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, broadcast, convert, sum_each, sum_lanes
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part
from mlfast.kernels.nearness import NEARLY_PARALLEL, PARALLEL

STEP = lane_count(torch.float32)  # columns at a time
RIGHT_ANGLE = 2.0  # as a squared distance between unit vectors
_ROWS_PER_TASK = 64


class Rows(NamedTuple):
    """Row i stands for the point `values[i] * factors[i]`.

    For the cosine, a row of zeros has the factor 0. It counts as at right angles to all rows, and
    so is farther from them than its point is.
    """

    values: View  # (n, d), each row contiguous
    factors: View  # (n,) float64: 1, or 1 / length for the cosine. NaN if the row is not finite
    ids: View  # (n,) int64: where the row is in the caller's table
    is_cosine: bool

    def take(self, order: Tensor) -> "Rows":
        """These rows, in this order."""
        if np.array_equal(order.numpy(), np.arange(len(self.ids))):
            return self
        parts = (
            torch.index_select(part, 0, order, out=temporary(part, len(order), *part.shape[1:]))
            for part in self[:3]
        )
        return Rows(next(parts), next(parts), next(parts), self.is_cosine)


@jit
def between(rows: Rows, start: int, end: int) -> Rows:
    """A slice of the rows."""
    return Rows(
        rows.values[start:end], rows.factors[start:end], rows.ids[start:end], rows.is_cosine
    )


@jit
def columns(row: View, step: int) -> Vector:
    """`STEP` values in float64, with zeros past the row's end."""
    return convert(load_part(row[step * STEP :], STEP), np.float64)


@jit
def chord(dot: float, squares: float) -> float:
    """2 - 2 cos, given the product of the two squared lengths. A row of zeros has cos = 0.

    The one division gives the same bits for all pairs of integer rows that are at the same angle.
    """
    cosine = math.copysign(math.sqrt(dot * dot / squares), dot)
    return 2 - 2 * cosine if squares != 0 else RIGHT_ANGLE


@jit
def _chord_of_rows(left: View, right: View) -> float:
    dots = lefts = rights = broadcast(0, columns(left, 0))
    for step in range(ceil_div(len(left), STEP)):
        a, b = columns(left, step), columns(right, step)
        dots, lefts, rights = dots + a * b, lefts + a * a, rights + b * b
    dot, left_squares, right_squares = sum_each((dots, lefts, rights))
    return chord(dot, left_squares * right_squares)


@jit
def squared_distance(queries: Rows, query: int, rows: Rows, row: int) -> float:
    """Between the two points. It is NaN if either is not finite."""
    left, right = queries.values[query], rows.values[row]
    if rows.is_cosine:
        square = _chord_of_rows(left, right)
        if square >= NEARLY_PARALLEL:
            return square
    left_factor, right_factor = queries.factors[query], rows.factors[row]
    squares = broadcast(0, columns(left, 0))
    for step in range(ceil_div(len(left), STEP)):
        difference = columns(left, step) * left_factor - columns(right, step) * right_factor
        squares += difference * difference
    square = sum_lanes(squares)
    return 0.0 if rows.is_cosine and square < PARALLEL else square


@jit
def factor_of(rows: Rows, index: int) -> float:
    """What belongs in `rows.factors`."""
    row = rows.values[index]
    squares = broadcast(0, columns(row, 0))
    for step in range(ceil_div(len(row), STEP)):
        squares += columns(row, step) * columns(row, step)
    square = sum_lanes(squares)
    factor = (1 / math.sqrt(square) if square > 0 else 0.0) if rows.is_cosine else 1.0
    return factor if square < math.inf else math.nan


@jit
def _measure_rows(task: int, rows: Rows, weights: View, fingerprints: View) -> None:
    for index in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, len(rows.ids))):
        mixture = broadcast(0, columns(weights, 0))
        for step in range(ceil_div(len(weights), STEP)):
            mixture += columns(rows.values[index], step) * columns(weights, step)
        rows.factors[index], fingerprints[index] = factor_of(rows, index), sum_lanes(mixture)


def fingerprint_weights(count: int) -> np.ndarray:
    """Numbers without a pattern, so that different rows rarely have the same weighted sum."""
    return np.sin(np.arange(1, count + 1) ** 1.5)


def unmeasured_rows(table: Tensor, is_cosine: bool) -> Rows:
    """The rows of a matrix, with room for their factors."""
    values = table if table.stride(1) == 1 else table.clone(memory_format=torch.contiguous_format)
    factors, ids = map(torch.from_numpy, (np.empty(len(table)), np.arange(len(table))))
    return Rows(values.resolve_neg(), factors, ids, is_cosine)


def read_rows(table: Tensor, is_cosine: bool) -> tuple[Rows, np.ndarray]:
    """The rows of a matrix, and for each a number that equal rows share."""
    (n, d), rows = table.shape, unmeasured_rows(table, is_cosine)
    weights, fingerprints = map(torch.from_numpy, (fingerprint_weights(d), np.empty(n)))
    tasks = ceil_div(n, _ROWS_PER_TASK)
    launch(_measure_rows, rows, weights, fingerprints, tasks=tasks, cost=_ROWS_PER_TASK * d)
    return rows, fingerprints.numpy()
