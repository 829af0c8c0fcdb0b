"""Rounds a product's float32 operands to pairs of int16, which multiply at twice the rate.

The depth is cut into pieces. A piece of a row or a column is scaled to a norm just under 2¹⁵, so by
the Cauchy-Schwarz inequality no sum of products leaves int32. It is stored as int32 words: first
its unit, which is a float's bits, and then two values to a word. The unit of a piece that is not
finite is NaN.

Before that, the left operand is multiplied by the right one's `balance` along the depth, and the
right one divided by it. A value's size is then the size of its effect, whatever its units were.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba.core import types
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, overloaded, subroutine
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    VectorType,
    as_integers,
    broadcast,
    convert,
    lane_numbers,
    lanes,
    lowest_bit,
    max_lane,
    maximum,
    sqrt,
    sum_lanes,
    to_bits,
    where,
)
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, local, prefetch, store_part, strided, vectors

PIECE = 256  # values. The error grows with its root, and the cost of the units falls with it
PIECE_WORDS = 1 + PIECE // 2

_NORM = 32_750  # rounding adds at most √PIECE / 2 to it
_SHIFTER = 1.5 * 2**23  # a float near this holds the nearest integer in its low bits
_USUAL_SQUARES = 2.0**-100, 2.0**120  # no term of such a float32 sum has left the range
_LEAST_NORM = 2.0**-110  # whose factor is still finite
_LEAST_BALANCE = 2.0**-126
_BALANCED_ROWS, _RUN = 32, 48  # rows of a weight, and pixels, in one task


@jit
def words_for(depth: int) -> int:
    """How many words hold so many values."""
    return ceil_div(depth, PIECE) + ceil_div(depth, 2)


def by_precision(
    position: int, plain: Callable[..., Any], rounded: Callable[..., Any]
) -> Callable[..., Any]:
    """A function of kernels: `rounded` if the view at this position holds words, else `plain`."""
    return overloaded(lambda *kinds: rounded if kinds[position].scalar == types.int32 else plain)


@primitive
def _in_pairs(halves: VectorType) -> Lowering:
    result = VectorType(types.int32, halves.lanes // 2)
    return result, lambda context, builder, value: builder.bitcast(
        value, context.get_value_type(result)
    )


@jit
def _is_unusual(squares: Vector) -> Vector:
    return ~((squares > _USUAL_SQUARES[0]) & (squares < _USUAL_SQUARES[1]))


@jit
def _wide_units(squares: Vector) -> Vector:
    """From float64 sums, for the rare pieces whose squares do not fit float32."""
    return convert((sqrt(squares) + _LEAST_NORM) * (1 / _NORM) + 0 * squares, np.float32)


@jit
def _rounded(values: Vector, factor: Vector | float) -> Vector:
    """The nearest integers to the products, in the low 16 bits."""
    return as_integers(values * factor + _SHIFTER)


@jit
def _balanced(line: View, balance: View, first: int) -> Vector:
    return load_part(line[first:], lanes(line, 2)) * load_part(balance[first:], lanes(line, 2))


@jit
def _round_piece_of_rows(rows: View, balance: View, out: View) -> None:
    """At most a register's worth of rows, so that one root and one division serve them all."""
    zero, depth = broadcast(0, vectors(rows, lanes(rows, 2))), rows.shape[1]
    sums, words = local(rows, lanes(rows)), local(out, lanes(rows))
    vectors(sums)[0] = 1
    for row in range(len(rows)):
        squares = zero
        for first in range(0, depth, len(zero)):
            values = _balanced(rows[row], balance, first)
            squares += values * values
        sums[row] = sum_lanes(squares)
    units, unusual = sqrt(vectors(sums)[0]) * (1 / _NORM), to_bits(_is_unusual(vectors(sums)[0]))
    while unusual:
        row, wide = lowest_bit(unusual), convert(zero, np.float64)
        for first in range(0, depth, len(zero)):
            exact = convert(_balanced(rows[row], balance, first), np.float64)
            wide += exact * exact
        unit = _wide_units(broadcast(sum_lanes(wide), convert(units, np.float64)))
        units, unusual = where(lane_numbers(len(units)) == row, unit, units), unusual & unusual - 1

    factors = sums
    vectors(factors)[0], vectors(words)[0] = 1 / units, as_integers(units)
    for row in range(len(rows)):
        out[row, 0] = words[row]
        for first in range(0, depth, len(zero)):
            prefetch(vectors(rows[len(rows) + row :, first:], len(zero)))  # for the next call
            rounded = _rounded(_balanced(rows[row], balance, first), factors[row])
            store_part(out[row, 1 + (first >> 1) :], _in_pairs(convert(rounded, np.int16)))


@subroutine
def round_rows(rows: View, balance: View, out: View) -> None:
    """Round a left operand, (rows, contiguous depth), into (rows, words)."""
    for top in range(0, len(rows), lanes(rows)):
        for first in range(0, len(balance), PIECE):
            end, start = min(first + PIECE, len(balance)), words_for(first)
            piece, target = rows[top : top + lanes(rows), first:end], out[top:, start:]
            _round_piece_of_rows(piece, balance[first:end], target[:, : words_for(end - first)])


@jit
def _rows_as_they_are(rows: View, balance: View, room: View) -> View:
    return rows


@jit
def _rows_rounded(rows: View, balance: View, room: View) -> View:
    round_rows(rows, balance, room)
    return room


#: `as_left_operand(rows, balance, room)` is `rows` or, if `room` holds words, `room` with them.
as_left_operand = by_precision(2, _rows_as_they_are, _rows_rounded)


@jit
def _scaled_row(columns: View, factors: View, row: int) -> Vector:
    return load_part(columns[row], lanes(columns, 2)) * factors[row]


@jit
def _round_piece_of_columns(columns: View, factors: View, out: View) -> None:
    """At most two registers' worth of columns."""
    zero, depth = broadcast(0, vectors(columns, lanes(columns, 2))), len(columns)
    last = _scaled_row(columns, factors, depth - 1) if depth % 2 else zero
    squares, others = where(lane_numbers(len(zero)) < columns.shape[1], zero, 1), last * last
    for row in range(1, depth, 2):
        first, second = _scaled_row(columns, factors, row - 1), _scaled_row(columns, factors, row)
        squares, others = squares + first * first, others + second * second
    squares += others
    units = sqrt(squares) * (1 / _NORM)
    if to_bits(_is_unusual(squares)):
        wide = convert(zero, np.float64)
        for row in range(depth):
            exact = convert(_scaled_row(columns, factors, row), np.float64)
            wide += exact * exact
        units = where(_is_unusual(squares), _wide_units(wide), units)

    store_part(out[0], as_integers(units))
    factor = 1 / units
    for row in range(1, depth, 2):
        first, second = _scaled_row(columns, factors, row - 1), _scaled_row(columns, factors, row)
        low, high = _rounded(first, factor) & 0xFFFF, _rounded(second, factor) << 16
        store_part(out[1 + (row >> 1)], low | high)
    if depth % 2:
        store_part(out[1 + depth // 2], _rounded(last, factor) & 0xFFFF)


@subroutine
def round_columns(columns: View, factors: View, out: View) -> None:
    """Round (depth, contiguous columns), with each row times its factor, into (words, columns)."""
    width = lanes(columns, 2)
    for first in range(0, len(columns), PIECE):
        for left in range(0, columns.shape[1], width):
            piece = columns[first : first + PIECE, left : left + width]
            target = out[words_for(first) :, left : left + piece.shape[1]]
            _round_piece_of_columns(piece, factors[first:], target)


@jit
def find_balance(matrices: View, balance: View) -> None:
    """Of (count, depth, contiguous columns): each row's largest size, and its reciprocal.

    `balance` is (2, depth). Both are 0 for a row of zeros, whatever the left operand holds there.
    NaN and Inf must spoil only their own columns, and so do not enter it.
    """
    width, depth = lanes(matrices, 2), matrices.shape[1]
    for row in range(depth):
        peak = broadcast(0, vectors(matrices, width))
        for index in range(len(matrices)):
            for first in range(0, matrices.shape[2], width):
                peak = maximum(abs(load_part(matrices[index, row, first:], width)), peak)
        balance[0, row] = max_lane(peak)
    for first in range(0, depth, width):
        peaks = load_part(balance[0, first:depth], width)
        peaks = where(peaks < math.inf, peaks, 1)
        is_usable = peaks > _LEAST_BALANCE
        store_part(balance[0, first:depth], where(is_usable, peaks, 0))
        store_part(balance[1, first:depth], where(is_usable, 1 / peaks, 0))


@jit
def _columns_as_they_are(
    left: View, right: View, _: View, __: View, ___: View
) -> tuple[View, View]:
    return left, right


@jit
def _columns_rounded(
    left: View, right: View, balance: View, left_room: View, right_room: View
) -> tuple[View, View]:
    find_balance(strided(right, (1, *right.shape), (0, *right.strides)), balance)
    round_columns(left, balance[0], left_room)
    round_columns(right, balance[1], right_room)
    return left_room[: words_for(len(left))], right_room[: words_for(len(left))]


#: `as_operands(left, right, *room_for(...))` gives both factors of `left.T @ right`, as the tiles
#: take them. So are the gradients of weights summed over the pixels.
as_operands = by_precision(3, _columns_as_they_are, _columns_rounded)


def room_for(
    dtype: torch.dtype, is_rounded: bool, depth: int, *columns: int
) -> tuple[Scratch, ...]:
    """For `as_operands` of matrices of at most this depth, with so many columns each."""
    kind, depth = (torch.int32, depth) if is_rounded else (dtype, 0)
    shapes = ((words_for(depth), round_up(count, lane_count(dtype))) for count in columns)
    return Scratch(dtype, (2, depth)), *(Scratch(kind, shape, skew=0) for shape in shapes)


@jit
def _balance_rows(task: int, matrices: View, balance: View) -> None:
    blocks = ceil_div(matrices.shape[2], _BALANCED_ROWS)
    group, first = task // blocks, task % blocks * _BALANCED_ROWS
    find_balance(matrices[group, :, first : first + _BALANCED_ROWS], balance[group, :, first:])


def balance_of(packed: Tensor, groups: int = 1) -> Tensor:
    """`find_balance` for each group of contiguous (panels, terms, depth, panel width)."""
    _, _, depth, width = packed.shape
    matrices, balance = packed.view(groups, -1, depth, width), temporary(packed, groups, 2, depth)
    tasks, cost = groups * ceil_div(depth, _BALANCED_ROWS), matrices.shape[1] * width
    launch(_balance_rows, matrices, balance, tasks=tasks, cost=4 * _BALANCED_ROWS * cost)
    return balance


@jit
def _round_panel(task: int, packed: View, balance: View, out: View) -> None:
    panel, term = task // packed.shape[1], task % packed.shape[1]
    group = panel * len(balance) // len(packed)
    round_columns(packed[panel, term], balance[group, 1], out[panel, term])


def round_panels(packed: Tensor, balance: Tensor) -> Tensor:
    """Round (panels, terms, depth, panel width) into (panels, terms, words, panel width)."""
    panels, terms, depth, width = packed.shape
    out = temporary(packed, panels, terms, words_for(depth), width, dtype=torch.int32)
    launch(_round_panel, packed, balance, out, tasks=panels * terms, cost=8 * depth * width)
    return out


@jit
def _round_pixels(task: int, images: View, balance: View, out: View) -> None:
    runs, (groups, _, channels) = ceil_div(images.shape[2], _RUN), balance.shape
    line, left, words = task // runs, task % runs * _RUN, out.shape[3] // groups
    image, row = line // images.shape[1], line % images.shape[1]
    for group in range(groups):
        pixels = images[image, row, left : left + _RUN, group * channels :]
        round_rows(pixels, balance[group, 0], out[image, row, left:, group * words :])


def round_images(images: Tensor, balance: Tensor) -> Tensor:
    """Round each group of each pixel of (image, row, column, contiguous channel)."""
    (count, rows, columns, channels), (groups, _, depth) = images.shape, balance.shape
    out = temporary(images, count, rows, columns, groups * words_for(depth), dtype=torch.int32)
    tasks, cost = count * rows * ceil_div(columns, _RUN), 16 * min(columns, _RUN) * channels
    launch(_round_pixels, images, balance, out, tasks=tasks, cost=cost)
    return out
