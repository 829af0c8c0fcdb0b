"""What a fitted PCA computes: projections, reconstructions and likelihoods."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.ops.product import linear, product
from mlfast.tables import Table, sparse_product


class Model(NamedTuple):
    """A fit, as tensors."""

    components: Tensor
    variances: Tensor
    spreads: Tensor  # the variances' roots, or 0 for those that are only rounding error
    mean: Tensor
    scale: Tensor | None
    noise_variance: float
    whiten: bool

    def _in_original_units(self, rows: Tensor, power: int) -> Tensor:
        return rows if self.scale is None else rows * self.scale**power

    def projection(self) -> Tensor:
        """The matrix that takes a centred row to its scores."""
        matrix = self._in_original_units(self.components, -1)
        if not self.whiten:
            return matrix
        return matrix * torch.where(self.spreads > 0, 1 / self.spreads, 0)[:, None]

    def project(self, table: Table) -> Tensor:
        """Each row's scores. Raises if the table is not finite."""
        dtype = torch.float64 if table.is_sparse else table.dtype
        mean, projection = (part.to(table.device, dtype) for part in (self.mean, self.projection()))
        if table.is_sparse:
            return (sparse_product(table.values, projection.T) - projection @ mean).to(table.dtype)
        scores = table.map_blocks(lambda block: product(block, projection.T, mean))
        table.require_finite(scores.detach())
        return scores

    def reconstruct(self, scores: Tensor) -> Tensor:
        """The points that have these scores."""
        matrix = self._in_original_units(self.components, 1)
        if self.whiten:
            matrix = matrix * self.spreads[:, None]
        return linear(scores, matrix.to(scores).T, self.mean.to(scores))

    def covariance(self) -> Tensor:
        """That of probabilistic PCA, in float64."""
        components = self.components.double()
        signal = (self.variances.double() - self.noise_variance).clamp(min=0)
        matrix = components.T * signal @ components
        matrix.diagonal().add_(self.noise_variance)
        return self._in_original_units(self._in_original_units(matrix, 1).T, 1)

    def log_likelihoods(self, table: Table) -> Tensor:
        """Each row's, under `covariance`. Raises if the table is not finite."""
        mean, covariance = (
            part.to(table.device, torch.float64) for part in (self.mean, self.covariance())
        )
        precision = covariance.inverse()
        centred = (block - mean for block in table.blocks())
        distances = torch.cat([(rows @ precision * rows).sum(1) for rows in centred])
        table.require_finite(distances.detach())
        constant = table.d * math.log(2 * math.pi) + covariance.logdet()
        return (-0.5 * (distances + constant)).to(table.dtype)
