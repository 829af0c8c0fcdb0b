"""Loads a group of matrices into lanes, solves them, and stores them sorted and signed."""

import math

from torch import Tensor

from mlfast.kernels.cpu import groups
from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.eigh.qr import diagonalize
from mlfast.kernels.cpu.eigh.ties import roughen
from mlfast.kernels.cpu.eigh.tridiagonal import tridiagonalize
from mlfast.kernels.cpu.groups import leading_sign, load, matrix, normalize, rank, store_ranked
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import float_format, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

LINES = 4  # that `solve` works in


def solving_cost(n: int) -> int:
    """The operations for one matrix."""
    return n * n * (10 * n + 50)


@subroutine
def solve(a: View, lines: View, wants_vectors: bool) -> None:
    """Solve the lower triangles of `a`. The values go to `lines[0]`, and the vectors to its rows.

    They are in any order. A matrix that is not finite, or does not converge, gets NaN values.
    """
    values, coupling = lines[0], lines[1]
    factor, is_finite = normalize(a, True)
    tridiagonalize(a, values, coupling, lines[2], lines[3], wants_vectors)
    is_solved = is_finite & diagonalize(values, coupling, a[:, : len(a) if wants_vectors else 0])
    for i in range(len(a)):
        values[i] = where(is_solved, values[i] * factor, math.nan)


@jit
def _solve_group(
    group: int, matrices: View, is_rough: bool, out: tuple[View, View], squares: View, work: View
) -> None:
    values, bases = out
    a, n, wants_vectors = load(matrices, group, squares[0]), matrices.shape[1], len(bases) > 0
    lines = matrix(work[0], LINES, n)
    solve(a, lines, wants_vectors)
    rank(lines[0], False, matrix(work[1], 1, n)[0])
    store_ranked(work[0], work[1], squares[1], values, group)
    if wants_vectors:
        for i in range(n):
            sign = where(lines[0, i] == lines[0, i], leading_sign(a[i]), math.nan)
            groups.scale(a[i], sign, a[i])
        if is_rough:
            roughen(lines[0], a, float_format(a).eps, False, 0)
        store_ranked(squares[0], work[1], squares[1], bases, group)


def eigh(
    matrices: Tensor, wants_vectors: bool = True, is_rough: bool = False
) -> tuple[Tensor, Tensor]:
    """Solve the lower triangles of (batch, n, n). Returns ascending values and vectors in columns.

    A matrix that is not finite, or that does not converge, gets NaN. See `roughen` for `is_rough`.
    """
    (batch, n, _), dtype = matrices.shape, matrices.dtype
    values, bases = temporary(matrices, batch, n), temporary(matrices, batch * wants_vectors, n, n)
    work = groups.buffers(dtype, 2, n * n), groups.buffers(dtype, 2, LINES * n)
    size = groups.tasks(matrices, solving_cost(n))
    launch(_solve_group, matrices, is_rough, (values[..., None], bases), *work, **size)
    return values, bases.mT
