"""Eigenpairs of matrices that are too large or too few for the lanes.

Reducing a matrix to tridiagonal form is nearly all of the work, and is done here with vectors along
its rows, in one pass over the lower triangle per reflector. Bisection then finds just the wanted
pairs of the tridiagonal matrix.
"""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.eigh.bisection import Tridiagonal, largest_pairs, tridiagonal_scratch
from mlfast.kernels.cpu.eigh.lines import add_multiple, dot, leading_sign, scale
from mlfast.kernels.cpu.eigh.ties import roughen_rows
from mlfast.kernels.cpu.eigh.tridiagonal import reflector
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    float_format,
    lanes,
    max_lane,
    maximum,
    sum_each,
    sum_lanes,
)
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_ROWS = 2  # in one pass over the vectors; more would spill registers
_TURNED = 4  # vectors that share each load of a reflector, and hide each other's sums
_SMALLEST = 1e-11  # of the largest eigenvalue: bisection leaves one of this size five digits


class _Results(NamedTuple):
    reflectors: View
    taus: View
    values: View
    rows: View
    is_ascending: bool


@jit
def _update(
    rows: View, group: int, factors: tuple[tuple[float, float], ...], u: Vector, w: Vector
) -> tuple[Vector, ...]:
    entries = tuple(rows[r, group] - factors[r][0] * w - factors[r][1] * u for r in range(_ROWS))
    rows[0, group], rows[1, group] = entries
    return entries


@jit
def _update_and_multiply(a: View, size: int, u: View, w: View, v: View, product: View) -> None:
    """a -= u wᵀ + w uᵀ, then product = a v, on the first `size` rows.

    Only the blocks up to the diagonal are kept. One below it also stands for its mirror image.
    """
    us, ws, vs, products = vectors(u), vectors(w), vectors(v), vectors(product)
    for group in range(len(products)):
        products[group] = 0
    for i in range(0, size, _ROWS):
        rows, diagonal = vectors(a)[i:], i // lanes(a)
        factors = tuple((u[i + r], w[i + r]) for r in range(_ROWS))
        v_0, v_1 = v[i], v[i + 1]
        sum_0 = sum_1 = broadcast(0, rows)
        for group in range(diagonal):
            first, second = _update(rows, group, factors, us[group], ws[group])
            sum_0, sum_1 = sum_0 + first * vs[group], sum_1 + second * vs[group]
            products[group] = products[group] + v_0 * first + v_1 * second
        first, second = _update(rows, diagonal, factors, us[diagonal], ws[diagonal])
        product[i] = sum_lanes(sum_0 + first * vs[diagonal])
        product[i + 1] = sum_lanes(sum_1 + second * vs[diagonal])


@jit
def _load_scaled(matrix: View, a: View) -> float:
    """Fill what `_reduce` reads of `a` with the matrix over its largest entry, and return that."""
    n, groups = len(matrix), vectors(a)
    clear(a[n:])
    clear(a[:, n:])
    copy(matrix, a)
    peaks = broadcast(float_format(a).tiny, groups)
    for i in range(n):
        for j in range(i + 1, min(round_up(i + 1, lanes(a)), n)):
            a[i, j] = a[j, i]
        for group in range(1 + i // lanes(a)):
            peaks = maximum(abs(groups[i, group]), peaks)
    peak = max_lane(peaks)
    for i in range(n):
        for group in range(1 + i // lanes(a)):
            groups[i, group] /= peak
    return peak


@jit
def _reduce(a: View, diagonal: View, couplings: View, taus: View, work: View) -> None:
    """Reduce a matrix from its last row up, leaving reflector k at the start of row k."""
    u, w, v, product = work[0], work[1], work[2], work[3]
    clear(work)
    for k in range(len(diagonal) - 1, -1, -1):
        # The last reflector, u, is still to be applied: row k needs it first.
        add_multiple(a[k], -u[k], w, k + 1)
        add_multiple(a[k], -w[k], u, k + 1)
        diagonal[k] = a[k, k]
        if k == 0:
            break
        clear(work[2:3])
        copy(a[k : k + 1, : k - 1], work[2:])
        like = vectors(a)
        tau, beta, factor = reflector(broadcast(a[k, k - 1], like), broadcast(dot(v, v, k), like))
        for group in range(ceil_div(k, lanes(a))):
            vectors(v)[group] *= factor
        v[k - 1], taus[k], couplings[k] = 1, tau[0], beta[0]

        _update_and_multiply(a, k, u, w, v, product)
        product[k] = 0
        along_v = 0.5 * tau[0] * dot(product, v, k)
        for group in range(len(vectors(v))):
            vectors(w)[group] = tau * (vectors(product)[group] - along_v * vectors(v)[group])
            vectors(u)[group] = vectors(a)[k, group] = vectors(v)[group]


@jit
def _solve_reduced(
    index: int, matrices: View, out: _Results, smallest: float, work: View, small: Tridiagonal
) -> None:
    a, values = out.reflectors[index], out.values[index]
    peak = _load_scaled(matrices[index], a)
    _reduce(a, small.diagonal, small.couplings, out.taus[index], work)
    is_sound = largest_pairs(small, float_format(a).eps)
    floor = smallest * (abs(small.values[0]) + abs(small.values[len(values) - 1]))
    for pair in range(len(values)):
        is_sound &= abs(small.values[pair]) >= floor
    for pair in range(len(values)):
        place = len(values) - 1 - pair if out.is_ascending else pair
        values[place] = peak * small.values[pair] if is_sound else math.nan
        for i in range(len(small.diagonal)):
            out.rows[index, place, i] = small.rows[pair, i]


@jit
def _transform_back(task: int, out: _Results, work: View) -> None:
    _, k, n = out.rows.shape
    index, first = task // ceil_div(k, _TURNED), task % ceil_div(k, _TURNED) * _TURNED
    rows, xs = out.rows[index, first : first + _TURNED], vectors(work)
    clear(work)
    copy(rows, work)
    for i in range(1, n):
        u = vectors(out.reflectors[index, i])[: ceil_div(i, lanes(work))]
        sums = tuple(broadcast(0, u) for _ in range(_TURNED))
        for group in range(len(u)):
            sums = tuple(sums[r] + xs[r, group] * u[group] for r in range(_TURNED))
        dots, tau = sum_each(sums), out.taus[index, i]
        factors = tuple(broadcast(tau * dots[r], u) for r in range(_TURNED))
        for group in range(len(u)):
            for r in unrolled(_TURNED):
                xs[r, group] -= factors[r] * u[group]
    for row in range(len(rows)):
        scale(work[row], leading_sign(work[row, :n]), n)
    copy(work[: len(rows), :n], rows)


def leading_pairs(
    matrices: Tensor, k: int, is_ascending: bool = False, smallest: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues of (batch, n, n), and their vectors in rows.

    The lower triangle is read. A matrix gets NaN for its values if it is not finite, or if they are
    too close to tell apart or one is under this `smallest` share of the largest.
    """
    (batch, n, _), dtype = matrices.shape, matrices.dtype
    size = round_up(n, lane_count(dtype))
    shapes = (size, size), (n,), (k,), (k, n)
    reflectors, taus, values, rows = (temporary(matrices, batch, *shape) for shape in shapes)
    out = _Results(reflectors, taus, values, rows, is_ascending)
    work, small = Scratch(dtype, (_TURNED, size)), tridiagonal_scratch(n, k)
    cost = n * (n * n + 500 * k)
    launch(_solve_reduced, matrices, out, smallest, work, small, tasks=batch, cost=cost)
    launch(_transform_back, out, work, tasks=batch * ceil_div(k, _TURNED), cost=_TURNED * n * n)
    return values, rows


def eigh(matrices: Tensor, is_rough: bool) -> tuple[Tensor, Tensor]:
    """All pairs of float32 matrices, as `solver.eigh` gives them, or NaN if they need more care."""
    values, rows = leading_pairs(matrices, matrices.shape[1], True, _SMALLEST)
    if is_rough:
        launch(roughen_rows, values, rows, tasks=len(values), cost=values.shape[1])
    return values, rows.mT
