"""The few largest eigenpairs of matrices too large for a lane.

Reducing a matrix to tridiagonal form is nearly all of the work, and is done here with vectors along
its rows, in one pass over the lower triangle per reflector. Bisection then finds just the wanted
pairs of the tridiagonal matrix.
"""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.eigh.bisection import Tridiagonal, largest_pairs, tridiagonal_scratch
from mlfast.kernels.cpu.eigh.lines import add_multiple, dot, leading_sign, scale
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
    sum_lanes,
)
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_ROWS = 2  # in one pass over the vectors; more would spill registers


class _Results(NamedTuple):
    reflectors: View
    taus: View
    values: View
    rows: View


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
    """Fill `a` with the matrix over its largest entry, and return that. NaN stays in `a`."""
    n, groups = len(matrix), vectors(a)
    clear(a[n:])
    clear(a[:, n:])
    copy(matrix, a)
    peaks = broadcast(float_format(a).tiny, groups)
    for i in range(n):
        for group in range(groups.shape[1]):
            peaks = maximum(abs(groups[i, group]), peaks)
    peak = max_lane(peaks)
    for i in range(n):
        for group in range(groups.shape[1]):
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
    index: int, matrices: View, out: _Results, work: View, small: Tridiagonal
) -> None:
    a, values = out.reflectors[index], out.values[index]
    peak = _load_scaled(matrices[index], a)
    _reduce(a, small.diagonal, small.couplings, out.taus[index], work)
    is_sound = largest_pairs(small)
    for pair in range(len(values)):
        values[pair] = peak * small.values[pair] if is_sound else math.nan
        for i in range(len(small.diagonal)):
            out.rows[index, pair, i] = small.rows[pair, i]


@jit
def _transform_back(task: int, out: _Results, work: View) -> None:
    (_, k, n), x = out.rows.shape, work[0]
    index, pair = task // k, task % k
    reflectors, taus, row = out.reflectors[index], out.taus[index], out.rows[index, pair : pair + 1]
    clear(work[:1])
    copy(row, work)
    for i in range(1, n):
        add_multiple(x, -taus[i] * dot(x, reflectors[i], i), reflectors[i], i)
    scale(x, leading_sign(x[:n]), n)
    copy(work[:1, :n], row)


def leading_pairs(matrices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues, descending, and their vectors in rows.

    matrices: (batch, n, n), symmetric. One that is not finite gets NaN for its values, and so does
    one in which they are too close to tell apart.
    """
    (batch, n, _), dtype = matrices.shape, matrices.dtype
    size = round_up(n, lane_count(dtype))
    shapes = (size, size), (n,), (k,), (k, n)
    out = _Results(*(temporary(matrices, batch, *shape) for shape in shapes))
    work = Scratch(dtype, (4, size))
    launch(_solve_reduced, matrices, out, work, tridiagonal_scratch(n, k), tasks=batch, cost=n**3)
    launch(_transform_back, out, work, tasks=batch * k, cost=2 * n * n)
    return out.values, out.rows
