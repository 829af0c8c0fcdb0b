"""The implicit QR algorithm on bidiagonal matrices, one per lane, after Demmel and Kahan (1990).

As in the eigensolver, each lane has its own shift and its own unconverged block. A block whose
singular values lie far apart takes no shift. Nothing is then subtracted, so the small ones keep
their digits, and a zero on the diagonal needs no case of its own.
"""

import math
from typing import NamedTuple

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.eigh.qr import MOST_SWEEPS_PER_ROW, rotate
from mlfast.kernels.cpu.eigh.tridiagonal import negligible_square
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    float_format,
    max_lane,
    maximum,
    minimum,
    sqrt,
    where,
)
from mlfast.kernels.cpu.view import View

_TOLERANCE_IN_EPS = 2  # with less, the rounding of a sweep can keep equal values coupled
_WIDEST_SHIFTED = 10  # times the size: a block's condition number, as in LAPACK


class _Block(NamedTuple):
    """Each lane's last unconverged block."""

    first: Vector
    last: Vector  # 0 if there is none
    shift: Vector


@jit
def _smaller_singular_value(above: Vector, beside: Vector, corner: Vector) -> Vector:
    """Of the triangle with these magnitudes on its diagonal: their product over the larger one."""
    total, difference, square = above + corner, above - corner, beside * beside
    larger = 0.5 * (sqrt(total * total + square) + sqrt(difference * difference + square))
    return above * corner / larger


@jit
def _deflate(diagonal: View, coupling: View, rows: int) -> _Block:
    """Zero the couplings that change no singular value by more than its own rounding."""
    tolerance = _TOLERANCE_IN_EPS * float_format(diagonal).eps
    zero, floor = broadcast(0, diagonal), 2 * math.sqrt(negligible_square(diagonal[0]))
    first, last, above, corner, beside = zero, zero, zero, zero, zero + 1
    bound = smallest = largest = abs(diagonal[0])  # estimates the block's smallest value so far
    for i in range(rows - 1):
        upper, lower, link = abs(diagonal[i]), abs(diagonal[i + 1]), abs(coupling[i])
        measure = where(coupling[i + 1] == 0, maximum(bound, lower), bound)
        is_coupled = link > tolerance * measure + floor
        coupling[i] = where(is_coupled, coupling[i], 0)
        bound = where(is_coupled, lower * (bound / (bound + link)), lower)

        starts = is_coupled & (last != i)
        first, last = where(starts, i, first), where(is_coupled, i + 1, last)
        smallest, largest = where(starts, upper, smallest), where(starts, upper, largest)
        smallest = where(is_coupled, minimum(smallest, bound), smallest)
        largest = where(is_coupled, maximum(largest, maximum(lower, link)), largest)
        above, corner = where(is_coupled, upper, above), where(is_coupled, lower, corner)
        beside = where(is_coupled, link, beside)
    is_shifted = smallest * (_WIDEST_SHIFTED * len(diagonal)) > largest
    return _Block(first, last, where(is_shifted, _smaller_singular_value(above, beside, corner), 0))


@jit
def _rotation(x: Vector, y: Vector, is_wanted: Vector) -> tuple[Vector, Vector]:
    """The cosine and sine that turn (x, y) onto the first axis."""
    square = x * x + y * y
    turns, radius = is_wanted & (square > negligible_square(square)), sqrt(square)
    return where(turns, x / radius, 1), where(turns, y / radius, 0)


@jit
def _sweep(diagonal: View, coupling: View, left: View, right: View, block: _Block) -> None:
    """One QR step: rotations from the right and the left chase a bulge down the block."""
    first, last, shift = block
    bulge, is_unshifted = broadcast(0, shift), shift == 0
    for i in range(len(diagonal) - 1):
        starts, is_inside = first == i, (first <= i) & (last > i)
        upper, link, lower = diagonal[i], coupling[i], diagonal[i + 1]
        previous = coupling[max(i - 1, 0)]
        shifted = (upper - shift) * ((upper + shift) / upper)
        x = where(is_unshifted, upper, where(starts, shifted, previous))
        cosine, sine = _rotation(x, where(is_unshifted | starts, link, bulge), is_inside)
        coupling[max(i - 1, 0)] = where(starts, previous, cosine * previous + sine * bulge)
        rotate(right[i], right[i + 1], cosine, sine)
        upper, link = cosine * upper + sine * link, cosine * link - sine * upper
        link = where(is_unshifted & is_inside, 0, link)  # what it is but for rounding
        bulge, lower = sine * lower, cosine * lower

        cosine, sine = _rotation(upper, bulge, is_inside)
        rotate(left[i], left[i + 1], cosine, sine)
        diagonal[i] = cosine * upper + sine * bulge
        coupling[i], diagonal[i + 1] = cosine * link + sine * lower, cosine * lower - sine * link
        bulge, coupling[i + 1] = sine * coupling[i + 1], cosine * coupling[i + 1]


@jit
def diagonalize(diagonal: View, coupling: View, left: View, right: View) -> Vector:
    """Turn `diagonal` into singular values of any sign, and rotate the rows of both bases along.

    Returns the mask of the lanes that converged.
    """
    rows, last = len(diagonal), broadcast(0, diagonal)
    for _ in range(MOST_SWEEPS_PER_ROW * rows):
        block = _deflate(diagonal, coupling, rows)
        last = block.last
        rows = int(max_lane(last)) + 1
        if rows == 1:
            break
        _sweep(diagonal[:rows], coupling, left, right, block)
    return last == 0
