"""Householder reduction to tridiagonal form. Every entry is a vector with one lane per matrix."""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.groups import dot
from mlfast.kernels.cpu.simd import Vector, float_format, sqrt, where
from mlfast.kernels.cpu.view import View


@jit
def negligible_square(like: Vector) -> float:
    """Sums of squares below this have lost digits to underflow. Beside 1, they count as 0."""
    return float_format(like).tiny / float_format(like).eps


@jit
def reflector(head: Vector, tail: Vector) -> tuple[Vector, Vector, Vector]:
    """For x with first entry `head`, and squares of the rest summing to `tail`: (tau, beta, scale).

    With v = (1, scale * the rest), (I - tau v vᵀ) x = (beta, 0, ..., 0).
    """
    is_needed = tail > negligible_square(tail)
    norm = sqrt(head * head + tail)
    beta = where(head < 0, norm, -norm)
    tau, scale = where(is_needed, (beta - head) / beta, 0), where(is_needed, 1 / (head - beta), 0)
    return tau, where(is_needed, beta, head), scale


@jit
def make_reflector(x: View, v: View) -> tuple[Vector, Vector]:
    """Fill `v`, which may be `x`, for the column `x`, and return (tau, beta)."""
    tau, beta, scale = reflector(x[0], dot(x[1:], x[1:]))
    v[0] = 1
    for i in range(1, len(x)):
        v[i] = x[i] * scale
    return tau, beta


@jit
def _reflect_both_sides(a: View, v: View, tau: Vector, w: View) -> None:
    """a = H a H for H = I - tau v vᵀ, on the lower triangle: a -= v wᵀ + w vᵀ."""
    size = len(v)
    for i in range(size):
        v_i = v[i]
        row_sum = a[i, i] * v_i
        for j in range(i):
            entry = a[i, j]
            row_sum += entry * v[j]
            w[j] += entry * v_i
        w[i] = row_sum
    along_v = 0.5 * tau * dot(v, w)
    for i in range(size):
        v_i = v[i]
        w_i = w[i] = tau * (w[i] - along_v * v_i)
        for j in range(i + 1):
            a[i, j] = a[i, j] - v_i * w[j] - w_i * v[j]


@jit
def reflect_rows(a: View, v: View, tau: Vector) -> None:
    """a = a H for H = I - tau v vᵀ."""
    for i in range(len(a)):
        along_v = tau * dot(v, a[i])
        for j in range(len(v)):
            a[i, j] -= along_v * v[j]


@jit
def tridiagonalize(
    a: View, diagonal: View, coupling: View, taus: View, work: View, wants_basis: bool
) -> None:
    """Factor A = Qᵀ T Q, reading A's lower triangle from `a` and leaving Q there if wanted.

    T has `diagonal`, and `coupling[i]` between rows i - 1 and i. A must be scaled to near 1.
    """
    n = len(a)
    # Reflector k is kept in row k of the upper triangle.
    for k in range(n - 2):
        taus[k], coupling[k + 1] = make_reflector(a[k + 1 :, k], a[k, k + 1 :])
        _reflect_both_sides(a[k + 1 :, k + 1 :], a[k, k + 1 :], taus[k], work)
    if n > 1:
        coupling[n - 1] = a[n - 1, n - 2]

    # Q grows from the bottom right corner, over the reflectors that it has already absorbed.
    for k in range(n - 1, -1, -1):
        if k < n - 2 and wants_basis:
            reflect_rows(a[k + 1 :, k + 1 :], a[k, k + 1 :], taus[k])
        diagonal[k] = a[k, k]
        a[k, k] = 1
        for j in range(k + 1, n):
            a[k, j] = a[j, k] = 0
