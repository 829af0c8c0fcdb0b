"""The gradient of an eigendecomposition, a matrix to a lane.

It treats repeated eigenvalues as ops/eigh_derivatives.py does, which gives the reasons.
"""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu import groups
from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.groups import dot, load, matrix, multiply, peak, store
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, float_format, maximum, sqrt, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View
from mlfast.kernels.eigh_ties import CLOSE, NOISE, REPEATED


class Spectrum(NamedTuple):
    """Lines with an entry for each value."""

    values: View
    d_values: View  # zeros, unless `has_d_values`
    errors: View  # how far rounding has moved each value
    sizes: View  # the norm of each vector's gradient
    has_d_values: bool
    eps: float  # of the gradients that came in


@jit
def load_spectrum(values: View, d_values: View, group: int, lines: View, eps: float) -> Spectrum:
    """With errors and sizes of 0. `values` and `d_values` are (batch, 1, n)."""
    rest = matrix(lines[2], 2, values.shape[2])
    for i in range(values.shape[2]):
        rest[0, i] = rest[1, i] = 0
    loaded = load(values, group, lines[0])[0], load(d_values, group, lines[1])[0]
    return Spectrum(loaded[0], loaded[1], rest[0], rest[1], len(d_values) > 0, eps)


@subroutine
def raise_errors(values: View, rows: View, errors: View) -> None:
    """Add how far rounding the matrix moves each value: by the entries that its vector meets."""
    for j in range(rows.shape[1]):
        diagonal = broadcast(0, values)
        for i in range(len(rows)):
            diagonal += rows[i, j] * rows[i, j] * abs(values[i])
        diagonal *= float_format(values).eps
        for i in range(len(rows)):
            errors[i] += rows[i, j] * rows[i, j] * diagonal


@jit
def raise_sizes(d_rows: View, sizes: View) -> None:
    """Add each row's norm."""
    for i in range(len(d_rows)):
        sizes[i] += sqrt(dot(d_rows[i], d_rows[i]))


@subroutine
def divide_by_gaps(turn: View, spectrum: Spectrum) -> None:
    """Replace `turn` by its skew part over the gaps, with `d_values` on the diagonal."""
    values, d_values, errors, sizes, has_d_values, eps = spectrum
    closeness, steepest = CLOSE * eps * peak(values), peak(d_values)
    for i in range(len(values)):
        for j in range(i):
            skew, gap = 0.5 * (turn[i, j] - turn[j, i]), values[j] - values[i]
            blur, noise = maximum(errors[i], errors[j]), NOISE * eps * maximum(sizes[i], sizes[j])
            is_zero = is_flat = (abs(skew) <= noise) & (abs(gap) <= closeness)
            is_unknown = ~is_flat & (abs(gap) <= NOISE * blur)
            if has_d_values:
                is_blind = maximum(abs(turn[i, i]), abs(turn[j, j])) <= noise
                has_slope = (d_values[i] != 0) | (d_values[j] != 0)
                is_mixed = is_blind & (maximum(abs(turn[i, j]), abs(turn[j, i])) > noise)
                is_zero = is_flat & ~(has_slope | is_mixed)
                is_drowned = (abs(gap) <= REPEATED * blur) | (noise > abs(gap) * steepest)
                is_unknown |= is_flat & ~is_zero & is_drowned
            turn[i, j] = turn[j, i] = where(is_unknown, math.nan, where(is_zero, 0, skew / gap))
    for i in range(len(values)):
        turn[i, i] = d_values[i]


@jit
def pull_back(rows: View, d_rows: View, spectrum: Spectrum, spare: View, out: View) -> None:
    """The matrix's gradient, for eigenvectors in rows. `spare` may be `d_rows`."""
    raise_errors(spectrum.values, rows, spectrum.errors)
    raise_sizes(d_rows, spectrum.sizes)
    multiply(rows, d_rows.T, out, False, False)
    divide_by_gaps(out, spectrum)
    multiply(out, rows, spare, False, False)
    multiply(rows.T, spare, out, False, True)


@jit
def _eigh_gradient(
    group: int, pairs: tuple[View, ...], out: View, squares: View, lines: View
) -> None:
    (values, bases, d_values, d_bases), n = pairs, out.shape[1]
    rows, gradient = load(bases, group, squares[0]), matrix(squares[2], n, n)
    spectrum = load_spectrum(values, d_values, group, lines, float_format(out).eps)
    if len(d_bases) > 0:
        d_rows = load(d_bases, group, squares[1])
        pull_back(rows, d_rows, spectrum, d_rows, gradient)
    else:
        weighted = matrix(squares[1], n, n)
        for i in range(n):
            groups.scale(rows[i], spectrum.d_values[i], weighted[i])
        multiply(rows.T, weighted, gradient, False, True)
    store(squares[2], out, group)


def eigh_gradient(
    values: Tensor, vectors: Tensor, d_values: Tensor | None, d_vectors: Tensor | None
) -> Tensor:
    """The gradient of the matrices, (batch, n, n), that `eigh` gave these results."""
    (batch, n), dtype = values.shape, values.dtype
    d_values, d_vectors = groups.or_absent(d_values, values), groups.or_absent(d_vectors, vectors)
    pairs = values[:, None], vectors.mT, d_values[:, None], d_vectors.mT
    out = temporary(values, batch, n, n)
    work = groups.buffers(dtype, 3, n * n), groups.buffers(dtype, 3, 2 * n)
    launch(_eigh_gradient, pairs, out, *work, **groups.tasks(values, n * n * (3 * n + 30)))
    return out
