"""Groups of small matrices, one to a lane, so that each entry of a matrix is a vector.

A group lives in a buffer of (entries, lanes), row by row. `matrix` views it as vectors.
"""

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.functions import magnitude
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import (
    Vector,
    as_floats,
    broadcast,
    float_format,
    lanes,
    maximum,
    minimum,
    where,
)
from mlfast.kernels.cpu.target import REGISTER_COUNT, lane_count
from mlfast.kernels.cpu.view import View, strided, vectors
from mlfast.kernels.eigh_sign import TIE_IN_EPS

REGISTERS = 2  # a rotation is one long chain of dependent operations: run two side by side
_TILE = 3 if REGISTER_COUNT == 32 else 2  # the side of a product's tile that the registers hold
_RUN = 12  # terms of a long sum that are added apart, so that equal ones do not pile up rounding
_MOST_SORTED_IN_LANES = 6  # rows: that moves n³ vectors, where scattering moves n² scalars a lane


def group_size(dtype: torch.dtype) -> int:
    """How many matrices are in a group."""
    return REGISTERS * lane_count(dtype)


def buffer(dtype: torch.dtype, entries: int) -> Scratch:
    """Room for a group of matrices."""
    return Scratch(dtype, (entries, group_size(dtype)), is_zeroed=False)


def buffers(dtype: torch.dtype, count: int, entries: int) -> Scratch:
    """Room for `count` groups of matrices."""
    return Scratch(dtype, (count, entries, group_size(dtype)), skew=0, is_zeroed=False)


def tasks(batch: Tensor, cost: int, dtype: torch.dtype | None = None) -> dict[str, int]:
    """`launch`'s options for a task per group, given the operations for one matrix."""
    size = group_size(dtype or batch.dtype)
    return {"tasks": ceil_div(len(batch), size), "cost": size * cost}


def or_absent(batch: Tensor | None, like: Tensor) -> Tensor:
    """A batch that is not given has no members, so it loads as zeros and stores nothing."""
    return like[:0] if batch is None else batch


@jit
def matrix(buffer: View, rows: int, columns: int) -> View:
    """The group in `buffer`."""
    width = buffer.shape[1]
    entries = vectors(buffer, lanes(buffer, REGISTERS))
    return strided(entries, (rows, columns), (columns * width, width))


@jit
def _members(batch: View, group: int, buffer: View) -> View:
    return batch[group * buffer.shape[1] :][: buffer.shape[1]]


@subroutine
def fill(batch: View, group: int, buffer: View) -> None:
    """Copy a group of `batch`, (count, rows, columns). Lanes past its end get zeros."""
    members, width = _members(batch, group, buffer), buffer.shape[1]
    (count, rows, columns), (apart, down, across) = members.shape, members.strides
    target = strided(buffer, (rows, columns, width), (columns * width, width, 1))
    if rows == 1 or down == columns * across:
        copy(strided(members, (rows * columns, count), (across, apart)), buffer)
    elif across <= down:
        for i in range(rows):
            copy(members[:, i].T, target[i])
    else:
        for j in range(columns):
            copy(members[:, :, j].T, target[:, j])
    clear(buffer[: rows * columns, count:])


@jit
def load(batch: View, group: int, buffer: View) -> View:
    """`fill` the buffer, and return its `matrix`."""
    fill(batch, group, buffer)
    return matrix(buffer, batch.shape[1], batch.shape[2])


@subroutine
def store(buffer: View, batch: View, group: int) -> None:
    """The inverse of `fill`, for a contiguous batch."""
    members = _members(batch, group, buffer)
    count, entries = len(members), batch.shape[1] * batch.shape[2]
    copy(buffer[:entries, :count].T, strided(members, (count, entries), (entries, 1)))


@subroutine
def multiply(left: View, right: View, out: View, accumulate: bool, is_symmetric: bool) -> None:
    """`out = left @ right`, or `out +=`. Of a symmetric result, one triangle is worked out."""
    rows, columns = out.shape
    for top in range(0, rows, _TILE):
        # A tile that hangs over the edge repeats the last row or column.
        i = tuple(min(top + r, rows - 1) for r in range(_TILE))
        for first in range(0, top + 1 if is_symmetric else columns, _TILE):
            j = tuple(min(first + c, columns - 1) for c in range(_TILE))
            tile = tuple(broadcast(0, out) for _ in range(_TILE**2))
            if accumulate:
                tile = tuple(out[i[t // _TILE], j[t % _TILE]] for t in range(_TILE**2))
            for k in range(len(right)):
                a = tuple(left[i[r], k] for r in range(_TILE))
                b = tuple(right[k, j[c]] for c in range(_TILE))
                tile = tuple(tile[t] + a[t // _TILE] * b[t % _TILE] for t in range(_TILE**2))
            for t in unrolled(_TILE**2):
                out[i[t // _TILE], j[t % _TILE]] = tile[t]
    for row in range(rows if is_symmetric else 0):
        for column in range(row):
            out[column, row] = out[row, column]


@jit
def dot(x: View, y: View) -> Vector:
    """The inner product of two lines."""
    total = broadcast(0, x)
    for start in range(0, len(x), _RUN):
        run = x[start] * y[start]
        for i in range(start + 1, min(start + _RUN, len(x))):
            run += x[i] * y[i]
        total += run
    return total


@jit
def scale(line: View, factor: Vector, out: View) -> None:
    """`out = factor * line`."""
    for i in range(len(line)):
        out[i] = factor * line[i]


@jit
def peak(line: View) -> Vector:
    """The largest magnitude."""
    largest = broadcast(0, line)
    for i in range(len(line)):
        largest = maximum(largest, abs(line[i]))
    return largest


@jit
def symmetrize(a: View) -> None:
    """`a = (a + aᵀ) / 2`."""
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = a[j, i] = 0.5 * a[i, j] + 0.5 * a[j, i]


@jit
def normalize(a: View, is_lower_triangle: bool) -> tuple[Vector, Vector]:
    """Scale each matrix to near 1 by a power of two, and zero the non-finite ones.

    Returns the factor that undoes the scaling, and the mask of finite matrices.
    """
    number, largest = float_format(a), magnitude(a[0, 0])
    for i in range(len(a)):
        for j in range(i + 1 if is_lower_triangle else a.shape[1]):
            largest = maximum(largest, magnitude(a[i, j]))
    exponent = largest >> number.mantissa_bits
    is_finite = exponent <= 2 * number.exponent_bias
    exponent = maximum(1, minimum(exponent, 2 * number.exponent_bias - 1))  # both factors normal
    factor = as_floats((2 * number.exponent_bias - exponent) << number.mantissa_bits)
    for i in range(len(a)):
        for j in range(i + 1 if is_lower_triangle else a.shape[1]):
            a[i, j] = where(is_finite, a[i, j] * factor, 0)
    return as_floats(exponent << number.mantissa_bits), is_finite


@jit
def leading_sign(line: View) -> Vector:
    """The sign of the first entry that has the largest magnitude, or ties with it."""
    return sign_within(line, float_format(line).eps)


@jit
def sign_within(line: View, eps: float) -> Vector:
    """`leading_sign`, for entries that have the rounding errors of another format."""
    leader = peak(line)
    tied = leader * (1 - TIE_IN_EPS * eps)
    for j in range(len(line) - 1, -1, -1):
        leader = where(abs(line[j]) >= tied, line[j], leader)
    return where(leader < 0, broadcast(-1, leader), 1)


@jit
def rank(keys: View, is_descending: bool, ranks: View) -> None:
    """Each key's position after a stable sort. Keys that are all NaN keep their places."""
    for i in range(len(keys)):
        ranks[i] = i
    for i in range(len(keys)):
        key, position = keys[i], ranks[i]
        for j in range(i):
            is_inverted = keys[j] < key if is_descending else keys[j] > key
            step = where(is_inverted, broadcast(1, key), 0)
            position -= step
            ranks[j] += step
        ranks[i] = position


@jit
def reorder(rows: View, ranks: View, out: View) -> None:
    """Move each row to its rank, as far as `out` has room."""
    for position in range(len(out)):
        for j in range(rows.shape[1]):
            entry = rows[0, j]
            for i in range(1, len(rows)):
                entry = where(ranks[i] == position, rows[i, j], entry)
            out[position, j] = entry


@subroutine
def store_ranked(buffer: View, ranks: View, spare: View, batch: View, group: int) -> None:
    """`store`, with each row at the position that the buffer `ranks` gives it."""
    members, (_, rows, columns) = _members(batch, group, buffer), batch.shape
    if rows <= _MOST_SORTED_IN_LANES:
        order = matrix(ranks, 1, rows)[0]
        reorder(matrix(buffer, rows, columns), order, matrix(spare, rows, columns))
        store(spare, batch, group)
        return
    for i in range(rows):
        for lane in range(len(members)):
            row = members[lane, int(ranks[i, lane])]
            for j in range(columns):
                row[j] = buffer[i * columns + j, lane]
