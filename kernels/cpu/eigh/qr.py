"""The implicit QR algorithm on tridiagonal matrices, one per lane.

Each lane has its own shift and its own unconverged block, and is rotated by the identity outside
that block. So no lane waits for another's eigenvalue, and none affects another's result.
"""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.eigh.tridiagonal import negligible_square
from mlfast.kernels.cpu.simd import Vector, broadcast, float_format, max_lane, sqrt, where
from mlfast.kernels.cpu.view import View

MOST_SWEEPS_PER_ROW = 30  # LAPACK's limit; fewer than 3 are usual


@jit
def _deflate(diagonal: View, coupling: View, rows: int) -> tuple[Vector, Vector, Vector]:
    """Zero the negligible couplings, and find each lane's last unconverged block.

    Returns its first row, its last row (0 if there is no such block) and its Wilkinson shift.
    """
    eps = float_format(diagonal).eps
    zero = broadcast(0, diagonal)
    first, last, above, corner, beside = zero, zero, zero, zero, zero + 1
    for i in range(1, rows):
        threshold = 0.5 * eps * (abs(diagonal[i - 1]) + abs(diagonal[i])) + eps * eps
        is_coupled = abs(coupling[i]) > threshold
        coupling[i] = where(is_coupled, coupling[i], 0)
        first = where(is_coupled & (last != i - 1), i - 1, first)
        last = where(is_coupled, i, last)
        above = where(is_coupled, diagonal[i - 1], above)
        corner = where(is_coupled, diagonal[i], corner)
        beside = where(is_coupled, coupling[i], beside)
    half_gap = 0.5 * (above - corner)
    radius = sqrt(half_gap * half_gap + beside * beside)
    return first, last, corner - beside * beside / (half_gap + where(half_gap < 0, -radius, radius))


@jit
def rotate(upper: View, lower: View, cosine: Vector, sine: Vector) -> None:
    """Turn two rows in their plane."""
    for j in range(len(upper)):
        x, y = upper[j], lower[j]
        upper[j] = cosine * x + sine * y
        lower[j] = cosine * y - sine * x


@jit
def _sweep(
    diagonal: View, coupling: View, basis: View, first: Vector, last: Vector, shift: Vector
) -> None:
    """One QR step: chase a bulge from row `first` to row `last` with plane rotations."""
    zero = broadcast(0, shift)
    sine, cosine, pivot, transfer = zero, zero, zero, zero
    for i in range(len(diagonal) - 1):
        starts, is_inside = first == i, (first <= i) & (last > i)
        pivot = where(starts, diagonal[i] - shift, pivot)
        bulge = where(starts, 1, sine) * coupling[i + 1]
        kept = where(starts, 1, cosine) * coupling[i + 1]

        square = bulge * bulge + pivot * pivot
        turns = is_inside & (square > negligible_square(square))
        radius = sqrt(square)
        sine, cosine = where(turns, bulge / radius, 0), where(turns, pivot / radius, 1)
        was_inside = (first < i) & (last >= i)
        coupling[i] = where(was_inside, where(turns, radius, pivot), coupling[i])

        # The rotation moves `transfer` from one diagonal entry to the one above it.
        entry = diagonal[i] - transfer
        mixed = (diagonal[i + 1] - entry) * sine + 2 * cosine * kept
        transfer = sine * mixed
        diagonal[i] = entry + transfer
        pivot = cosine * mixed - kept
        rotate(basis[i], basis[i + 1], cosine, sine)
    end = len(diagonal) - 1
    diagonal[end] -= transfer
    coupling[end] = where(last == end, pivot, coupling[end])


@jit
def diagonalize(diagonal: View, coupling: View, basis: View) -> Vector:
    """Turn `diagonal` into the eigenvalues, and rotate the rows of `basis` into eigenvectors.

    Returns the mask of the lanes that converged.
    """
    rows, last = len(diagonal), broadcast(0, diagonal)
    for _ in range(MOST_SWEEPS_PER_ROW * rows):
        first, last, shift = _deflate(diagonal, coupling, rows)
        rows = int(max_lane(last)) + 1
        if rows == 1:
            break
        _sweep(diagonal[:rows], coupling, basis, first, last, shift)
    return last == 0
