"""The register-tile matrix product.

The right-hand matrix and the result are cut into panels two registers wide. A tile of 6 rows then
takes 12 accumulators, which with one row of the panel and one broadcast value is 15 of AVX2's 16
registers, and hides the latency of two FMA units.
"""

from collections.abc import Callable
from typing import Any

import torch
from numba.core import types
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.copy import clear, copy_stack
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.replay import temporary
from mlfast.kernels.cpu.simd import VectorType, broadcast, coerce, lanes, shuffle, sum_each
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided, vectors

PANEL_REGISTERS = 2
TALL_TILE = 6
SHORT_TILE = 4  # with tall tiles, covers every even number of rows from 4 up
DOT_ROWS = 4  # by 3 columns, these too are 12 accumulators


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


@primitive
def _multiply_add(scalar: types.Number, vector: VectorType, _: VectorType) -> Lowering:
    """total + scalar * vector. An int32 stands for two int16, and the product is their dot."""

    def emit(context: Any, builder: Any, left: Any, right: Any, total: Any) -> Any:
        left = coerce(context, builder, left, scalar, vector)
        if vector.is_float:
            return builder.fadd(
                total, builder.fmul(left, right, flags=["contract"]), flags=["contract"]
            )
        halves, wide = (
            context.get_value_type(VectorType(kind, 2 * vector.lanes))
            for kind in (types.int16, types.int32)
        )
        terms = builder.mul(
            *(builder.sext(builder.bitcast(value, halves), wide) for value in (left, right))
        )
        even, odd = (
            shuffle(builder, terms, terms, [*range(start, wide.count, 2)]) for start in (0, 1)
        )
        return builder.add(total, builder.add(even, odd))

    return vector, emit


def _tile_product(rows: int) -> Callable[[View, View, View, bool], None]:
    @jit
    def product(lefts: View, rights: View, out: View, accumulate: bool) -> None:
        tile = tuple(broadcast(0, out) for _ in range(rows))
        for term in range(len(rights)):
            left, panel = lefts[term], rights[term]
            for k in range(len(panel)):
                panel_row = panel[k]
                tile = tuple(
                    _multiply_add(left[row, k], panel_row, tile[row]) for row in range(rows)
                )
        if accumulate:
            tile = tuple(tile[row] + out[row] for row in range(rows))
        for row in unrolled(rows):
            out[row] = tile[row]

    return product


_tall_product, _short_product = _tile_product(TALL_TILE), _tile_product(SHORT_TILE)


@jit
def multiply_sum(lefts: View, rights: View, out: View, accumulate: bool) -> None:
    """`out = Σ lefts[t] @ rights[t]`, or `out +=` that.

    lefts: (terms, rows, depth) scalars, any strides. rights: (terms, depth) vectors, a panel each.
    out: (rows,) vectors, where rows is `tileable`.
    """
    row, rows = 0, len(out)
    while rows - row == TALL_TILE or rows - row >= TALL_TILE + SHORT_TILE:
        _tall_product(lefts[:, row:], rights, out[row:], accumulate)
        row += TALL_TILE
    while row < rows:
        _short_product(lefts[:, row:], rights, out[row:], accumulate)
        row += SHORT_TILE


@subroutine
def multiply(left: View, panel: View, out: View, accumulate: bool) -> None:
    """`multiply_sum` with one term."""
    lefts = strided(left, (1, *left.shape), (0, *left.strides))
    multiply_sum(lefts, strided(panel, (1, len(panel)), (0, panel.strides[0])), out, accumulate)


def _tile_of_dots(columns: int) -> Callable[[View, View, View], None]:
    @jit
    def dots(left: View, right: View, out: View) -> None:
        tile = tuple(broadcast(0, left) for _ in range(DOT_ROWS * columns))
        for k in range(left.shape[1]):
            tile = tuple(
                tile[i] + left[i // columns, k] * right[i % columns, k]
                for i in range(DOT_ROWS * columns)
            )
        sums = sum_each(tile)
        for i in unrolled(DOT_ROWS * columns):
            out[i // columns, i % columns] = sums[i]

    return dots


_wide_dots, _narrow_dots = _tile_of_dots(3), _tile_of_dots(2)


@jit
def multiply_transposed(left: View, right: View, out: View) -> None:
    """`out = left @ right.T`, where neither is worth packing: the lanes run along the depth.

    left: (DOT_ROWS, depth) vectors. right: (columns, depth) vectors, at least 2 rows. out: scalars.
    """
    column, columns = 0, len(right)
    while columns - column == 3 or columns - column >= 3 + 2:
        _wide_dots(left, right[column:], out[:, column:])
        column += 3
    while column < columns:
        _narrow_dots(left, right[column:], out[:, column:])
        column += 2


@jit
def _pack_panel(panel: int, matrices: View, packed: View, is_reversed: bool) -> None:
    width = packed.shape[3]
    source, target = matrices[:, :, panel * width : (panel + 1) * width], packed[panel]
    count, depth, columns = source.shape
    for index in range(count):
        clear(target[index, :depth, columns:])
        clear(target[index, depth:])
    if is_reversed:
        target = strided(target[count - 1], target.shape, (-target.strides[0], width, 1))
    copy_stack(source, target)


def pack_panels(
    matrices: Tensor, width: int, *, depth: int = 0, is_reversed: bool = False
) -> Tensor:
    """Cut (count, rows, columns) into contiguous (panels, count, max(rows, depth), width).

    The padding is zeros. `is_reversed` reverses the order of the matrices.
    """
    count, rows, columns = matrices.shape
    packed = temporary(matrices, ceil_div(columns, width), count, max(rows, depth), width)
    launch(
        _pack_panel, matrices, packed, is_reversed, tasks=len(packed), cost=4 * count * rows * width
    )
    return packed
