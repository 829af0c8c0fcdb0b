"""A few vectors times a large symmetric matrix, which is read once, in order, and not packed."""

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.gemm.tiles import DOT_ROWS, multiply_transposed
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import lanes, sum_lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, local, vectors

_TASK_ROWS = 4 * DOT_ROWS  # a cache line of each image
MOST_VECTORS = 32  # more no longer stay in L2, and repay packing


@jit
def _images_part(task: int, block: View, matrix: View, is_reversed: bool, out: View) -> None:
    n, width = len(matrix), lanes(matrix)
    task = ceil_div(n, _TASK_ROWS) - 1 - task if is_reversed else task
    whole = n // width * width
    for start in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, n), DOT_ROWS):
        top = min(start, n - DOT_ROWS)  # the last rows may be worked out twice
        sums = local(out, DOT_ROWS, MOST_VECTORS)
        multiply_transposed(vectors(matrix)[top:], vectors(block), sums)
        for i in range(start, top + DOT_ROWS):
            tail = load_part(matrix[i, whole:], width)
            for row in range(len(block)):
                rest = sum_lanes(tail * load_part(block[row, whole:], width)) if whole < n else 0
                out[row, i] = sums[i - top, row] + rest


def images(block: Tensor, matrix: Tensor, is_reversed: bool) -> Tensor:
    """`block @ matrix.T`, for contiguous operands and from 2 to `MOST_VECTORS` rows."""
    out, n = temporary(block, *block.shape), len(matrix)
    cost = _TASK_ROWS * block.numel()
    launch(_images_part, block, matrix, is_reversed, out, tasks=ceil_div(n, _TASK_ROWS), cost=cost)
    return out
