"""One step of block Lanczos: a product that reads one triangle, then orthogonalisation.

Vectors are rows.
"""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.eigh.lines import add_multiple, dot, scale
from mlfast.kernels.cpu.eigh.ties import roughness
from mlfast.kernels.cpu.gemm.tiles import (
    DOT_ROWS,
    PANEL_REGISTERS,
    multiply,
    multiply_transposed,
    panels,
    tileable,
)
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import float_format, lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_GROUP = 8 * DOT_ROWS  # rows that are read twice while they are in L2. A multiple of a panel
_SIDE_FOR_TWO_PARTS, _MOST_PARTS = 1024, 16  # of the product, each of which has sums of its own
_KEPT_SQUARE = 1 / 16  # of a length: a row that loses more has magnified its rounding errors
_MOST_PASSES = 4


class _Work(NamedTuple):
    rows: View  # (tileable(width), padded n)
    dots: View  # (group, tileable(width))
    squares: View  # (width,)


@jit
def _multiply_part(
    part: int, matrix: View, state: tuple[View, ...], partials: View, dots: View, corner: View
) -> None:
    """One part's terms of the last block times the matrix. An entry also stands for its mirror."""
    (width, n), size, sums = state[3].shape, state[4][0], partials[part]
    block, panel_width = state[1][size - width :][: len(sums)], lanes(matrix, PANEL_REGISTERS)
    clear(sums)
    strips = ceil_div(ceil_div(n, _GROUP) - part, len(partials))
    for turn in range(strips):
        # Every other step goes backwards, and so starts on the rows that are still in cache.
        strip = strips - 1 - turn if size // width % 2 else turn
        start = (part + strip * len(partials)) * _GROUP
        rows = matrix[start : start + _GROUP]
        for first in range(0, len(rows), DOT_ROWS):
            top = min(start + first, n - DOT_ROWS)  # the last rows may be worked out twice
            multiply_transposed(vectors(matrix[top:, :start]), vectors(block[:width]), dots)
            for i in range(start + first, top + DOT_ROWS):
                for row in range(width):
                    sums[row, i] += dots[i - top, row]
        factors = block[:, start : start + len(rows)]
        for panel in range(start // panel_width):
            multiply(factors, panels(rows)[:, panel], panels(sums)[:, panel], True)
        clear(corner[:, len(rows) :])
        copy(rows[:, start : start + _GROUP], corner)
        for panel in range(_GROUP // panel_width):
            square = panels(corner)[: len(rows), panel]
            multiply(factors, square, panels(sums[:, start:])[:, panel], True)


@subroutine
def _project_out(basis: View, first: int, end: int, work: _Work, coefficients: View) -> None:
    """Take these rows of the basis out of the work's, and add what was taken to `coefficients`."""
    block = vectors(work.rows)[: len(work.squares)]
    for start in range(first, end, _GROUP):
        count = min(_GROUP, end - start)
        for top in range(0, count, DOT_ROWS):
            multiply_transposed(vectors(basis)[start + top :], block, work.dots[top:])
        for i in range(count):
            for row in range(len(coefficients)):
                coefficients[row, start + i] += work.dots[i, row]
            for row in range(len(block)):
                work.dots[i, row] = -work.dots[i, row]
        group, rows = panels(basis)[start : start + count], panels(work.rows)
        for panel in range(rows.shape[1]):
            multiply(work.dots[:count].T, group[:, panel], rows[:, panel], True)


@jit
def _orthonormalise(work: _Work, n: int, size: int) -> bool:
    """Gram-Schmidt within the block. Returns whether each row kept enough of `work.squares`."""
    is_sound = True
    for i in range(len(work.squares)):
        row = work.rows[i]
        for j in range(i):
            add_multiple(row, -dot(row, work.rows[j], n), work.rows[j], n)
        square = dot(row, row, n)
        is_sound &= square > _KEPT_SQUARE * work.squares[i]
        if square < float_format(row).tiny:  # the basis spans an eigenspace: any new row will do
            for j in range(n):
                row[j] = roughness((size + i) * n + j)
            square, is_sound = dot(row, row, n), False
        scale(row, 1 / math.sqrt(square), n)
    return is_sound


@jit
def _extend(_: int, partials: View, state: tuple[View, ...], work: _Work) -> None:
    (factor, basis, projected, remainder, filled), (width, n) = state, state[3].shape
    size = filled[0]
    coefficients = projected[size - width : size]
    clear(coefficients[:, :size])
    for i in range(width):
        for part in range(len(partials)):
            add_multiple(work.rows[i], factor[0], partials[part, i], n)
    # In exact arithmetic, only the last two blocks have a part in the images.
    _project_out(basis, max(size - 2 * width, 0), size, work, coefficients)
    for turn in range(_MOST_PASSES):
        for i in range(width):
            work.squares[i] = dot(work.rows[i], work.rows[i], n)
        _project_out(basis, 0, size, work, coefficients[: 0 if turn else width])
        if turn == 0:
            copy(work.rows[:width, :n], remainder)
        if _orthonormalise(work, n, size):
            break
    copy(work.rows, basis[size:])
    filled[0] = size + width


def step(matrix: Tensor, *state: Tensor) -> None:
    """See `ops.lanczos`. The rows of `matrix` are contiguous, and those of the basis are padded."""
    (width, n), padded, dtype = state[3].shape, state[1].shape[1], matrix.dtype
    rows, parts = tileable(width), min(2 * ceil_div(n, _SIDE_FOR_TWO_PARTS), _MOST_PARTS)
    partials, dots = temporary(matrix, parts, rows, padded), Scratch(dtype, (_GROUP, rows))
    buffers = dots, Scratch(dtype, (_GROUP, _GROUP))
    cost = rows * n * n // parts
    launch(_multiply_part, matrix, state, partials, *buffers, tasks=parts, cost=cost)
    work = _Work(Scratch(dtype, (rows, padded), skew=0), dots, Scratch(dtype, (width,)))
    launch(_extend, partials, state, work, tasks=1, cost=width * state[1].numel())
