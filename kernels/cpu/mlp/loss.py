"""The cross-entropy of one row of logits, with its gradient."""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.functions import exp, log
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
