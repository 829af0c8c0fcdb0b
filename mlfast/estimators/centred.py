"""Products with a table's centred rows in float64, without a centred or dense copy of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.tables import BLOCK_VALUES, Table, sparse_product


class DenseRows(NamedTuple):
    """Some rows, centred."""

    matrix: Tensor

    def times(self, columns: Tensor) -> Tensor:
        return self.matrix @ columns

    def transposed_times(self, scores: Tensor) -> Tensor:
        return self.matrix.T @ scores

    def columns(self, indices: Tensor) -> Tensor:
        return self.matrix[:, indices]


class SparseRows(NamedTuple):
    """Some rows, and the mean that is still to be subtracted from them."""

    matrix: Any
    mean: Tensor

    def times(self, columns: Tensor) -> Tensor:
        return sparse_product(self.matrix, columns) - self.mean @ columns

    def transposed_times(self, scores: Tensor) -> Tensor:
        return sparse_product(self.matrix.T, scores).addr_(self.mean, scores.sum(0), alpha=-1)

    def columns(self, indices: Tensor) -> Tensor:
        return torch.from_numpy(self.matrix[:, indices.numpy()].toarray()) - self.mean[indices]


def centred_blocks(
    table: Table, origin: Tensor, offset: Tensor, width: int
) -> Iterator[DenseRows | SparseRows]:
    """The rows minus `origin + offset`, in blocks that suit results of `width` columns."""
    if not table.is_sparse:
        yield from (DenseRows((rows.detach() - origin).sub_(offset)) for rows in table.blocks())
        return
    matrix, shift = table.shifted_sparse
    size = max(BLOCK_VALUES // width, table.d)
    for start in range(0, table.n, size):
        rows = matrix if table.n <= size else matrix[start : start + size]
        yield SparseRows(rows, origin - shift + offset)
