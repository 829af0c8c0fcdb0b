"""What becomes of a block of the gradient, as `Rule` describes."""

import math

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.gemm.tiles import panels
from mlfast.kernels.cpu.mlp.loss import column_numbers
from mlfast.kernels.cpu.mlp.recipe import ADAM, NESTEROV, Rule
from mlfast.kernels.cpu.simd import Vector, broadcast, float_format, sqrt, sum_lanes, where
from mlfast.kernels.cpu.view import View, vectors


@jit
def _normal(moment: Vector) -> Vector:
    """The moment of a weight that gets no gradient decays to a denormal, which is slow."""
    return where(abs(moment) < float_format(moment).tiny, 0, moment)


@jit
def _sgd(state: View, gradient: View, rule: Rule, gain: float, looks_ahead: bool) -> None:
    for unit in range(state.shape[1]):
        weights, velocities = tuple(panels(state)[i, unit] for i in range(2))
        for index in range(len(weights)):
            slope = gain * panels(gradient)[unit, index] + rule.decay * weights[index]
            if rule.momentum != 0:
                velocity = velocities[index] = _normal(slope + rule.momentum * velocities[index])
                slope = slope + rule.momentum * velocity if looks_ahead else velocity
            weights[index] -= rule.rate * slope


@jit
def _adam(state: View, gradient: View, rule: Rule, gain: float) -> None:
    beta1, beta2 = rule.momentum, rule.beta2
    for unit in range(state.shape[1]):
        weights, means, squares = tuple(panels(state)[i, unit] for i in range(3))
        for index in range(len(weights)):
            slope = gain * panels(gradient)[unit, index] + rule.decay * weights[index]
            mean = means[index] = _normal(beta1 * means[index] + (1 - beta1) * slope)
            square = squares[index] = _normal(beta2 * squares[index] + (1 - beta2) * slope * slope)
            step = rule.rate * mean / (sqrt(square) + rule.eps)
            weights[index] = rule.shrink * weights[index] - step


@subroutine
def update(state: View, gradient: View, method: int, rule: Rule, clipping: float) -> None:
    """Move a block of weights and its moments. `clipping` is a factor on the gradient."""
    if method == ADAM:
        _adam(state, gradient, rule, rule.gain * clipping)
    else:
        _sgd(state, gradient, rule, rule.gain * clipping, method == NESTEROV)


@subroutine
def add_penalty(weights: View, gradient: View, penalty: float, bias_column: int) -> float:
    """Add the penalty's gradient, and return the sum of the squares of all but the biases."""
    total = broadcast(0, vectors(weights))
    # A weight that only the penalty moves would shrink until its squares were denormal.
    negligible = math.sqrt(math.sqrt(float_format(total).tiny))
    for unit in range(len(weights)):
        row, slopes = vectors(weights)[unit], vectors(gradient)[unit]
        for index in range(len(row)):
            is_bias = column_numbers(weights, index) == bias_column
            weight = where(is_bias | (abs(row[index]) < negligible), 0, row[index])
            slopes[index] += penalty * weight
            total += weight * weight
    return sum_lanes(total)


@subroutine
def keep(gradient: View, kept: View) -> float:
    """Copy the gradient, and return the sum of its squares."""
    total = broadcast(0, panels(kept))
    for unit in range(len(kept)):
        for index in range(panels(kept).shape[1]):
            slope = panels(kept)[unit, index] = panels(gradient)[unit, index]
            total += slope * slope
    return sum_lanes(total)
