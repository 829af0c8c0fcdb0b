"""Golub and Kahan's reduction to bidiagonal form. Each entry has a lane per matrix."""

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.eigh.tridiagonal import make_reflector, reflect_rows
from mlfast.kernels.cpu.simd import Vector
from mlfast.kernels.cpu.view import View


@subroutine
def _clear_line(lines: View) -> tuple[Vector, Vector]:
    """Reflect all lines so that the first has one entry. Returns tau and that entry.

    The reflector takes the first line's place.
    """
    tau, entry = make_reflector(lines[0], lines[0])
    reflect_rows(lines[1:], lines[0], tau)
    return tau, entry


@subroutine
def _multiply_out(reflectors: View, taus: View, shift: int, basis: View) -> None:
    """The rows of the reflectors' product. Reflector k starts at entry k + `shift` of its line."""
    for i in range(len(basis)):
        for j in range(basis.shape[1]):
            basis[i, j] = 1 if i == j else 0
    for k in range(len(taus) - 2 - shift, -1, -1):
        start = k + shift
        reflect_rows(basis[start:, start:], reflectors[k, start:], taus[k])


@jit
def triangularize(a: View, taus: View, triangle: View) -> None:
    """Factor the tall `a` as Q times `triangle`, and leave Q's reflectors in it."""
    for k in range(len(triangle)):
        taus[k], triangle[k, k] = _clear_line(a[k:, k:].T)
        for j in range(k + 1, len(triangle)):
            triangle[k, j], triangle[j, k] = a[k, j], 0


@jit
def lengthen(a: View, taus: View, basis: View) -> None:
    """Turn the triangle's left vectors, in the corner of `basis`, into those of the tall matrix."""
    n = len(taus)
    for i in range(len(basis)):
        for j in range(n if i < n else 0, len(a)):
            basis[i, j] = 1 if i == j else 0
    for k in range(n - 1, -1, -1):
        reflect_rows(basis[:, k:], a[k:, k], taus[k])


@jit
def bidiagonalize(a: View, lines: View, left: View, right: View) -> None:
    """Factor the square `a` as leftᵀ B right. Either basis may have no rows.

    `lines` gets B's diagonal, the entries above it, and the taus of each side.
    """
    diagonal, coupling, left_taus, right_taus, n = lines[0], lines[1], lines[2], lines[3], len(a)
    for k in range(n - 1):
        left_taus[k], diagonal[k] = _clear_line(a[k:, k:].T)
        right_taus[k], coupling[k] = _clear_line(a[k:, k + 1 :])
    diagonal[n - 1] = a[n - 1, n - 1]
    left_taus[n - 1] = right_taus[n - 1] = coupling[n - 1] = 0
    _multiply_out(a.T, left_taus, 0, left)
    _multiply_out(a, right_taus, 1, right)
