"""Small variances beside large ones.

A covariance or Gram matrix holds squares, so its eigenvalues carry an error in proportion to the
largest. `is_resolved` says whether that matters. If so, `graded_svd` solves the data unsquared.
"""

import math
import sys

import torch
from torch import Tensor

from mlfast.ops.checks import is_readable
from mlfast.ops.svd import linalg_svd

ACCURACY = 1e-3  # of every variance that is returned
ERROR_IN_EPS = 16  # of forming and solving such a matrix, relative to its largest eigenvalue
_SVD_RANGE = 1e-10  # a float64 singular value this far below the first keeps five digits


def squares_error(variances: Tensor) -> Tensor:
    """The error, shaped (..., 1), of the descending eigenvalues of a matrix of their dtype."""
    return ERROR_IN_EPS * torch.finfo(variances.dtype).eps * variances[..., :1]


def summing_error(rounding: Tensor) -> float:
    """The error of a covariance's eigenvalues, from the rounding errors of its diagonal.

    It bounds the norm of independent errors, each in proportion to two columns' spreads.
    """
    errors = rounding.tolist()
    return ERROR_IN_EPS * math.sqrt(max(errors)) * math.sqrt(sum(errors))


def largest_rank(rows: int, column_variances: Tensor) -> Tensor:
    """How many variances can differ from 0, shaped (..., 1)."""
    return (column_variances > 0).sum(-1, keepdim=True).clamp(max=rows - 1)


def hopeless_share(data_dtype: torch.dtype) -> float:
    """Rounding a column spoils any variance below this share of its own, with a margin of ten."""
    return 0.1 * (torch.finfo(data_dtype).eps / ACCURACY) ** 2


def is_resolved(
    variances: Tensor,
    error: Tensor | float,
    rows: int,
    column_variances: Tensor,
    data_dtype: torch.dtype,
) -> Tensor:
    """Whether each of the descending `variances` is accurate, or no SVD would make it so."""
    positions = torch.arange(variances.shape[-1], device=variances.device)
    smallest = column_variances.where(column_variances > 0, math.inf).amin(-1, keepdim=True)
    floor = smallest * hopeless_share(data_dtype)
    is_lost = ACCURACY * variances.maximum(floor) < error
    return (positions >= largest_rank(rows, column_variances)) | ~is_lost


def _solve_small_values_again(
    matrix: Tensor, left: Tensor, values: Tensor, right: Tensor, rank: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Project the large values out from both sides, which squares their error, and solve again."""
    ceiling = _SVD_RANGE * values[..., :1]
    is_large, count = values > ceiling, values.shape[-1]
    first = int(is_large.sum(-1).min()) if is_readable(values) and values.numel() else 0
    if first >= min(count, rank):
        return left, values, right
    core = left.mT @ (matrix @ right[..., first:, :].mT)
    is_small = ~is_large[..., first:]
    leaks = torch.where(is_large[..., None] & is_small[..., None, :], core / values[..., None], 0)
    # In a batch, large values may remain. Stand-ins just above the rest keep their places.
    stand_ins = ceiling * (3 - torch.arange(first, count, device=values.device) / count)
    block = torch.where(is_small[..., None] & is_small[..., None, :], core[..., first:, :], 0)
    turn_left, small, turn_right = linalg_svd(
        block + torch.where(is_small, 0, stand_ins).diag_embed()
    )
    small_right = turn_right @ (right[..., first:, :] - leaks.mT @ right)
    return (
        torch.cat((left[..., :first], left[..., first:] @ turn_left), -1),
        torch.cat((values[..., :first], torch.where(is_small, small, values[..., first:])), -1),
        torch.cat((right[..., :first, :], small_right), -2),
    )


def graded_svd(matrix: Tensor, rank: int = sys.maxsize) -> tuple[Tensor, Tensor, Tensor]:
    """The thin SVD of finite float64 matrices, whose columns may be of any sizes.

    Values beyond `rank` are known to be 0, and get no care.
    """
    # Householder's reflections keep a small column's digits if the large ones come first.
    order = matrix.abs().amax(-2, keepdim=True).argsort(dim=-1, descending=True, stable=True)
    matrix = matrix.gather(-1, order.expand_as(matrix))
    left, values, right = _solve_small_values_again(matrix, *linalg_svd(matrix), rank)
    return left, values, right.gather(-1, order.argsort(-1).expand_as(right))
