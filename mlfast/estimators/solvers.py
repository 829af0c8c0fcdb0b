"""The ways to find principal components. Each returns a `Solution` with at least k of them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from sklearn.utils.sparsefuncs import mean_variance_axis
from torch import Tensor

from mlfast.estimators import krylov
from mlfast.estimators.moments import Moments
from mlfast.ops.checks import check_fits
from mlfast.ops.columns.summary import Summary, summarise
from mlfast.ops.covariance import Observations
from mlfast.ops.eigh import leading_signs
from mlfast.ops.pca import leading_pairs, through_gram_matrix
from mlfast.tables import Table, sparse_product

_EPS64 = torch.finfo(torch.float64).eps
_TINY_SVD, _AFFORDABLE_SVD = 1 << 17, 1 << 24  # n² d
_GRAM_RANGE = 1e-4  # a variance this far below the first keeps twelve digits
_DEFAULT_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}


class Solution(NamedTuple):
    """Components in rows, and what goes with them."""

    components: Tensor
    variances: Tensor
    total_variance: Tensor
    mean: Tensor
    scale: Tensor | None  # the columns' standard deviations, if they were standardised
    noise: Tensor  # for each component, the variance that rounding alone could give it


def _scale(variances: Tensor, standardize: bool) -> Tensor | None:
    return torch.where(variances > 0, variances.sqrt(), 1) if standardize else None


def _quantisation(
    squares: Tensor, mean: Tensor, variances: Tensor, scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The variance that each component gets from storing the data in `dtype`.

    `squares` are the components' entries squared. `variances` are the components', and give the
    columns' spreads where those matter.
    """
    sizes = (mean if scale is None else mean / scale).square().to(squares) + variances @ squares
    return torch.finfo(dtype).eps ** 2 * (squares @ sizes)


def from_moments(moments: Moments, k: int, standardize: bool) -> Solution:
    """Solve the covariance matrix, in float64 so that columns of any scale keep their digits."""
    scale = _scale(moments.covariance.diagonal(), standardize)
    matrix = moments.covariance if scale is None else moments.covariance / scale.outer(scale)
    variances, components = leading_pairs(matrix, k)
    # An entry's error is in proportion to the spreads of its two columns.
    squares = components.square()
    spread = (squares @ matrix.diagonal()).mul_(moments.eps).add_(variances[0], alpha=_EPS64)
    noise = _quantisation(squares, moments.mean, variances, scale, moments.dtype)
    noise.add_(spread, alpha=4 * math.sqrt(len(matrix)))
    unbiased = moments.rows / (moments.rows - 1)
    return Solution(
        components, variances * unbiased, matrix.trace() * unbiased, moments.mean, scale, noise
    )


def _right_singular_pairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if len(matrix) >= matrix.shape[1]:
        return torch.linalg.svd(matrix, full_matrices=False)[1:]
    columns, values, _ = torch.linalg.svd(matrix.T, full_matrices=False)  # LAPACK prefers it tall
    return values, columns.T


def by_svd(table: Table, standardize: bool) -> Solution:
    """Decompose the centred data in float64: slow, but it does not square the condition number."""
    x = table.dense()
    check_fits("the SVD", 3 * 8 * x.numel() // x.itemsize, x)  # three copies in float64
    data = Observations(x.double(), None, 1)
    offset, rows = data.centred()
    table.require_finite(offset)
    mean, scale = data.origin() + offset, _scale(rows.square().mean(0), standardize)
    singular_values, components = _right_singular_pairs(rows if scale is None else rows / scale)
    variances = singular_values.square() / (table.n - 1)
    noise = (max(table.n, table.d) * _EPS64) ** 2 * variances[0]
    noise = noise + _quantisation(components.square(), mean, variances, scale, table.dtype)
    return Solution(
        components * leading_signs(components), variances, variances.sum(), mean, scale, noise
    )


def _by_gram_matrix(table: Table, x: Tensor, k: int, standardize: bool) -> Solution:
    scale = None
    if standardize:
        variances, mean = torch.var_mean(x, 0, correction=0)
        scale = _scale(variances, standardize)
        x = (x - mean).div_(scale)  # type: ignore[arg-type]
    components, variances, centre, total = through_gram_matrix(Observations(x, None, 1), k)
    table.require_finite(total)
    mean = mean if standardize else centre
    noise = 4 * torch.finfo(variances.dtype).eps * variances[0] + _quantisation(
        components.square(), mean, variances, scale, table.dtype
    )
    return Solution(components, variances, total, mean, scale, noise)


def of_wide_table(table: Table, k: int, standardize: bool) -> Solution:
    """Solve the rows' inner products, unless an SVD is quick and would keep more digits."""
    work = table.n**2 * table.d
    if work > _AFFORDABLE_SVD:
        return _by_gram_matrix(table, table.dense(), k, standardize)
    if work > _TINY_SVD and k < table.n:
        solution = _by_gram_matrix(table, table.dense().double(), k, standardize)
        variances = solution.variances
        rest = solution.total_variance - variances.sum()  # which gives `noise_variance_`
        if variances[-1].minimum(rest) > _GRAM_RANGE * variances[0]:
            return solution
    return by_svd(table, standardize)


def _column_moments(table: Table) -> tuple[Tensor, Tensor]:
    """Each column's mean and biased variance."""
    if table.is_sparse:
        matrix, origin = table.shifted_sparse
        offset, variances = map(torch.from_numpy, mean_variance_axis(matrix, 0))
        return origin + offset, variances
    summary = functools.reduce(Summary.merged, map(summarise, table.blocks()))
    table.require_finite(summary.variance.where(summary.count == table.n, math.nan))
    return summary.mean, summary.variance


def iteratively(
    table: Table,
    k: int,
    standardize: bool,
    width: int,
    tolerance: float,
    random: np.random.RandomState,
) -> Solution:
    """Multiply by the covariance without forming it, until k pairs are within `tolerance`."""
    mean, column_variances = _column_moments(table)
    scale = _scale(column_variances, standardize)
    factors = torch.ones_like(mean) if scale is None else 1 / scale

    def multiply(block: Tensor) -> Tensor:
        block = (block * factors).T
        if table.is_sparse:
            matrix, origin = table.shifted_sparse
            scores = sparse_product(matrix, block) - (mean - origin) @ block
            product = sparse_product(matrix.T, scores - scores.mean(0))
        else:
            product = torch.zeros_like(block)
            for rows in table.blocks():
                centred = rows.detach() - mean
                product += centred.T @ (centred @ block)
        return product.T * factors / (table.n - 1)

    tolerance = tolerance or _DEFAULT_TOLERANCE[table.dtype]
    start = torch.from_numpy(random.standard_normal((table.d, width)).T).to(table.device)
    variances, components = krylov.leading_pairs(multiply, start, k, tolerance)
    total = (column_variances * factors.square()).sum() * table.n / (table.n - 1)
    noise = krylov.ROUNDING * variances[0] + _quantisation(
        components.square(), mean, variances, scale, table.dtype
    )
    return Solution(components, variances, total, mean, scale, noise)
