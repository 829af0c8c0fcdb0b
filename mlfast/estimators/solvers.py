"""The ways to find principal components. Each gives a `Solution` with at least k of them.

Those that yield several start with the quickest, and end with one that is as accurate as an SVD.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.utils.sparsefuncs import mean_variance_axis
from torch import Tensor

from mlfast.estimators import krylov
from mlfast.estimators.centred import centred_blocks
from mlfast.estimators.few_pairs import few_pairs
from mlfast.estimators.moments import Moments, scale_of
from mlfast.estimators.small_tables import centred, is_in_memory, tiny_pairs
from mlfast.estimators.solution import Columns, Solution
from mlfast.ops.checks import check_fits
from mlfast.ops.columns.summary import Summary, summarise
from mlfast.ops.covariance import Observations
from mlfast.ops.pca import through_gram_matrix
from mlfast.ops.resolution import ERROR_IN_EPS, graded_svd, squares_error
from mlfast.ops.signs import leading_signs, review
from mlfast.tables import Table

_AFFORDABLE_SVD = 1 << 24  # n² d
_GRAM_RANGE = 1e-4  # a variance this far below the first keeps twelve digits
_CANCELS = 1e-5  # a remainder this small beside the whole is measured, and not subtracted
_TINY_MATRIX = 24  # which LAPACK solves before a kernel has started
_SMALL_MATRIX = 256  # up to this side, float64 takes hardly longer than float32
DEFAULT_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}


def _columns(
    rows: int, mean: Tensor, biased: Tensor, standardize: bool, dtype: torch.dtype
) -> Columns:
    scale = scale_of(biased, standardize)
    variances = biased if scale is None else biased / scale.square()
    return Columns(rows, mean, variances * (rows / (rows - 1)), scale, dtype)


def _of_root(root: Tensor, divisor: float, columns: Columns) -> Solution:
    """Solve a covariance that is given as RᵀR / divisor."""
    root = root if columns.scale is None else root / columns.scale
    _, values, components = graded_svd(root, columns.rows - 1)
    count = min(columns.rows, len(values))
    components, variances = components[:count], values[:count].square() / divisor
    return Solution(components * leading_signs(components), variances, columns)


def _solve(matrix: Tensor, k: int, tolerance: float) -> tuple[Tensor, Tensor]:
    is_tiny = matrix.shape[0] <= _TINY_MATRIX and matrix.is_cpu and matrix.dtype == torch.float64
    return tiny_pairs(matrix, k) if is_tiny else few_pairs(matrix, k, tolerance)


def _pairs(matrix: Tensor, k: int, tolerance: float) -> tuple[Tensor, Tensor]:
    """`few_pairs` of a covariance. Constant columns are left out, where that is worth a copy."""
    diagonal = matrix.diagonal()
    d, count = diagonal.numel(), diagonal.tolist().count(0)
    if count in (0, d) or (k < d and 32 * count < d):
        return _solve(matrix, k, tolerance)
    varying, constant = (diagonal == 0).argsort(stable=True).split((d - count, count))
    found = min(k, d - count)
    values, rows = few_pairs(matrix[varying].index_select(1, varying), found, tolerance)
    components = matrix.new_zeros(k, d)
    components[:found].index_copy_(1, varying, rows)
    components[found:].scatter_(1, constant[: k - found, None], 1)
    return torch.cat((values, values.new_zeros(k - found))), components


def _columns_of(moments: Moments, standardize: bool) -> tuple[Columns, Tensor]:
    """Also returns their covariance."""
    columns = _columns(moments.rows, moments.mean, moments.variances(), standardize, moments.dtype)
    matrix, rounding = moments.standardized(columns.scale)
    return columns._replace(rounding=rounding), matrix


def from_covariance(
    moments: Moments, k: int, standardize: bool, tolerance: float
) -> Iterator[Solution]:
    """Solve the covariance matrix: in float32 if that may do and saves time, and in float64."""
    (columns, matrix), d = _columns_of(moments, standardize), len(moments.origin)
    is_few, unbiased = 8 * k <= d, moments.rows / (moments.rows - 1)
    tries_single = is_few and d > _SMALL_MATRIX and moments.dtype == torch.float32
    for dtype in [torch.float32] * tries_single + [torch.float64]:
        variances, components = _pairs(matrix.to(dtype), k if is_few else d, tolerance)
        error = ERROR_IN_EPS * torch.finfo(dtype).eps * variances.tolist()[0]
        yield Solution(components.double(), variances.double() * unbiased, columns, error)


def from_moments(
    moments: Moments, k: int, standardize: bool, tolerance: float
) -> Iterator[Solution]:
    """Solve the covariance matrix, and then its root."""
    yield from from_covariance(moments, k, standardize, tolerance)
    columns, _ = _columns_of(moments, standardize)
    yield _of_root(moments.root(), 1 - 1 / moments.rows, columns)


def by_svd(table: Table, standardize: bool) -> Solution:
    """Decompose the centred data in float64: slow, but it does not square the condition number."""
    x = table.dense()
    check_fits("the SVD", 4 * 8 * x.numel() // x.itemsize, x)  # four copies in float64
    mean, rows = Observations(x.double(), None, 1).weighted_rows()
    biased = rows.square().mean(0)
    table.require_finite(biased)
    return _of_root(rows, table.n - 1, _columns(table.n, mean, biased, standardize, table.dtype))


def _by_gram_matrix(
    table: Table, x: Tensor, k: int, standardize: bool, tolerance: float
) -> Solution:
    mean, biased = _column_moments(table)
    columns, centre = _columns(table.n, mean, biased, standardize, table.dtype), mean.to(x)
    if columns.scale is not None:
        x, centre = (x - centre).div_(columns.scale.to(x)), torch.zeros_like(centre)
    solve = functools.partial(few_pairs, tolerance=tolerance)
    components, variances, _, total = through_gram_matrix(
        Observations(x, None, 1), k, solve, centre
    )
    table.require_finite(total)
    return Solution(
        components, variances, columns, squares_error(variances), total - variances.sum()
    )


def _of_small_gram_matrix(table: Table, k: int, standardize: bool) -> Iterator[Solution]:
    """In float64, and only if that keeps nearly as many digits as an SVD."""
    origin, offset, rows = map(torch.from_numpy, centred(table))
    table.require_finite((biased := rows.square().mean(0)).to(table.dtype))
    columns = _columns(table.n, origin + offset, biased, standardize, table.dtype)
    rows = rows if columns.scale is None else rows.div_(columns.scale)
    squares, mixtures = _solve(rows @ rows.T, k, 0.0)
    variances = (squares / (table.n - 1)).tolist()
    rest = columns.total() - math.fsum(variances)
    if min(variances[-1], rest if k < table.n - 1 else math.inf) > _GRAM_RANGE * variances[0]:
        components = (mixtures @ rows).mul_(squares.rsqrt().unsqueeze(1))
        components.mul_(review(squares, components, False)[0])
        yield Solution(components, squares.new_tensor(variances), columns)


def of_wide_table(table: Table, k: int, standardize: bool, tolerance: float) -> Iterator[Solution]:
    """Solve the rows' inner products, unless an SVD is quick and would keep more digits."""
    if table.n**2 * table.d > _AFFORDABLE_SVD or not is_in_memory(table):
        yield _by_gram_matrix(table, table.dense(), k, standardize, tolerance)
        if table.dtype == torch.float32:
            yield _by_gram_matrix(table, table.dense().double(), k, standardize, tolerance)
    elif k < table.n:
        yield from _of_small_gram_matrix(table, k, standardize)
    yield by_svd(table, standardize)


def _column_moments(table: Table) -> tuple[Tensor, Tensor]:
    """Each column's mean and biased variance."""
    if table.is_sparse:
        matrix, origin = table.shifted_sparse
        offset, variances = map(torch.from_numpy, mean_variance_axis(matrix, 0))
        return origin + offset, variances
    whole = table.in_place()
    blocks = table.blocks() if whole is None or whole.dtype != table.dtype else [whole]
    summary = functools.reduce(Summary.merged, map(summarise, blocks))
    table.require_finite(summary.variance.where(summary.count == table.n, math.nan))
    return summary.mean, summary.variance


def _rest(table: Table, solution: Solution, factors: Tensor) -> Tensor:
    """The variance that the components leave. Where they explain a column, it is measured."""
    components, variances, columns = solution[:3]
    left = columns.variances - variances @ components.square()
    explained = (left < _CANCELS * columns.variances).nonzero()[:, 0]
    if len(explained) == 0 or left.sum() > _CANCELS * columns.variances.sum():
        return left.sum()
    squares, width = left.new_zeros(len(explained)), len(explained) + len(components)
    for rows in centred_blocks(table, columns.mean, 0 * columns.mean, width):
        fitted = rows.times((components * factors).T) @ components[:, explained]
        squares += (rows.columns(explained) * factors[explained] - fitted).square().sum(0)
    squares /= table.n - 1
    left[explained] = squares.where(squares > left.new_tensor(columns.noise())[explained], 0)
    return left.sum()


def iteratively(
    table: Table,
    k: int,
    standardize: bool,
    width: int,
    tolerance: float,
    random: np.random.RandomState,
) -> Solution:
    """Multiply by the covariance without forming it, until k pairs are within `tolerance`."""
    mean, biased = _column_moments(table)
    columns = _columns(table.n, mean, biased, standardize, table.dtype)
    factors = torch.ones_like(mean) if columns.scale is None else 1 / columns.scale

    def multiply(block: Tensor) -> Tensor:
        block = (block * factors).T
        product = torch.zeros_like(block)
        for rows in centred_blocks(table, mean, 0 * mean, width):
            product += rows.transposed_times(rows.times(block))
        return product.T * factors / (table.n - 1)

    start = torch.from_numpy(random.standard_normal((table.d, width)).T).to(table.device)
    variances, components = krylov.graded_pairs(multiply, start, k, tolerance, columns.variances)
    solution = Solution(components, variances, columns)
    return solution._replace(rest=_rest(table, solution, factors))
