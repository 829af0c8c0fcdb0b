"""A hidden layer's activation and dropout."""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.functions import exp, sigmoid
from mlfast.kernels.cpu.mlp.loss import column_numbers
from mlfast.kernels.cpu.mlp.recipe import RELU, SIGMOID, TANH, Recipe
from mlfast.kernels.cpu.random import draw_noise
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    convert,
    float_format,
    lanes,
    maximum,
    where,
)
from mlfast.kernels.cpu.view import View, local, vectors
from mlfast.kernels.gibbs_noise import DRAW, NOISE_LEVELS


@jit
def _tanh(x: Vector) -> Vector:
    """Near 0, where the quotient's numerator cancels, two terms of the series are exact."""
    t, square = exp(-2 * x), x * x
    return where(square * square < float_format(x).eps, x - x * square * (1 / 3), (1 - t) / (1 + t))


@jit
def _with_derivative(activation: int, field: Vector) -> tuple[Vector, Vector]:
    if activation == RELU:
        return maximum(0, field), convert(field > 0, field)
    if activation == SIGMOID:
        value = sigmoid(field)
        return value, value * (1 - value)
    if activation == TANH:
        value = _tanh(field)
        return value, 1 - value * value
    return field, broadcast(1, field)


@jit
def activate(
    fields: View,
    units: int,
    recipe: Recipe,
    noise: tuple[tuple[int, int], int, int],
    outputs: View,
    derivatives: View,
) -> None:
    """Fill one row of the next layer's inputs, (strips, columns), up to the 1 that ends it.

    `noise` is the seed, the row and the count of the layers that have run, for `draw_noise`.
    """
    targets, width = vectors(outputs), lanes(fields)
    seed, row, layers_run = noise
    gains, threshold = local(fields, DRAW), recipe.dropout * NOISE_LEVELS
    for strip in range(len(targets)):
        first = strip * targets.shape[1]
        for index in range(first, min(first + targets.shape[1], units // width + 1)):
            value, derivative = _with_derivative(recipe.activation, vectors(fields)[index])
            if recipe.dropout > 0:
                draw, place = index * width // DRAW, index % (DRAW // width)
                if place == 0:
                    levels = convert(draw_noise(seed, row, layers_run, draw), fields)
                    is_kept = convert(levels >= threshold, levels)
                    vectors(gains, DRAW)[0] = is_kept * (1 / (1 - recipe.dropout))
                value, derivative = (
                    value * vectors(gains)[place],
                    derivative * vectors(gains)[place],
                )
            column = column_numbers(fields, index)
            is_unit = column < units
            targets[strip, index - first] = where(is_unit, value, convert(column == units, value))
            vectors(derivatives)[index] = where(is_unit, derivative, 0)
