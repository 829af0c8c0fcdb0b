"""Roughens the vectors of repeated values. ops/eigh_derivatives.py gives the reason."""

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.groups import peak
from mlfast.kernels.cpu.simd import float_format, to_bits, where
from mlfast.kernels.cpu.view import View
from mlfast.kernels.eigh_ties import REPEATED, ROUGH, roughness

jit(roughness)


@subroutine
def roughen(values: View, rows: View, eps: float, are_singular: bool, first_position: int) -> None:
    """Give rounding errors of size `eps` to the rows whose values repeat, or are singular and 0."""
    width, length = REPEATED * float_format(values).eps * peak(values), rows.shape[1]
    for i in range(len(values)):
        is_tied = abs(values[i]) <= width if are_singular else width < 0
        for other in range(len(values)):
            if other != i:
                is_tied |= abs(values[other] - values[i]) <= width
        for j in range(length if to_bits(is_tied) else 0):
            step = eps * roughness(first_position + i * length + j)
            rows[i, j] = where(is_tied, rows[i, j] + step * (ROUGH * rows[i, j] + eps), rows[i, j])


@jit
def roughen_rows(index: int, all_values: View, rows: View) -> None:
    """`roughen` for one matrix of a batch that is not in lanes. Its values ascend."""
    values, n, eps = all_values[index], rows.shape[2], float_format(rows).eps
    lowest, highest = abs(values[0]), abs(values[n - 1])
    width = REPEATED * eps * (lowest if lowest > highest else highest)
    for i in range(n):
        is_tied = i > 0 and values[i] - values[i - 1] <= width
        if is_tied or (i < n - 1 and values[i + 1] - values[i] <= width):
            for j in range(n):
                rows[index, i, j] += eps * roughness(i * n + j) * (ROUGH * rows[index, i, j] + eps)
