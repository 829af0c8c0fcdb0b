"""The inner products of a wide matrix's rows, after subtracting a common point."""

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.covariance import triangle as tri
from mlfast.kernels.cpu.covariance.triangle import CHUNK, Split, Triangle
from mlfast.kernels.cpu.gemm.tiles import panels
from mlfast.kernels.cpu.memory import sum_partials, with_huge_pages
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

_COLUMNS = 2 * CHUNK  # at a time: the sums are often far larger than L2, so visit them less often


@jit
def _gram_part(
    task: int, x: View, centres: View, out: View, split: Split, triangle: Triangle
) -> None:
    (segment, problem, part), (_, n, d) = tri.locate(task, split), x.shape
    chunk, width = panels(triangle.chunk)[:, :, 0], triangle.chunk.shape[2]
    start = segment * split.segment_rows
    for first in range(start, min(start + split.segment_rows, d), _COLUMNS):
        count = min(_COLUMNS, d - first)
        for panel in range(len(chunk)):
            copy(
                x[problem, panel * width : (panel + 1) * width, first : first + count].T,
                triangle.chunk[panel],
            )
            for column in range(count):
                chunk[panel, column] -= centres[problem, first + column]
        tri.add_chunk(triangle, count, n, part, split.parts, first > start, x[problem, :0])
    tri.store_sums(triangle, part, split.parts, out[segment, problem])


def gram(x: Tensor, centres: Tensor) -> Tensor:
    """Return (x - centres)(x - centres)ᵀ for x of (batch, n, d) and centres of (batch, d)."""
    batch, n, d = x.shape
    split = tri.split_tasks(batch, d, n, x.dtype)
    out = with_huge_pages(x.new_empty(split.segments, batch, n, n))
    triangle = tri.triangle_scratch(x.dtype, min(d, _COLUMNS), n, split)
    launch(
        _gram_part,
        x,
        centres,
        out,
        split,
        triangle,
        tasks=split.tasks,
        cost=tri.task_cost(d, n, split),
    )
    return sum_partials(out)
