"""The register-tile matrix product.

The right-hand matrix and the result are cut into panels two registers wide. A tile of 6 rows then
takes 12 accumulators, which with one row of the panel and one broadcast value is 15 of AVX2's 16
registers, and hides the latency of two FMA units. AVX-512 has 32, and so room for a panel of four,
which reads the left-hand matrix half as often.

Integer operands with a float result are those of `rounding.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils, types

from mlfast.kernels.cpu.compiler.jit import jit, overloaded, subroutine
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.gemm.rounding import PIECE_WORDS
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import (
    VectorType,
    as_floats,
    broadcast,
    coerce,
    convert,
    lanes,
    shuffle,
    sum_each,
)
from mlfast.kernels.cpu.target import (
    CACHE_LINE,
    CPU_FEATURES,
    REGISTER_COUNT,
    VECTOR_BITS,
    lane_count,
)
from mlfast.kernels.cpu.view import View, item_bytes, moved, prefetch, strided, vectors

PANEL_REGISTERS = 2
MULTIPLIES_BYTES = VECTOR_BITS == 512 and bool(CPU_FEATURES.get("avx512vnni"))
TALL_TILE = 6
SHORT_TILE = 4  # with tall tiles, covers every even number of rows from 4 up
DOT_ROWS = 4  # by 3 columns, these too are 12 accumulators
_STEPS_AT_ONCE = 4  # of the depth: a loop around each would be a quarter of the instructions


def panel_width(dtype: torch.dtype) -> int:
    """The columns in one panel."""
    return PANEL_REGISTERS * lane_count(dtype)


@jit
def tileable(rows: int) -> int:
    """The smallest number of rows, at least `rows`, that `multiply` accepts."""
    return round_up(rows, 2) if rows > SHORT_TILE else SHORT_TILE


@jit
def tile_height(rows: int) -> int:
    """Of the next tile, when this `tileable` number of rows is left."""
    return TALL_TILE if rows == TALL_TILE or rows >= TALL_TILE + SHORT_TILE else SHORT_TILE


@jit
def pace_for(panel: View, rows: int) -> int:
    """The bytes to fetch in each step, for the next panel to arrive during this one's tiles."""
    row_bytes = panel.strides[0] * item_bytes(panel)
    return min(ceil_div(row_bytes, max(rows // TALL_TILE, 1)), CACHE_LINE)


@jit
def panels(matrix: View) -> View:
    """View the last axis as vectors one panel wide."""
    return vectors(matrix, lanes(matrix, PANEL_REGISTERS))


def _emit_byte_dots(builder: Any, signed: Any, shifted: Any, total: Any) -> Any:
    """The instruction takes one register, and one of its factors without a sign."""
    unsigned = builder.xor(shifted, shifted.type([0x80808080] * shifted.type.count))
    register, halves = ir.VectorType(cgutils.int32_t, 16), []
    kind = ir.FunctionType(register, [register] * 3)
    dots = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512.vpdpbusd.512")
    for start in (0, 16):
        order = [*range(start, start + 16)]
        parts = [shuffle(builder, value, value, order) for value in (total, unsigned, signed)]
        halves.append(builder.call(dots, parts))
    return shuffle(builder, halves[0], halves[1], [*range(32)])


@primitive
def _multiply_add(scalar: types.Number, vector: VectorType, _: VectorType) -> Lowering:
    """total + scalar * vector. An int32 stands for two int16, and the product is their dot.

    Where `MULTIPLIES_BYTES`, a uint32 stands for four int8, and those of `vector` have 128 added.
    """

    def emit(context: Any, builder: Any, left: Any, right: Any, total: Any) -> Any:
        left = coerce(context, builder, left, scalar, vector)
        if vector.is_float:
            return builder.fadd(
                total, builder.fmul(left, right, flags=["contract"]), flags=["contract"]
            )
        if not vector.is_signed:
            return _emit_byte_dots(builder, left, right, total)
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


class Streamed(NamedTuple):
    """A left-hand matrix, for a product whose right-hand ones come from beyond the cache."""

    matrix: View
    upcoming: int  # the address of what the caller reads next, and so is worth fetching
    pace: int  # bytes to fetch from there, for each step of the depth


class Gathered(NamedTuple):
    """Left-hand matrices whose rows may be anywhere, as the pixels under a kernel's taps are."""

    addresses: View  # (terms, rows)
    offsets: View  # in scalars, from a row's address to each of its values
    line: View  # a contiguous view of the rows' type, as long as the offsets reach
    start: int  # added to each offset
    upcoming: int
    pace: int
    is_dense: bool  # whether each offset is 1 more than the last


@jit
def _strided_row(lefts: View, term: int, row: int) -> View:
    return lefts[term, row]


@jit
def _streamed_row(lefts: Streamed, term: int, row: int) -> View:
    return strided(lefts.matrix[row], (lefts.matrix.shape[1],), (1,))


@jit
def _gathered_row(lefts: Gathered, term: int, row: int) -> View:
    addresses = strided(lefts.addresses[term], (lefts.addresses.shape[1],), (1,))
    start = addresses[row] + lefts.start * item_bytes(lefts.line)
    return strided(moved(lefts.line, start), lefts.line.shape, (1,))


@jit
def _strided_step(lefts: View, step: int, k: int) -> int:
    return k


@jit
def _streamed_step(lefts: Streamed, step: int, k: int) -> int:
    prefetch(moved(lefts.matrix, lefts.upcoming + (step + k) * lefts.pace))
    return k


@jit
def _gathered_step(lefts: Gathered, step: int, k: int) -> int:
    prefetch(moved(lefts.line, lefts.upcoming + (step + k) * lefts.pace))
    return strided(lefts.offsets, lefts.offsets.shape, (1,))[k]


@jit
def _has_any_strides(_: Any) -> bool:
    return False


@jit
def _is_contiguous(_: Streamed) -> bool:
    return True


@jit
def _has_dense_offsets(lefts: Gathered) -> bool:
    return lefts.is_dense


class _Reader(NamedTuple):
    """How a tile reads one kind of left-hand matrices."""

    row_of: Callable[..., View]
    step_to: Callable[..., int]  # gives the column of a step, and fetches ahead
    is_dense: Callable[..., bool] = _has_any_strides  # successive steps read successive scalars


_STRIDED = _Reader(_strided_row, _strided_step)
_STREAMED = _Reader(_streamed_row, _streamed_step, _is_contiguous)
_GATHERED = _Reader(_gathered_row, _gathered_step, _has_dense_offsets)


def _tile_in_registers(rows: int, reader: _Reader) -> Any:
    row_of, step_to, is_dense = reader
    steps_per_fetch = (
        2 if rows == TALL_TILE and REGISTER_COUNT == 16 else 1
    )  # its panels are narrow

    @jit
    def add_step(tile: Any, left: Any, column: int, factors: Any) -> Any:
        return tuple(_multiply_add(left[row][column], factors, tile[row]) for row in range(rows))

    @jit
    def add_steps(tile: Any, lefts: Any, left: Any, panel: View, k: int, step: int) -> Any:
        while is_dense(lefts) and k + _STEPS_AT_ONCE <= len(panel):
            column = step_to(lefts, step, k)
            for later in unrolled(steps_per_fetch, _STEPS_AT_ONCE, steps_per_fetch):
                step_to(lefts, step, k + later)
            for later in unrolled(_STEPS_AT_ONCE):
                tile = add_step(tile, left, column + later, panel[k + later])
            k += _STEPS_AT_ONCE
        for last in range(k, len(panel)):
            tile = add_step(tile, left, step_to(lefts, step, last), panel[last])
        return tile

    @jit
    def plain(lefts: Any, top: int, rights: View, like: Any, step: int) -> Any:
        tile = tuple(broadcast(0, like) for _ in range(rows))
        for term in range(len(rights)):
            left = tuple(row_of(lefts, term, top + row) for row in range(rows))
            tile = add_steps(tile, lefts, left, rights[term], 0, step + term * rights.shape[1])
        return tile

    @jit
    def piece(lefts: Any, top: int, term: int, panel: View, first: int, step: int) -> Any:
        """The sums of one piece, and their units."""
        left = tuple(row_of(lefts, term, top + row) for row in range(rows))
        sums = tuple(broadcast(0, panel) for _ in range(rows))
        sums = add_steps(sums, lefts, left, panel[: first + PIECE_WORDS], first + 1, step)
        column = step_to(lefts, step, first)
        units = tuple(as_floats(broadcast(left[row][column], panel)) for row in range(rows))
        return sums, tuple(units[row] * as_floats(panel[first]) for row in range(rows))

    @jit
    def rounded(lefts: Any, top: int, rights: View, like: Any, step: int) -> Any:
        # The first piece goes apart, so that a tile with no other never leaves the registers.
        sums, units = piece(lefts, top, 0, rights[0], 0, step)
        tile = tuple(convert(sums[row], like) * units[row] for row in range(rows))
        for term in range(len(rights)):
            for first in range(0 if term else PIECE_WORDS, rights.shape[1], PIECE_WORDS):
                start = step + term * rights.shape[1]
                sums, units = piece(lefts, top, term, rights[term], first, start)
                tile = tuple(
                    tile[row] + convert(sums[row], like) * units[row] for row in range(rows)
                )
        return tile

    return overloaded(
        lambda _, __, rights, like, ___: plain if rights.scalar == like.scalar else rounded
    )


def _tile_product(rows: int, reader: _Reader) -> Any:
    in_registers = _tile_in_registers(rows, reader)

    @jit
    def product(lefts: Any, top: int, rights: View, out: View, accumulate: bool, step: int) -> None:
        tile = in_registers(lefts, top, rights, out, step)
        if accumulate:
            tile = tuple(tile[row] + out[top + row] for row in range(rows))
        for row in unrolled(rows):
            out[top + row] = tile[row]

    return product


def _column_of_tiles(reader: _Reader) -> Any:
    tall, short = (_tile_product(rows, reader) for rows in (TALL_TILE, SHORT_TILE))

    @jit
    def products(lefts: Any, rights: View, out: View, accumulate: bool) -> None:
        row, rows, step = 0, len(out), 0
        while tile_height(rows - row) == TALL_TILE:
            tall(lefts, row, rights, out, accumulate, step)
            row, step = row + TALL_TILE, step + rights.shape[0] * rights.shape[1]
        while row < rows:
            short(lefts, row, rights, out, accumulate, step)
            row, step = row + SHORT_TILE, step + rights.shape[0] * rights.shape[1]

    return products


#: `multiply_sum(lefts, rights, out, accumulate)` is `out = Σ lefts[t] @ rights[t]`, or `out +=`.
#: lefts: (terms, rows, depth) scalars, any strides. rights: (terms, depth) vectors, a panel each.
#: out: (rows,) vectors, where rows is `tileable`.
multiply_sum = _column_of_tiles(_STRIDED)

_multiply_streamed = _column_of_tiles(_STREAMED)

#: `tall_gathered(lefts, top, rights, like, step)` returns the sums of one tile, a vector a row.
tall_gathered = _tile_in_registers(TALL_TILE, _GATHERED)
#: `short_gathered(lefts, top, rights, out, accumulate, step)` stores those of a short one.
short_gathered = _tile_product(SHORT_TILE, _GATHERED)


@subroutine
def multiply(left: View, panel: View, out: View, accumulate: bool) -> None:
    """`multiply_sum` with one term."""
    lefts = strided(left, (1, *left.shape), (0, *left.strides))
    multiply_sum(lefts, strided(panel, (1, len(panel)), (0, panel.strides[0])), out, accumulate)


@jit
def multiply_streamed(left: View, panel: View, out: View, accumulate: bool, upcoming: int) -> None:
    """`multiply` of contiguous rows and a contiguous panel, which fetches the next panel."""
    width = len(broadcast(0, panel))
    rights = strided(panel, (1, len(panel)), (0, width))
    _multiply_streamed(Streamed(left, upcoming, pace_for(panel, len(out))), rights, out, accumulate)


class Foresighted(NamedTuple):
    """Left-hand matrices of any strides, for a product that fetches the next one's operands."""

    matrices: View
    upcoming: int
    pace: int  # bytes, for each step of the depth


@jit
def _foresighted_row(lefts: Foresighted, term: int, row: int) -> View:
    return lefts.matrices[term, row]


@jit
def _foresighted_step(lefts: Foresighted, step: int, k: int) -> int:
    prefetch(moved(lefts.matrices, lefts.upcoming + (step + k) * lefts.pace))
    return k


#: `multiply_sum` of `Foresighted` matrices.
multiply_foresighted = _column_of_tiles(_Reader(_foresighted_row, _foresighted_step))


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
