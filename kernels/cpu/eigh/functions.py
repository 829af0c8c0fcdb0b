"""V f(λ) Vᵀ and its gradient, a matrix to a lane, as ops/matrix_functions.py defines them."""

import math

from torch import Tensor

from mlfast.kernels.cpu import groups
from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.eigh.gradient import raise_errors
from mlfast.kernels.cpu.eigh.solver import LINES, solve, solving_cost
from mlfast.kernels.cpu.functions import exp, log
from mlfast.kernels.cpu.groups import load, matrix, multiply, peak, store, symmetrize
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    float_format,
    maximum,
    minimum,
    sqrt,
    to_bits,
    where,
)
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

# Chosen as the kernel runs, so that the five share one compilation.
_NAMES = ("sqrt", "invsqrt", "log", "exp", "clamp")
_SQRT, _INVSQRT, _LOG, _EXP, _CLAMP = range(len(_NAMES))


@jit
def _any_log(x: Vector) -> Vector:
    """`log`, for all of IEEE 754's numbers."""
    tiny = float_format(x).tiny
    is_extreme = (x < tiny) | (x > 1 / tiny)
    logarithm = log(where(is_extreme, sqrt(x), x)) * where(is_extreme, broadcast(2, x), 1)
    return where((x > 0) & (x < math.inf), logarithm, where(x == 0, -math.inf, sqrt(x)))


@jit
def _any_exp(x: Vector) -> Vector:
    """`exp`, but it overflows and underflows."""
    root = exp(0.5 * x)
    return root * root


@jit
def _root(x: Vector, values: View, largest: Vector) -> Vector:
    """The square root, reading as 0 what only rounding has made negative."""
    return sqrt(where((x < 0) & (x >= -len(values) * float_format(x).eps * largest), 0, x))


@subroutine
def _apply(function: int, floor: float, values: View, out: View) -> None:
    largest = peak(values)
    for i in range(len(values)):
        x = values[i]
        if function == _SQRT:
            out[i] = _root(x, values, largest)
        elif function == _INVSQRT:
            out[i] = 1 / sqrt(x)
        elif function == _LOG:
            out[i] = _any_log(x)
        elif function == _EXP:
            out[i] = _any_exp(x)
        else:
            out[i] = maximum(floor, x)


@jit
def _log_slope_from_one(x: Vector) -> Vector:
    """ln x / (x - 1). The rounding of x cancels between the two."""
    return where(x == 1, 1, _any_log(x) / (x - 1))


@jit
def _slope(function: int, floor: float, a: Vector, b: Vector, f_a: Vector, f_b: Vector) -> Vector:
    """(f(a) - f(b)) / (a - b), in a form that stays accurate as b nears a."""
    if function == _SQRT:
        return 1 / (f_a + f_b)
    if function == _INVSQRT:
        return -(f_a * f_b) / (1 / f_a + 1 / f_b)
    low, high = minimum(a, b), maximum(a, b)
    if function == _CLAMP:
        straddling = where(high < floor, 0, (high - floor) / (high - low))
        return where(low >= floor, 1, straddling)
    ratio = high / low if function == _LOG else exp(low - high)
    slope = _log_slope_from_one(ratio)
    if function == _LOG:
        return slope / low
    return maximum(f_a, f_b) * where(high - low < 1, 1 / slope, (1 - ratio) / (high - low))


@jit
def _apply_to_group(
    group: int,
    matrices: View,
    function: int,
    floor: float,
    results: tuple[View, ...],
    squares: View,
    work: View,
) -> None:
    rows, n = load(matrices, group, squares[0]), matrices.shape[1]
    lines, weighted = matrix(work[0], LINES, n), matrix(squares[1], n, n)
    symmetrize(rows)
    solve(rows, lines, True)
    _apply(function, floor, lines[0], lines[1])
    for i in range(n):
        groups.scale(rows[i], lines[1, i], weighted[i])
    multiply(rows.T, weighted, matrix(squares[2], n, n), False, True)
    store(squares[2], results[0], group)
    store(work[0], results[1], group)
    store(squares[0], results[2], group)


@jit
def _lift_roots(values: View, rows: View, roots: View, errors: View) -> None:
    """Read eigenvalues that are only rounding error as that error, and not as the root's pole."""
    for i in range(len(values)):
        errors[i] = 0
    raise_errors(values, rows, errors)
    for i in range(len(values)):
        roots[i] = sqrt(maximum(errors[i], abs(values[i]))) + 0 * roots[i]


@jit
def _function_gradient(
    group: int,
    saved: tuple[View, ...],
    function: int,
    floor: float,
    out: View,
    squares: View,
    work: View,
) -> None:
    values, rows = load(saved[0], group, work[0])[0], load(saved[1], group, squares[0])
    inner, n = load(saved[2], group, squares[1]), out.shape[1]
    images, spare, at_poles = (
        matrix(work[1], 2, n),
        matrix(squares[2], n, n),
        matrix(squares[3], n, n),
    )
    _apply(function, floor, values, images[0])
    if function == _SQRT:
        _lift_roots(values, rows, images[0], images[1])
    symmetrize(inner)
    multiply(rows, inner, spare, False, False)
    multiply(spare, rows.T, inner, False, True)
    poles = 0
    for i in range(n):
        for j in range(i + 1):
            slope = _slope(function, floor, values[i], values[j], images[0, i], images[0, j])
            if function == _SQRT:
                is_pole = slope == math.inf
                at_poles[i, j] = at_poles[j, i] = where(is_pole, inner[i, j], 0)
                slope, poles = where(is_pole, 0, slope), poles | to_bits(is_pole)
            inner[i, j] = inner[j, i] = inner[i, j] * slope
    multiply(inner, rows, spare, False, False)
    multiply(rows.T, spare, inner, False, True)
    if poles:  # a row of zeros has an infinite slope, which reaches only its own entries
        multiply(at_poles, rows, spare, False, False)
        multiply(rows.T, spare, at_poles, False, True)
        for i in range(n):
            for j in range(n):
                inner[i, j] += where(at_poles[i, j] == 0, 0, at_poles[i, j] * math.inf)
    store(squares[1], out, group)


def matrix_function(
    matrices: Tensor, name: str, floor: float, keeps_vectors: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The function of (batch, n, n), and the eigenpairs in any order, with vectors in columns."""
    (batch, n, _), dtype = matrices.shape, matrices.dtype
    out, values = temporary(matrices, batch, n, n), temporary(matrices, batch, n)
    bases = temporary(matrices, batch * keeps_vectors, n, n)
    work = groups.buffers(dtype, 3, n * n), groups.buffers(dtype, 1, LINES * n)
    arguments = matrices, _NAMES.index(name), float(floor), (out, values[:, None], bases)
    launch(_apply_to_group, *arguments, *work, **groups.tasks(matrices, solving_cost(n)))
    return out, values, bases.mT


def function_gradient(
    change: Tensor, values: Tensor, vectors: Tensor, name: str, floor: float
) -> Tensor:
    """The matrices' gradient, for that of `matrix_function`'s result."""
    (batch, n), dtype = values.shape, values.dtype
    out = temporary(values, batch, n, n)
    work = groups.buffers(dtype, 4, n * n), groups.buffers(dtype, 2, 2 * n)
    arguments = (values[:, None], vectors.mT, change), _NAMES.index(name), float(floor), out
    launch(_function_gradient, *arguments, *work, **groups.tasks(values, n * n * (3 * n + 50)))
    return out
