"""Principal components of small problems, one to a lane: covariance and eigenpairs in one kernel.

The arithmetic is float64 whatever the data. That costs little beside reading it, and the squares of
float32 data then lose no variance that it holds, as those of a flat point cloud would.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu import groups
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.covariance.small import centre_column
from mlfast.kernels.cpu.eigh.gradient import Spectrum, pull_back
from mlfast.kernels.cpu.eigh.solver import LINES, solve, solving_cost
from mlfast.kernels.cpu.eigh.ties import roughen
from mlfast.kernels.cpu.groups import REGISTERS, fill, load, matrix, multiply, reorder, store
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    convert,
    float_format,
    lanes,
    maximum,
    minimum,
    sqrt,
    where,
)
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors


class _Work(NamedTuple):
    staging: View  # a buffer in the data's dtype
    tables: View  # buffers of n x d
    squares: View  # of d x d
    lines: View


@jit
def _read(batch: View, group: int, work: _Work, buffer: View) -> View:
    """`load`, into float64."""
    fill(batch, group, work.staging)
    source, target = vectors(work.staging, lanes(buffer, REGISTERS)), matrix(buffer, 1, len(buffer))
    for i in range(batch.shape[1] * batch.shape[2]):
        target[0, i] = convert(source[i, 0], buffer)
    return matrix(buffer, batch.shape[1], batch.shape[2])


@jit
def _write(buffer: View, work: _Work, batch: View, group: int) -> None:
    """`store`, from float64."""
    target, source = vectors(work.staging, lanes(buffer, REGISTERS)), matrix(buffer, 1, len(buffer))
    for i in range(batch.shape[1] * batch.shape[2]):
        target[i, 0] = convert(source[0, i], batch)
    store(work.staging, batch, group)


@jit
def _centred(x: View, shares: View, group: int, work: _Work) -> tuple[View, View, Vector]:
    """The centred rows times the roots of their shares, those shares, and the scatter's divisor.

    The means are left in `work.lines[0]`.
    """
    rows, (_, n, d) = _read(x, group, work, work.tables[0]), x.shape
    means, weights = matrix(work.lines[0], 1, d)[0], matrix(work.tables[1], 1, n)[0]
    divisor, earlier = broadcast(n - 1, means), broadcast(0, means)
    if len(shares) == 0:
        for j in range(d):
            origin = rows[0, j]
            means[j] = origin + centre_column(rows[:, j], weights, False, origin)
        return rows, weights, divisor
    _read(shares, group, work, work.tables[1])
    divisor, heaviest = earlier, groups.peak(weights)
    for i in range(n):  # 1 - Σ s², as twice the sum over pairs, which does not cancel
        divisor, earlier = divisor + 2 * earlier * weights[i], earlier + weights[i]
    for j in range(d):
        origin = rows[0, j]
        for i in range(n):
            origin = where(weights[i] == heaviest, rows[i, j], origin)
        means[j] = origin + centre_column(rows[:, j], weights, True, origin)
    return rows, weights, divisor


@jit
def _is_lost(values: View, columns: View, count: int, error: float, floor: float) -> Vector:
    """Whether an SVD would do better on one of the first `count` values, as in `is_resolved`."""
    smallest, varying = broadcast(math.inf, values), broadcast(0, values)
    for j in range(len(columns)):
        smallest = where(columns[j] > 0, minimum(smallest, columns[j]), smallest)
        varying += where(columns[j] > 0, broadcast(1, values), 0)
    is_lost = (values[0] != values[0]) & (groups.dot(columns, columns) < math.inf)  # no convergence
    for i in range(count):
        is_lost |= (varying > i) & (maximum(floor * smallest, values[i]) < error * values[0])
    return is_lost


@jit
def _components_of_group(
    group: int,
    x: View,
    shares: View,
    limits: tuple[float, float],
    out: tuple[View, ...],
    work: _Work,
) -> None:
    (components, variances, means, lost, all_values, all_rows), (_, n, d) = out, x.shape
    rows, _, divisor = _centred(x, shares, group, work)
    _write(work.lines[0], work, means, group)
    a, lines = matrix(work.squares[0], d, d), matrix(work.lines[0], LINES, d)
    columns, values = matrix(work.lines[1], 1, d)[0], matrix(work.lines[2], d, 1)
    multiply(rows.T, rows, a, False, True)
    for j in range(d):
        columns[j] = a[j, j] / divisor
    solve(a, lines, True)

    for i in range(d):
        lines[0, i] = maximum(0, lines[0, i] / divisor)
        sign = groups.sign_within(a[i], float_format(x).eps)
        groups.scale(a[i], where(lines[0, i] >= 0, sign, math.nan), a[i])
    if len(all_rows) > 0:  # they are kept for a gradient
        roughen(lines[0], a, float_format(x).eps, False, 0)
    groups.rank(lines[0], True, lines[1])
    reorder(lines[:1].T, lines[1], values)
    k = components.shape[1]
    reorder(a, lines[1], matrix(work.squares[1], d if len(all_rows) > 0 else k, d))
    is_lost = _is_lost(values[:, 0], columns, min(k, n - 1), limits[0], limits[1])
    columns[0] = where(is_lost, broadcast(1, columns), 0)
    _write(work.lines[1], work, lost, group)
    _write(work.lines[2], work, variances, group)
    _write(work.squares[1], work, components, group)
    store(work.lines[2], all_values, group)
    store(work.squares[1], all_rows, group)


@jit
def _padded(batch: View, group: int, work: _Work, buffer: View, rows: int) -> View:
    """`_read`, with zeros down to this many rows."""
    whole = matrix(buffer, rows, _read(batch, group, work, buffer).shape[1])
    for i in range(batch.shape[1], rows):
        for j in range(whole.shape[1]):
            whole[i, j] = 0
    return whole


@jit
def _components_gradient(
    group: int, x: View, shares: View, saved: tuple[View, ...], out: View, work: _Work
) -> None:
    (all_values, all_rows, d_components, d_variances, d_means), (_, n, d) = saved, x.shape
    rows, weights, divisor = _centred(x, shares, group, work)
    values, basis = (
        load(all_values, group, work.lines[0])[0],
        load(all_rows, group, work.squares[0]),
    )
    d_values = _padded(d_variances, group, work, work.lines[1], d)[:, 0]
    d_basis, rest = (
        _padded(d_components, group, work, work.squares[1], d),
        matrix(work.lines[2], 2, d),
    )
    for j in range(d):
        rest[0, j] = rest[1, j] = 0
    d_scatter, has_d_values = matrix(work.squares[2], d, d), len(d_variances) > 0
    if len(d_components) > 0:
        spectrum = Spectrum(values, d_values, rest[0], rest[1], has_d_values, float_format(x).eps)
        pull_back(basis, d_basis, spectrum, d_basis, d_scatter)
    else:
        for i in range(d):
            groups.scale(basis[i], d_values[i], d_basis[i])
        multiply(basis.T, d_basis, d_scatter, False, True)

    d_x, d_mean = matrix(work.tables[2], n, d), _read(d_means, group, work, work.lines[0])[0]
    multiply(rows, d_scatter, d_x, False, False)
    factor, share = 2 / divisor, broadcast(1 / n, divisor)
    for i in range(n):
        if len(shares) > 0:
            factor, share = 2 * sqrt(weights[i]) / divisor, weights[i]
        for j in range(d):
            d_x[i, j] = factor * d_x[i, j] + share * d_mean[j]
    _write(work.tables[2], work, out, group)


def _launch(kernel: object, x: Tensor, shares: Tensor | None, *arguments: object) -> None:
    _, n, d = x.shape
    work = _Work(
        Scratch(x.dtype, (max(n, d) * d, groups.group_size(torch.float64)), is_zeroed=False),
        *(groups.buffers(torch.float64, 3, size) for size in (n * d, d * d, LINES * d)),
    )
    size = groups.tasks(x, solving_cost(d) + n * d * (d + 8), torch.float64)
    launch(kernel, x, groups.or_absent(shares, x[..., 0])[:, None], *arguments, work, **size)  # type: ignore[arg-type]


def components(
    x: Tensor, shares: Tensor | None, k: int, keeps_pairs: bool, error: float, floor: float
) -> tuple[Tensor, ...]:
    """Return k components, their variances, the mean, a flag and, in float64, all eigenpairs.

    x: (batch, n, d). The flag is 1 if a variance is below `error` times the largest, and so is
    `floor` times the smallest column's.
    """
    (batch, _, d), kept = x.shape, len(x) * keeps_pairs
    rows, variances, means, lost = (temporary(x, batch, *s) for s in ((k, d), (k,), (d,), (1, 1)))
    values, bases = (temporary(x, kept, *s, dtype=torch.float64) for s in ((1, d), (d, d)))
    out = rows, variances[:, None], means[:, None], lost, values, bases
    _launch(_components_of_group, x, shares, (error, floor), out)
    return rows, variances, means, lost.view(batch), values, bases


def components_gradient(
    x: Tensor,
    shares: Tensor | None,
    values: Tensor,
    bases: Tensor,
    d_components: Tensor | None,
    d_variances: Tensor | None,
    d_means: Tensor | None,
) -> Tensor:
    """The gradient of `x`, for those of the first three results of `components`."""
    gradients = (
        groups.or_absent(d_components, x[:, :1]),
        groups.or_absent(d_variances, x[:, 0])[..., None],
        groups.or_absent(d_means, x[:, 0])[:, None],
    )
    out = temporary(x, *x.shape)
    _launch(_components_gradient, x, shares, (values, bases, *gradients), out)
    return out
