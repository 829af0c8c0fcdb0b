"""`pca`: batched principal components, on `covariance` and `eigh`."""

import torch
from torch import Tensor

from mlfast.ops.checks import check_count
from mlfast.ops.covariance import centre, check_observations, divisor, mean_and_covariance
from mlfast.ops.eigh import eigh, leading_signs
from mlfast.ops.precision import full_precision, result_dtype
from mlfast.ops.registry import public_op


def _top_pairs(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest eigenvalues, descending, and their vectors in rows."""
    values, vectors = eigh(matrix)
    return values[..., -k:].flip(-1).clamp(min=0), vectors.mT[..., -k:, :].flip(-2)


def _through_covariance(x: Tensor, shares: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    mean, matrix = mean_and_covariance(x, shares, 1)
    variances, components = _top_pairs(matrix, k)
    return components, variances, mean


def _through_gram_matrix(x: Tensor, shares: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    mean, rows = centre(x, shares)
    if shares is not None:
        # The inner `where` keeps the root's infinite slope at 0 out of the gradient.
        rows = (
            rows
            * torch.where(shares != 0, torch.where(shares != 0, shares, 1).sqrt(), 0)[..., None]
        )
    with full_precision(x):
        variances, mixtures = _top_pairs(rows @ rows.mT / divisor(x, shares, 1), k)
        # Unlike dividing by the norms, QR gives orthonormal components also beyond the data's rank.
        components = torch.linalg.qr((mixtures @ rows).mT).Q.mT
    return (components * leading_signs(components)).contiguous(), variances, mean


@public_op("(Tensor x, int k, *, Tensor? weights=None) -> (Tensor, Tensor, Tensor)")
def pca(x: Tensor, k: int, *, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the first k principal components of each matrix in a batch, exactly.

    The d x d covariance is solved, or the n x n Gram matrix if that is smaller.

    Parameters
    ----------
    x : Tensor of shape (..., n, d)
    k : int
        At most min(n, d).
    weights : Tensor of shape (..., n) or (n,), optional
        As in `covariance`.

    Returns
    -------
    components : Tensor of shape (..., k, d)
        Orthonormal rows, each with its largest entry positive, as in scikit-learn.
    variances : Tensor of shape (..., k)
        Unbiased, descending.
    mean : Tensor of shape (..., d)

    Examples
    --------
    >>> components, variances, mean = pca(torch.randn(1000, 32, 3), k=2)
    >>> components.shape
    torch.Size([1000, 2, 3])
    """
    rows, shares = check_observations(x, weights, 1)
    n, d = x.shape[-2:]
    if check_count("k", k, 1) > min(n, d):
        raise ValueError(
            f"k must be at most {min(n, d)} for {n} observations of {d} features, got {k}"
        )
    components, variances, mean = (_through_covariance if d <= n else _through_gram_matrix)(
        rows, shares, k
    )
    dtype = result_dtype(x)
    return components.to(dtype), variances.to(dtype), mean.to(dtype)
