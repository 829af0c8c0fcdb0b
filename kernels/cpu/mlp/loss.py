"""The loss of one row of outputs, with its gradient."""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.functions import exp, log, sigmoid, softplus
from mlfast.kernels.cpu.mlp.recipe import LOGISTIC, POISSON
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    convert,
    lane_numbers,
    lanes,
    lowest_bit,
    max_lane,
    maximum,
    sum_lanes,
    to_bits,
    where,
)
from mlfast.kernels.cpu.view import View, vectors

_NEGLIGIBLE = -60  # a logit this far below the largest would give denormal slopes, which are slow
_INFINITY = float("inf")


@jit
def column_numbers(row: View, index: int) -> Vector:
    """The columns that vector `index` of `row` holds, as floats."""
    return convert(lane_numbers(lanes(row)), row) + index * lanes(row)


@jit
def cross_entropy(
    logits: View, units: int, label: int, scale: float, slopes: View
) -> tuple[float, bool]:
    """Return the loss and whether `label` is predicted, and set `slopes` to `scale` * gradient.

    One logit is a binary classifier's. With the 0 that pads it, it is the first of a softmax's two.
    """
    classes, truth = max(units, 2), label if units > 1 else 1 - label
    row, out = vectors(logits), vectors(slopes)
    count = (classes - 1) // lanes(logits) + 1

    tops = broadcast(-_INFINITY, row)
    for index in range(count):
        out[index] = where(column_numbers(logits, index) < classes, row[index], -_INFINITY)
        tops = maximum(out[index], tops)
    top, totals, predicted = max_lane(tops), broadcast(0, row), classes
    for index in range(count):
        gap = out[index] - top
        is_top = to_bits(gap >= 0)
        if is_top != 0:
            predicted = min(predicted, index * lanes(logits) + lowest_bit(is_top))
        out[index] = where(gap < _NEGLIGIBLE, 0, exp(gap))
        totals += out[index]
    total = broadcast(sum_lanes(totals), row)
    for index in range(count):
        chance = out[index] / total
        out[index] = scale * where(column_numbers(logits, index) == truth, chance - 1, chance)

    is_right = predicted == truth if units > 1 else (logits[0] > 0) == (label == 1)
    # `log` does not pass on a NaN, but the product does.
    return (log(total) + 0 * total)[0] + (top - logits[truth]), is_right


@jit
def _of_each_output(loss: int, z: Vector, y: Vector) -> tuple[Vector, Vector]:
    if loss == LOGISTIC:
        return softplus(z) - y * z, where(z < _NEGLIGIBLE, 0, sigmoid(z)) - y
    if loss == POISSON:
        mean = exp(z)
        return mean - y * z, mean - y
    return 0.5 * (z - y) * (z - y), z - y


@jit
def summed_loss(loss: int, outputs: View, targets: View, scale: float, slopes: View) -> float:
    """Return the sum of the outputs' losses, and set `slopes` to `scale` * gradient."""
    units, out = len(targets), vectors(slopes)
    for unit in range(units):  # the slopes are padded to whole vectors, and the targets are not
        slopes[unit] = targets[unit]
    totals = broadcast(0, out)
    for index in range((units - 1) // lanes(outputs) + 1):
        term, slope = _of_each_output(loss, vectors(outputs)[index], out[index])
        is_unit = column_numbers(outputs, index) < units
        totals += where(is_unit, term, 0)
        out[index] = where(is_unit, scale * slope, 0)
    return sum_lanes(totals)
