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

    def _density(self, device: torch.device) -> "_Density":
        k, d = self.components.shape
        if not (self.noise_variance > 0 or (k == d and self.spreads.all())):
            rank = int(self.spreads.count_nonzero())
            raise ValueError(
                f"the model is singular: the data varied in only {rank} of {d} directions, so it "
                f"has no density. Fit fewer than {rank} components"
            )
        components, variances = (part.to(device, torch.float64) for part in self[:2])
        scale = components.new_ones(d) if self.scale is None else self.scale.to(components)
        return _Density(
            components, variances.clamp(min=self.noise_variance), self.noise_variance, scale
        )

    def precision(self) -> Tensor:
        """The inverse of `covariance`, in float64. Raises if there is none."""
        density = self._density(self.mean.device)
        root = density.whitened(torch.ones_like(density.scale).diag())
        return root @ root.T

    def log_likelihoods(self, table: Table) -> Tensor:
        """Each row's, under `covariance`. Raises if that is singular, or the table not finite."""
        density, mean = self._density(table.device), self.mean.to(table.device, torch.float64)
        distances = torch.cat(
            [density.whitened(block - mean).square().sum(1) for block in table.blocks()]
        )
        table.require_finite(distances.detach())
        constant = table.d * math.log(2 * math.pi) + density.log_determinant()
        return (-0.5 * (distances + constant)).to(table.dtype)


class _Density(NamedTuple):
    """The model's Gaussian. Its covariance is never formed, as that would lose small variances."""

    components: Tensor
    variances: Tensor
    noise_variance: float
    scale: Tensor

    def whitened(self, centred: Tensor) -> Tensor:
        """Rows whose squared norms are the Mahalanobis distances."""
        rest = centred / self.scale
        scores = centred.new_zeros(len(centred), len(self.components))
        for _ in range(3):  # components stored in float32 leave 1e-7 of a large score each time
            step = rest @ self.components.T
            scores, rest = scores + step, rest - step @ self.components
        scores = scores / self.variances.sqrt()
        if len(self.components) == len(self.scale):
            return scores
        return torch.cat((scores, rest / math.sqrt(self.noise_variance)), 1)

    def log_determinant(self) -> Tensor:
        left_out = len(self.scale) - len(self.components)
        noise = left_out * math.log(self.noise_variance) if left_out else 0
        return self.variances.log().sum() + noise + 2 * self.scale.log().sum()
