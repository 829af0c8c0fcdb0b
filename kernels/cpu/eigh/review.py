"""Looks over LAPACK's results in one call, where torch would take twenty."""

import math

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.eigh.lines import leading_sign
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import float_format
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View
from mlfast.kernels.eigh_ties import CLOSE


@jit
def _review(
    index: int, values: View, rows: View, are_singular: bool, signs: View, doubts: View
) -> None:
    for i in range(rows.shape[1]):
        signs[index, i] = leading_sign(rows[index, i])
    line, number = values[index], float_format(values)
    first, last = abs(line[0]), abs(line[len(line) - 1])
    closeness = CLOSE * number.eps * (first if first > last else last)
    is_doubtful = False
    for i in range(1, len(line)):
        is_doubtful |= abs(line[i] - line[i - 1]) <= closeness
    if are_singular:
        safe = math.sqrt(number.tiny) / number.eps
        is_doubtful |= last <= closeness or not safe < first < 1 / safe
    doubts[index] = is_doubtful


def review(values: Tensor, rows: Tensor, are_singular: bool) -> tuple[Tensor, Tensor]:
    """See `ops.signs.review`. The second result has a 1 for each doubtful matrix."""
    values, matrices = values[None].flatten(0, -2), rows[None].flatten(0, -3)
    signs, doubts = temporary(rows, *matrices.shape[:2]), temporary(rows, len(values))
    size = {"tasks": len(values), "cost": 8 * matrices[0].numel()}
    launch(_review, values, matrices, are_singular, signs, doubts, **size)
    return signs.view(*rows.shape[:-1], 1), doubts
