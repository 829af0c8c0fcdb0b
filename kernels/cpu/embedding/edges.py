"""A graph as the kernels read it, and its product with a block of vectors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.embedding.bundles import LANES
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import broadcast
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, prefetch, vectors

ROWS_PER_TASK = 128
BLOCK = 8  # vectors


class Edges(NamedTuple):
    """Compressed rows. `LANES` edges of no weight follow, so that a bundle may start at any."""

    starts: View  # (n + 1,) int64
    ends: View  # int32: the vertex that each edge leads to
    weights: View  # float32

    @classmethod
    def of(cls, matrix: Any) -> "Edges":
        """From a SciPy CSR matrix."""
        ends = np.pad(matrix.indices.astype(np.int32, copy=False), (0, LANES))
        weights = np.pad(matrix.data.astype(np.float32, copy=False), (0, LANES))
        return cls(*map(torch.from_numpy, (matrix.indptr.astype(np.int64), ends, weights)))

    def tasks(self, cost_of_an_edge: int) -> dict[str, int]:
        """The options of a launch in which `rows_of` gives each task's vertices."""
        count = ceil_div(len(self.starts) - 1, ROWS_PER_TASK)
        return {"tasks": count, "cost": len(self.ends) // count * cost_of_an_edge}


@jit
def rows_of(edges: Edges, task: int) -> tuple[int, int]:
    """The first vertex of a task, and the one after its last."""
    return task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, len(edges.starts) - 1)


@jit
def _recur(
    task: int, edges: Edges, current: View, previous: View, scale: float, shift: float
) -> None:
    block, out = vectors(current, BLOCK)[:, 0], vectors(previous, BLOCK)[:, 0]
    first, end = rows_of(edges, task)
    for row in range(first, end):
        total = broadcast(0, block)
        for edge in range(edges.starts[row], edges.starts[row + 1]):
            prefetch(block[edges.ends[edge + LANES] :])
            total += block[edges.ends[edge]] * edges.weights[edge]
        out[row] = (total - block[row] * shift) * scale - out[row]


def recur(edges: Edges, current: Tensor, previous: Tensor, scale: float, shift: float) -> None:
    """`previous = scale (A - shift) current - previous`, for (n, BLOCK) matrices."""
    launch(_recur, edges, current, previous, scale, shift, **edges.tasks(8))
