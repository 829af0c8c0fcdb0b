"""The register-tile matrix product.

The right-hand matrix and the result are cut into panels two registers wide. A tile of 6 rows then
takes 12 accumulators, which with one row of the panel and one broadcast value is 15 of AVX2's 16
registers, and hides the latency of two FMA units.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import broadcast, lanes
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

PANEL_REGISTERS = 2
TALL_TILE = 6
SHORT_TILE = 4  # with tall tiles, covers every even number of rows from 4 up


def panel_width(dtype: torch.dtype) -> int:
    """The columns in one panel."""
    return PANEL_REGISTERS * lane_count(dtype)


@jit
def tileable(rows: int) -> int:
    """The smallest number of rows, at least `rows`, that `multiply` accepts."""
    return round_up(rows, 2) if rows > SHORT_TILE else SHORT_TILE


@jit
def panels(matrix: View) -> View:
    """View the last axis as vectors one panel wide."""
    return vectors(matrix, lanes(matrix, PANEL_REGISTERS))


def _tile_product(rows: int) -> Callable[[View, View, View, bool], None]:
    @jit
    def product(left: View, panel: View, out: View, accumulate: bool) -> None:
        tile = tuple(broadcast(0, panel) for _ in range(rows))
        for k in range(len(panel)):
            panel_row = panel[k]
            tile = tuple(tile[row] + left[row, k] * panel_row for row in range(rows))
        if accumulate:
            tile = tuple(tile[row] + out[row] for row in range(rows))
        for row in range(rows):
            out[row] = tile[row]

    return product


_tall_product, _short_product = _tile_product(TALL_TILE), _tile_product(SHORT_TILE)


@subroutine
def multiply(left: View, panel: View, out: View, accumulate: bool) -> None:
    """`out = left @ panel`, or `out += left @ panel`.

    left: (rows, depth) scalars, any strides. panel: (depth,) vectors. out: (rows,) vectors, where
    rows is `tileable`.
    """
    row, rows = 0, len(out)
    while rows - row == TALL_TILE or rows - row >= TALL_TILE + SHORT_TILE:
        _tall_product(left[row:], panel, out[row:], accumulate)
        row += TALL_TILE
    while row < rows:
        _short_product(left[row:], panel, out[row:], accumulate)
        row += SHORT_TILE


@jit
def _pack_panel(panel: int, matrices: View, packed: View) -> None:
    width = packed.shape[3]
    for index in range(len(matrices)):
        columns = matrices[index, :, panel * width : (panel + 1) * width]
        copy(columns, packed[panel, index])
        clear(packed[panel, index, :, columns.shape[1] :])


def pack_panels(matrices: Tensor, width: int) -> Tensor:
    """Cut (count, depth, columns) into contiguous, zero-padded (panels, count, depth, width)."""
    count, depth, columns = matrices.shape
    packed = matrices.new_empty(ceil_div(columns, width), count, depth, width)
    launch(_pack_panel, matrices, packed, tasks=len(packed), cost=4 * count * depth * width)
    return packed
