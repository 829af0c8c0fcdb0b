"""What an exact PCA needs to remember of its rows."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.covariance import Observations, moments
from mlfast.tables import Table


class Moments(NamedTuple):
    """The mean and the biased covariance of some rows, in float64."""

    rows: int
    mean: Tensor
    covariance: Tensor
    dtype: torch.dtype  # that of the results
    eps: float  # the precision that the sums were made in

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows, by Chan's formula."""
        if other.mean.shape != self.mean.shape:
            raise ValueError(
                f"X has {len(other.mean)} features, but {len(self.mean)} were seen before"
            )
        rows = self.rows + other.rows
        share, step = other.rows / rows, other.mean.to(self.mean) - self.mean
        covariance = self.covariance.lerp(other.covariance.to(step), share)
        covariance.addr_(step, step, alpha=share * (1 - share))
        dtype = torch.promote_types(self.dtype, other.dtype)
        return Moments(rows, self.mean + share * step, covariance, dtype, max(self.eps, other.eps))


def _of_block(block: Tensor, dtype: torch.dtype) -> Moments:
    data = Observations(block.detach(), None, 0)
    offset, covariance = moments(data)
    mean = data.origin() + offset.double()
    return Moments(len(block), mean, covariance.double(), dtype, torch.finfo(covariance.dtype).eps)


def _of_sparse(table: Table) -> Moments:
    x, origin = table.shifted_sparse
    offset = torch.from_numpy(np.asarray(x.mean(0)).ravel())
    covariance = torch.from_numpy((x.T @ x).toarray()).div_(table.n).addr_(offset, offset, alpha=-1)
    return Moments(
        table.n, origin + offset, covariance, table.dtype, torch.finfo(torch.float64).eps
    )


def measure(table: Table) -> Moments:
    """Read a table once. Raises if it is not finite."""
    if table.is_sparse:
        result = _of_sparse(table)
    else:
        whole = table.in_place()
        blocks = table.blocks(multiple=4 * table.d) if whole is None else [whole]
        result = functools.reduce(
            Moments.merged, (_of_block(block, table.dtype) for block in blocks)
        )
    table.require_finite(result.covariance.diagonal())
    return result
