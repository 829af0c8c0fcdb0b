"""The gradients of an SVD and of polar factors, a matrix to a lane.

ops/svd_derivatives.py has the formulas. A wide matrix is treated as its transpose, so the vectors
here, which lie in rows, are the long ones and the short ones.
"""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu import groups
from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.eigh.gradient import (
    Spectrum,
    divide_by_gaps,
    load_spectrum,
    raise_errors,
    raise_sizes,
)
from mlfast.kernels.cpu.groups import dot, load, matrix, multiply, peak, store
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, broadcast, float_format, maximum, sqrt, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View
from mlfast.kernels.eigh_ties import CLOSE, NOISE, REPEATED


class _Work(NamedTuple):
    """Buffers, by their size."""

    tables: View
    squares: View
    lines: View


@jit
def _reciprocal(total: Vector, blur: Vector, numerator: Vector, noise: Vector) -> Vector:
    """1 / total. Where that is 1 / 0, it is 0 if the numerator is too, and else NaN."""
    is_flat = (abs(numerator) <= noise) & (total <= REPEATED * blur)
    return where(is_flat, 0, where(total <= NOISE * blur, math.nan, 1 / total))


@subroutine
def _assemble(long: View, d_long: View, spectrum: Spectrum, has_d_long: bool, work: _Work) -> None:
    """Make `d_long` the matrix's gradient times the short vectors.

    `work.squares` holds long d_longᵀ, the part over the gaps, and the part to go over the sums.
    """
    values, d_values, errors, sizes, _, eps = spectrum
    (count, length), noise = long.shape, CLOSE * eps * peak(sizes)
    turn, inner = matrix(work.squares[0], count, count), matrix(work.squares[1], count, count)
    twist = matrix(work.squares[2], count, count)
    for i in range(count):
        for j in range(i):
            skew, blur = 0.5 * (twist[i, j] - twist[j, i]), maximum(errors[i], errors[j])
            skew *= _reciprocal(values[i] + values[j], blur, skew, noise)
            inner[i, j] += skew
            inner[j, i] -= skew
    leaves_span = has_d_long and length > count
    if leaves_span:
        outside = matrix(work.tables[3], count, length)
        multiply(turn.T, long, outside, False, False)
        for i in range(count):
            for j in range(length):
                d_long[i, j] -= outside[i, j]
            factor = _reciprocal(values[i], errors[i], sqrt(dot(d_long[i], d_long[i])), noise)
            factor = where((factor == 0) & (d_values[i] != 0), math.nan, factor)
            groups.scale(d_long[i], factor, d_long[i])
    multiply(inner.T, long, d_long, leaves_span, False)


@jit
def _spectrum(
    saved: tuple[View, ...], long: View, short: View, group: int, work: _Work
) -> Spectrum:
    spectrum = load_spectrum(saved[0], saved[1], group, work.lines, float_format(long).eps)
    raise_errors(spectrum.values, long, spectrum.errors)
    raise_errors(spectrum.values, short, spectrum.errors)
    return spectrum


@jit
def _svd_gradient(group: int, saved: tuple[View, ...], out: View, work: _Work) -> None:
    (_, _, longs, shorts, d_longs, d_shorts), (_, m, n) = saved, out.shape
    long, short = load(longs, group, work.tables[0]), load(shorts, group, work.squares[3])
    d_long, d_short = load(d_longs, group, work.tables[1]), load(d_shorts, group, work.tables[2])
    spectrum, count = _spectrum(saved, long, short, group, work), len(short)
    turn, inner = matrix(work.squares[0], count, count), matrix(work.squares[1], count, count)
    twist = matrix(work.squares[2], count, count)
    if len(d_longs) + len(d_shorts) > 0:
        raise_sizes(d_long, spectrum.sizes)
        raise_sizes(d_short, spectrum.sizes)
        multiply(long, d_long.T, turn, False, False)
        multiply(short, d_short.T, twist, False, False)
        for i in range(count):
            for j in range(count):
                inner[i, j], twist[i, j] = turn[i, j] + twist[i, j], turn[i, j] - twist[i, j]
        divide_by_gaps(inner, spectrum)
        _assemble(long, d_long, spectrum, len(d_longs) > 0, work)
    else:
        for i in range(count):
            groups.scale(long[i], spectrum.d_values[i], d_long[i])
    gradient = matrix(work.tables[2], m, n)
    multiply(d_long.T, short, gradient if m >= n else gradient.T, False, False)
    store(work.tables[2], out, group)


@jit
def _polar_gradient(group: int, saved: tuple[View, ...], out: View, work: _Work) -> None:
    (_, _, longs, shorts, d_orthogonals, d_stretches), (_, m, n) = saved, out.shape
    long, short = load(longs, group, work.tables[0]), load(shorts, group, work.squares[3])
    spectrum, count = _spectrum(saved, long, short, group, work), len(short)
    left, right = (long, short) if m >= n else (short, long)
    change, d_long = (
        load(d_orthogonals, group, work.tables[2]),
        matrix(work.tables[1], count, max(m, n)),
    )
    stretched, weighted = matrix(work.tables[4], count, n), matrix(work.tables[1], count, n)
    if len(d_stretches) > 0:  # P = UᵀA
        d_stretch = load(d_stretches, group, work.tables[3])
        groups.symmetrize(d_stretch)
        multiply(right, d_stretch, stretched, False, False)
        for i in range(count):
            groups.scale(stretched[i], spectrum.values[i], weighted[i])
        multiply(left.T, weighted, change, True, False)

    tall = change if m >= n else change.T
    turn, inner = matrix(work.squares[0], count, count), matrix(work.squares[1], count, count)
    multiply(short, tall.T, d_long, False, False)
    multiply(long, d_long.T, turn, False, False)
    raise_sizes(d_long, spectrum.sizes)
    for i in range(count):
        groups.scale(turn[i], broadcast(2, turn), matrix(work.squares[2], count, count)[i])
        for j in range(count):
            inner[i, j] = 0
    _assemble(long, d_long, spectrum, True, work)
    multiply(d_long.T, short, tall, False, False)
    if len(d_stretches) > 0:
        multiply(left.T, stretched, change, True, False)
    store(work.tables[2], out, group)


def _run(kernel: object, u: Tensor, vh: Tensor, saved: tuple[Tensor, ...], largest: int) -> Tensor:
    (batch, m, count), n, dtype = u.shape, vh.shape[2], u.dtype
    out = temporary(u, batch, m, n)
    sizes = (5, largest), (4, count * count), (3, 2 * count)
    work = _Work(*(groups.buffers(dtype, *size) for size in sizes))
    launch(kernel, saved, out, work, **groups.tasks(u, m * n * (6 * count + 40)))  # type: ignore[arg-type]
    return out


def _long_first(u: Tensor, vh: Tensor) -> tuple[Tensor, Tensor]:
    return (u.mT, vh) if u.shape[1] >= vh.shape[2] else (vh, u.mT)


def svd_gradient(
    u: Tensor, s: Tensor, vh: Tensor, d_u: Tensor | None, d_s: Tensor | None, d_vh: Tensor | None
) -> Tensor:
    """The gradient of the matrices that have this thin SVD."""
    d_u, d_s, d_vh = map(groups.or_absent, (d_u, d_s, d_vh), (u, s, vh))
    saved = s[:, None], d_s[:, None], *_long_first(u, vh), *_long_first(d_u, d_vh)
    return _run(_svd_gradient, u, vh, saved, u.shape[1] * vh.shape[2])


def polar_gradient(
    u: Tensor, s: Tensor, vh: Tensor, d_orthogonal: Tensor | None, d_stretch: Tensor | None
) -> Tensor:
    """The gradient of the matrices, for those of their polar factors."""
    m, n = u.shape[1], vh.shape[2]
    changes = map(groups.or_absent, (d_orthogonal, d_stretch), [u.new_empty(0, m, n)] * 2)
    saved = s[:, None], s[:0, None], *_long_first(u, vh), *changes
    return _run(_polar_gradient, u, vh, saved, max(m, n) * n)
