"""The few largest eigenpairs of matrices too large for a lane.

Reducing a matrix to tridiagonal form is nearly all of the work, and is done here with vectors along
its rows, in one pass over the lower triangle per reflector. LAPACK then finds just the wanted
pairs of the tridiagonal matrix.
"""

import contextlib

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.eigh.lines import add_multiple, dot
from mlfast.kernels.cpu.eigh.tridiagonal import reflector
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up, with_huge_pages
from mlfast.kernels.cpu.simd import Vector, broadcast, lanes, sum_lanes
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_ORTHOGONAL = 1e-11
_ROWS = 2  # in one pass over the vectors; more would spill registers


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
def _reduce(
    index: int, matrices: View, diagonals: View, couplings: View, taus: View, work: View
) -> None:
    """Reduce one matrix from its last row up, leaving reflector k at the start of row k."""
    a, u, w, v, product = matrices[index], work[0], work[1], work[2], work[3]
    clear(work)
    for k in range(diagonals.shape[1] - 1, -1, -1):
        # The last reflector, u, is still to be applied: row k needs it first.
        add_multiple(a[k], -u[k], w, k + 1)
        add_multiple(a[k], -w[k], u, k + 1)
        diagonals[index, k] = a[k, k]
        if k == 0:
            break
        clear(work[2:3])
        copy(a[k : k + 1, : k - 1], work[2:])
        like = vectors(a)
        tau, beta, scale = reflector(broadcast(a[k, k - 1], like), broadcast(dot(v, v, k), like))
        for group in range(ceil_div(k, lanes(a))):
            vectors(v)[group] *= scale
        v[k - 1], taus[index, k], couplings[index, k - 1] = 1, tau[0], beta[0]

        _update_and_multiply(a, k, u, w, v, product)
        product[k] = 0
        along_v = 0.5 * tau[0] * dot(product, v, k)
        for group in range(len(vectors(v))):
            vectors(w)[group] = tau * (vectors(product)[group] - along_v * vectors(v)[group])
            vectors(u)[group] = vectors(a)[k, group] = vectors(v)[group]


@jit
def _transform_back(task: int, reflectors: View, taus: View, rows: View) -> None:
    index = task // rows.shape[1]
    x = rows[index, task % rows.shape[1]]
    for k in range(1, taus.shape[1]):
        add_multiple(x, -taus[index, k] * dot(x, reflectors[index, k], k), reflectors[index, k], k)


def _solve_tridiagonal(
    diagonal: np.ndarray, coupling: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The k largest pairs, ascending. On tight clusters the quick method can fail silently."""
    n = len(diagonal)
    with contextlib.suppress(np.linalg.LinAlgError):
        values, vectors = eigh_tridiagonal(
            diagonal, coupling, select="i", select_range=(n - k, n - 1), lapack_driver="stemr"
        )
        columns = torch.from_numpy(vectors)  # NumPy's product would wake a second thread pool
        if len(values) == k and (columns.T @ columns - torch.eye(k)).abs().max() < _ORTHOGONAL:
            return values, vectors
    values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(coupling, -1))
    return values[-k:], vectors[:, -k:]


def leading_pairs(matrices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues, descending, and their vectors in rows, of any sign.

    matrices: (batch, n, n), symmetric. One that is not finite gets NaN.
    """
    (batch, n, _), dtype = matrices.shape, matrices.dtype
    size = round_up(n, lane_count(dtype))
    lowest, highest = matrices.flatten(1).amin(1), matrices.flatten(1).amax(1)
    scales = highest.maximum(-lowest).clamp(min=torch.finfo(dtype).tiny)
    a = with_huge_pages(matrices.new_empty(batch, size, size))
    a[:, n:] = a[:, :, n:] = 0
    torch.div(matrices, scales[:, None, None], out=a[:, :n, :n])
    diagonals, couplings, taus = matrices.new_zeros(3, batch, n)
    launch(
        _reduce, a, diagonals, couplings, taus, Scratch(dtype, (4, size)), tasks=batch, cost=n**3
    )

    values, rows = matrices.new_full((batch, k), torch.nan), matrices.new_zeros(batch, k, size)
    for index, (diagonal, coupling) in enumerate(
        zip(diagonals.double().numpy(), couplings.double().numpy(), strict=True)
    ):
        if np.isfinite(diagonal).all():
            pairs = _solve_tridiagonal(diagonal, coupling[:-1], k)
            values[index], rows[index, :, :n] = (torch.from_numpy(part.T).flip(0) for part in pairs)
        else:
            rows[index] = torch.nan
    launch(_transform_back, a, taus, rows, tasks=batch * k, cost=2 * n * n)
    return values * scales[:, None], rows[..., :n].contiguous()
