"""Loads a group of matrices into lanes, decomposes them, and stores an SVD or polar factors."""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu import groups
from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.eigh.ties import roughen
from mlfast.kernels.cpu.groups import leading_sign, load, matrix, multiply, store, store_ranked
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, broadcast, float_format, minimum, sqrt, where
from mlfast.kernels.cpu.svd.bidiagonal import bidiagonalize, lengthen, triangularize
from mlfast.kernels.cpu.svd.qr import diagonalize
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

_LINES = 5


class _Work(NamedTuple):
    """Buffers."""

    a: View
    left: View
    right: View
    spare: View
    lines: View
    ranks: View


@jit
def _restore_length(vector: View, sign: Vector) -> None:
    """The roundings of many small rotations lean one way, and stretch it."""
    groups.scale(vector, sign / sqrt(groups.dot(vector, vector)), vector)


@subroutine
def _decompose(
    a: View, lines: View, left: View, right: View, spare: View, wants_vectors: bool
) -> Vector:
    """Factor `a` as leftᵀ diag(lines[0]) right, in any order. Returns det(left) det(right).

    A matrix that is not finite, or does not converge, gets NaN values and vectors.
    """
    if len(a) < a.shape[1]:
        a, left, right = a.T, right, left
    number, values = float_format(a), lines[0]
    factor, is_finite = groups.normalize(a, False)
    # As large as the squares allow, so that those of the smallest values do not underflow.
    headroom = number.eps / math.sqrt(number.tiny)
    for i in range(len(a)):
        groups.scale(a[i], broadcast(headroom, a), a[i])
    count, n = len(a) if wants_vectors else 0, len(values)
    square, is_tall = a, len(a) > n
    if is_tall:  # the triangle is less work, and keeps more digits of columns that fall in size
        square = matrix(spare, n, n)
        triangularize(a, lines[4], square)
    short_left, short_right = left[: min(count, n), :n], right[:count]
    bidiagonalize(square, lines, short_left, short_right)
    bases = left[:, : len(short_left)], right[:, :count]
    is_solved = is_finite & diagonalize(values, lines[1], bases[0], bases[1])
    if is_tall:
        lengthen(a, lines[4], left[:count])

    one = parity = where(is_solved, broadcast(1, a), math.nan)
    for i in range(len(values)):
        sign = where(values[i] < 0, -one, one)
        parity *= where((lines[2, i] != 0) ^ (lines[3, i] != 0), -sign, sign)
        values[i] = abs(values[i]) * (1 / headroom) * factor * one
        _restore_length(left[i, :count], sign)
        _restore_length(right[i, :count], one)
    for i in range(len(values), len(left)):
        _restore_length(left[i, :count], one)
    return parity


@jit
def _svd_of_group(
    group: int, matrices: View, is_rough: bool, out: tuple[View, ...], work: _Work
) -> None:
    (lefts, values, rights), (_, m, n) = out, matrices.shape
    left, right = matrix(work.left, lefts.shape[1], m), matrix(work.right, rights.shape[1], n)
    lines, ranks = matrix(work.lines, _LINES, min(m, n)), matrix(work.ranks, 1, max(m, n))[0]
    _decompose(load(matrices, group, work.a), lines, left, right, work.spare, len(lefts) > 0)
    groups.rank(lines[0], True, ranks)
    store_ranked(work.lines, work.ranks, work.spare, values, group)
    if len(lefts) == 0:
        return
    for i in range(max(len(left), len(right))):
        sign = leading_sign(right[i] if i < len(right) else left[i])
        if i < len(left):
            groups.scale(left[i], sign, left[i])
        if i < len(right):
            groups.scale(right[i], sign, right[i])
        if i >= min(m, n):
            ranks[i] = i
    if is_rough:
        roughen(lines[0], left, float_format(left).eps, True, 0)
        roughen(lines[0], right, float_format(right).eps, True, m * n)
    store_ranked(work.left, work.ranks, work.spare, lefts, group)
    store_ranked(work.right, work.ranks, work.spare, rights, group)


@jit
def _turn_smallest(values: View, left: View, parity: Vector) -> None:
    """Where the factors make a reflection, undo it along the direction where that costs least."""
    smallest = values[0]
    for i in range(len(values)):
        smallest = minimum(smallest, values[i])
    for i in range(len(values) - 1, -1, -1):
        sign = where(values[i] == smallest, parity, 1)
        parity, values[i] = parity * sign, values[i] * sign
        groups.scale(left[i], sign, left[i])


@jit
def _polar_of_group(
    group: int, matrices: View, is_rotation: bool, out: tuple[View, ...], work: _Work
) -> None:
    (orthogonals, stretches, lefts, values, rights), (_, m, n) = out, matrices.shape
    count = min(m, n)
    left, right = matrix(work.left, count, m), matrix(work.right, count, n)
    a, lines = load(matrices, group, work.a), matrix(work.lines, _LINES, count)
    parity = _decompose(a, lines, left, right, work.spare, True)
    if is_rotation:
        _turn_smallest(lines[0], left, parity)
    multiply(left.T, right, a, False, False)
    store(work.a, orthogonals, group)
    for i in range(count):
        groups.scale(right[i], lines[0, i], a[i])
    multiply(right.T, a[:count], matrix(work.spare, n, n), False, True)
    store(work.spare, stretches, group)
    store(work.left, lefts, group)
    store(work.lines, values, group)
    store(work.right, rights, group)


def _work(matrices: Tensor, largest: int) -> tuple[_Work, dict[str, int]]:
    """The buffers for results of up to `largest` entries, and `launch`'s options."""
    (_, m, n), dtype = matrices.shape, matrices.dtype
    sizes = m * n, largest, largest, largest, _LINES * min(m, n), max(m, n)
    cost = m * n * (20 * min(m, n) + 80)
    return _Work(*(groups.buffer(dtype, size) for size in sizes)), groups.tasks(matrices, cost)


def svd(
    matrices: Tensor, is_full: bool, wants_vectors: bool, is_rough: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and Vh of (batch, m, n). If the vectors are not wanted, theirs is an empty batch."""
    batch, m, n = matrices.shape
    lefts, rights = (
        temporary(matrices, batch * wants_vectors, side if is_full else min(m, n), side)
        for side in (m, n)
    )
    values = temporary(matrices, batch, min(m, n))
    work, size = _work(matrices, max(m, n) ** 2 if is_full else m * n)
    launch(_svd_of_group, matrices, is_rough, (lefts, values[..., None], rights), work, **size)
    return lefts.mT, values, rights


def polar(matrices: Tensor, is_rotation: bool, keeps_vectors: bool) -> tuple[Tensor, ...]:
    """The two polar factors of (batch, m, n), and an SVD in any order.

    The smallest singular value is negative where that makes a rotation.
    """
    (batch, m, n), count = matrices.shape, min(matrices.shape[1:])
    factors = temporary(matrices, batch, m, n), temporary(matrices, batch, n, n)
    lefts, rights = (temporary(matrices, batch * keeps_vectors, count, side) for side in (m, n))
    values = temporary(matrices, batch, count)
    work, size = _work(matrices, max(m, n) * n)
    out = *factors, lefts, values[:, None], rights
    launch(_polar_of_group, matrices, is_rotation, out, work, **size)
    return *factors, lefts.mT, values, rights
