"""What an exact PCA needs to remember of its rows.

Summing products is the quick way, but a variance far below the products drowns in their rounding.
Rows that have such a variance are remembered as a factor F, whose products FᵀF are never formed.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.estimators.centred import centred_blocks
from mlfast.estimators.small_tables import centred, is_in_memory
from mlfast.ops.covariance import Observations, moments
from mlfast.ops.resolution import ACCURACY, ERROR_IN_EPS, summing_error
from mlfast.tables import Table

EPS64 = torch.finfo(torch.float64).eps
_WEAK = 1e-6  # an eigenvalue of the correlations, over the largest, that has lost six digits
_FEW_ROWS = 4  # for each column: a QR decomposition of so few costs less than an eigenproblem
_SMALL_TABLE = 1 << 18  # operations, which are done before a kernel has started


class Moments(NamedTuple):
    """Some rows' mean, and their biased covariance `covariance + FᵀF / rows`."""

    rows: int
    origin: Tensor  # a point among the rows, so that `offset` keeps its digits however far they lie
    offset: Tensor
    covariance: Tensor  # in the dtype that it was summed in; all else is float64
    factor: Tensor  # F, of at most 2 d rows
    rounding: Tensor  # the error of `covariance`'s diagonal, as far as it may matter
    resolved: int  # this many leading variances are known to lie far above that error
    dtype: torch.dtype  # that of the results

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Moments":
        """Read `_asdict()`, or what format 1 has in its place."""
        if "eps" not in state:
            return cls(**state)
        mean, covariance = state["mean"], state["covariance"]
        return _summed(state["rows"], mean, 0 * mean, covariance, state["eps"], state["dtype"])

    @property
    def mean(self) -> Tensor:
        return self.origin + self.offset

    def matrix(self) -> Tensor:
        """The whole covariance."""
        if len(self.factor) == 0:
            return self.covariance
        return self.covariance.double().addmm(self.factor.T, self.factor, alpha=1 / self.rows)

    def standardized(self, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """`matrix` and `rounding`, once the columns are divided by `scale`."""
        if scale is None:
            return self.matrix(), self.rounding
        return self.matrix() / scale.outer(scale), self.rounding / scale.square()

    def variances(self) -> Tensor:
        """The diagonal of `matrix`."""
        if len(self.factor) == 0:
            return self.covariance.diagonal().double()
        return self.covariance.diagonal() + self.factor.square().sum(0) / self.rows

    def root(self) -> Tensor:
        """A matrix R of at least d rows, with RᵀR equal to the whole covariance."""
        summed = _root(self.covariance.double(), self.covariance.diagonal().double())
        return torch.cat((summed, self.factor / self.rows**0.5))

    def merged(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows, by Chan's formula."""
        if other.origin.shape != self.origin.shape:
            raise ValueError(
                f"X has {len(other.origin)} features, but {len(self.origin)} were seen before"
            )
        origin, offset, covariance, factor, rounding = (part.to(self.origin) for part in other[1:6])
        rows = self.rows + other.rows
        share, step = other.rows / rows, (origin - self.origin) + (offset - self.offset)
        return Moments(
            rows,
            self.origin,
            self.offset + share * step,
            self.covariance.double().lerp(covariance, share),
            _shortened(torch.cat((self.factor, factor, step[None] * (self.rows * share) ** 0.5))),
            self.rounding.lerp(rounding, share),
            min(self.resolved, other.resolved),
            torch.promote_types(self.dtype, other.dtype),
        )


def scale_of(variances: Tensor, standardize: bool) -> Tensor | None:
    """What standardising divides the columns by."""
    return torch.where(variances > 0, variances.sqrt(), 1) if standardize else None


def _shortened(factor: Tensor) -> Tensor:
    return torch.linalg.qr(factor, mode="r").R if len(factor) > 2 * factor.shape[1] else factor


def _scaled_pairs(matrix: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenpairs of `matrix` once the diagonal `sizes` is 1, and the roots of `sizes`."""
    spreads = sizes.clamp(min=0).sqrt()
    inverse = torch.where(spreads > 0, 1 / spreads, 0)
    values, vectors = torch.linalg.eigh(matrix * inverse * inverse[:, None])
    return values, vectors, spreads


def _root(matrix: Tensor, sizes: Tensor) -> Tensor:
    """R with RᵀR = `matrix`, whose entry (i, j) has the rounding of √(sizes[i] sizes[j])."""
    values, vectors, spreads = _scaled_pairs(matrix, sizes)
    values = values.where(values > ERROR_IN_EPS * EPS64 * values[-1].clamp(min=1), 0)
    return (vectors * values.sqrt()).T * spreads


def _summed(
    rows: int, origin: Tensor, offset: Tensor, covariance: Tensor, eps: float, dtype: torch.dtype
) -> Moments:
    d, rounding = origin.numel(), covariance.diagonal().abs().double().mul_(eps)
    return Moments(rows, origin, offset, covariance, origin.new_empty(0, d), rounding, d, dtype)


def _factored(rows: int, origin: Tensor, offset: Tensor, factor: Tensor, table: Table) -> Moments:
    zeros = factor.new_zeros(table.d, table.d)
    return _summed(rows, origin, offset, zeros, 0, table.dtype)._replace(factor=_shortened(factor))


def _of_block(block: Tensor, dtype: torch.dtype) -> Moments:
    data = Observations(block.detach(), None, 0)
    offset, covariance = moments(data)
    origin, eps = data.origin().to(torch.float64, copy=True), torch.finfo(covariance.dtype).eps
    return _summed(len(block), origin, offset.double(), covariance, eps, dtype)


def of_blocks(blocks: Iterable[Tensor], dtype: torch.dtype) -> Moments:
    """All in `covariance`, with the steps between the blocks."""
    merged = functools.reduce(Moments.merged, (_of_block(block, dtype) for block in blocks))
    return merged._replace(
        covariance=merged.matrix(),
        factor=merged.factor[:0],
        rounding=merged.rounding + EPS64 / merged.rows * merged.factor.square().sum(0),
    )


def _of_sparse(table: Table) -> Moments:
    x, origin = table.shifted_sparse
    offset = torch.from_numpy(np.asarray(x.mean(0)).ravel())
    squares = torch.from_numpy((x.T @ x).toarray()).div_(table.n)
    # SciPy sums in one long run, and the mean's square is yet to cancel.
    rounding = EPS64 * table.n**0.5 * squares.diagonal()
    covariance = squares.addr_(offset, offset, alpha=-1)
    return _summed(table.n, origin, offset, covariance, 0, table.dtype)._replace(rounding=rounding)


@np.errstate(all="ignore")
def _of_small(table: Table) -> Moments:
    origin, offset, rows = centred(table)
    covariance = rows.T @ rows / table.n
    rounding, factor = EPS64 * covariance.diagonal(), np.empty((0, table.d))
    if not rounding.max() <= EPS64 * torch.finfo(table.dtype).max:
        table.refuse()
    parts = map(torch.from_numpy, (origin, offset, covariance, factor, rounding))
    return Moments(table.n, *parts, table.d, table.dtype)  # type: ignore[call-arg, arg-type]


def measure(table: Table) -> Moments:
    """Read a table once, and sum its products. Raises if it is not finite."""
    if is_in_memory(table) and table.n * table.d * (table.d + 16) <= _SMALL_TABLE:
        return _of_small(table)
    if table.is_sparse:
        result = _of_sparse(table)
    elif (whole := table.in_place()) is not None:
        result = _of_block(whole, table.dtype)
    else:
        result = of_blocks(table.blocks(multiple=4 * table.d), table.dtype)
    table.require_finite(result.covariance.diagonal())
    return result


def _factor_from_a_second_look(table: Table, first: Moments) -> Tensor:
    """F for the whole table. Only the directions that `first` has left weak are measured again."""
    values, vectors, spreads = _scaled_pairs(first.covariance, first.covariance.diagonal())
    inverse = torch.where(spreads > 0, 1 / spreads, 0)[:, None]
    is_strong = values > _WEAK * values[-1]
    strong, weak, roots = vectors[:, is_strong], vectors[:, ~is_strong], values[is_strong].sqrt()
    factor = roots[:, None] * strong.T
    if count := weak.shape[1]:
        across, within = torch.zeros_like(weak), weak.new_zeros(count, count)
        for rows in centred_blocks(table, first.origin, first.offset, count):
            scores = rows.times(weak * inverse)
            across += rows.transposed_times(scores)
            within += scores.T @ scores
        # One step of a block Cholesky decomposition, in the basis of the eigenvectors.
        coupling = (strong * inverse).T @ across / (table.n * roots[:, None])
        within /= table.n
        rest = _root(within - coupling.T @ coupling, within.diagonal())
        factor = torch.cat((factor + coupling @ weak.T, rest @ weak.T))
    return factor * spreads * table.n**0.5


def measure_closely(table: Table, first: Moments | None = None) -> Moments:
    """Moments that hold all that an SVD in the table's dtype sees. `first` is from `measure`."""
    if table.dtype == torch.float32 and not table.is_sparse:  # its squares fit in float64
        blocks = (block.double() for block in table.blocks(multiple=4 * table.d))
        result = of_blocks(blocks, table.dtype)
        table.require_finite(result.covariance.diagonal().float())
        return result._replace(rounding=torch.zeros_like(result.rounding))
    if table.n <= _FEW_ROWS * table.d:
        data = Observations(torch.cat(tuple(table.blocks())).detach().double(), None, 0)
        offset, rows = data.centred()
        table.require_finite(rows.square().sum(0))
        return _factored(table.n, data.origin().clone(), offset, rows, table)
    first = first or measure(table)
    factor = _factor_from_a_second_look(table, first)
    return _factored(table.n, first.origin, first.offset, factor, table)


def _has_variances_above(matrix: Tensor, count: int, least: float) -> bool:
    """A cheap proof, from the largest columns: a submatrix has no larger eigenvalues."""
    order = matrix.diagonal().argsort(descending=True)[: 2 * count + 8]
    shifted = matrix[order[:, None], order].double()
    shifted.diagonal().sub_(least)
    if torch.linalg.cholesky_ex(shifted[:count, :count]).info == 0:
        return True
    return count < len(matrix) and bool(torch.linalg.eigvalsh(shifted)[-count] > 0)


def measure_part(table: Table, count: int, standardize: bool) -> Moments:
    """Moments of rows that cannot be read again, good for the first `count` variances."""
    if table.n <= count:
        return measure_closely(table)
    first = measure(table)
    variances = first.variances()
    matrix, rounding = first.standardized(scale_of(variances, standardize))
    varying = int(variances.count_nonzero())
    if _has_variances_above(matrix, min(count, varying), summing_error(rounding) / ACCURACY):
        return first._replace(resolved=count)
    return measure_closely(table, first)
