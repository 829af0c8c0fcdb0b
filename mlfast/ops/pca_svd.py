"""Principal components from an SVD of the rows, which is slow but keeps small variances."""

import torch
from torch import Tensor

from mlfast.ops.checks import check_fits
from mlfast.ops.covariance import Observations
from mlfast.ops.eigh import may_be_differentiated
from mlfast.ops.eigh_derivatives import with_derivatives
from mlfast.ops.resolution import graded_svd
from mlfast.ops.signs import leading_signs


def largest_pairs(values: Tensor, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The last k of `eigh`'s pairs, descending, with the vectors in rows."""
    return values[..., -k:].flip(-1), vectors.mT[..., -k:, :].flip(-2)


def orthonormal_rows(directions: Tensor) -> Tensor:
    """Unlike dividing by the norms, QR works beyond the rank, and removes what large rows leak."""
    if may_be_differentiated(directions):  # QR's derivative divides by each new length
        basis, triangle = torch.linalg.qr(directions.detach().mT)
        directions = directions + basis.mT * (triangle.diagonal(0, -2, -1) == 0)[..., None]
    components = torch.linalg.qr(directions.mT).Q.mT
    squares = components.detach().square().sum(-1, keepdim=True)  # LAPACK's long sums lose digits
    return (components * (leading_signs(components) * squares.rsqrt())).contiguous()


def moving_pairs(
    rows: Tensor, left: Tensor | None, values: Tensor, right: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """The first k components and variances of an SVD of `rows`, with their derivatives.

    `left` is given if the rows are wide. In the singular vectors' basis the matrix of squares is
    diagonal, so no gap is lost in it.
    """
    turned = right.flip(-2) @ rows.mT if left is None else left.flip(-1).mT @ rows
    identity = torch.ones_like(values).diag_embed()
    pairs = with_derivatives(turned @ turned.mT, values.flip(-1), identity)
    variances, mixtures = largest_pairs(*pairs, k)
    components = mixtures @ right.flip(-2)
    if left is None:
        return components, variances
    moving = orthonormal_rows(mixtures @ turned)
    return components.detach() + (moving - moving.detach()), variances


def by_svd(data: Observations, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """`pca` of float64 data."""
    check_fits("the SVD", 4 * data.x.numel(), data.x)
    mean, rows = data.weighted_rows()
    rows = rows / data.divisors().sqrt()[..., None, None]
    factor = 1 + 0 * rows.detach().sum((-2, -1))[..., None]  # NaN, where torch would fail the batch
    left, singular_values, right = graded_svd(rows.detach().where(factor[..., None] == 1, 0))
    values = singular_values.square() * factor
    right = right * leading_signs(right) * factor[..., None]
    if not may_be_differentiated(rows):
        return right[..., :k, :].contiguous(), values[..., :k], mean
    is_wide = rows.shape[-1] > rows.shape[-2]
    return *moving_pairs(rows, left if is_wide else None, values, right, k), mean
