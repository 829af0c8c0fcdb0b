"""A second look at the few directions in which a covariance has lost its digits.

The rounding of an entry is in proportion to its two columns, so that of an eigenvalue is in
proportion to the columns that its vector meets. Most small eigenvalues are therefore right. The
others come from columns that cancel, as one-hot columns do. Projecting the rows on those directions
measures them again, at a fraction of the cost of a more careful covariance.
"""

import torch
from torch import Tensor

from mlfast.estimators.centred import centred_blocks
from mlfast.estimators.moments import Moments, of_blocks
from mlfast.estimators.solution import Solution
from mlfast.ops.eigh import eigh
from mlfast.ops.product import product
from mlfast.ops.resolution import ACCURACY, ERROR_IN_EPS, hopeless_share, squares_error
from mlfast.ops.signs import leading_signs
from mlfast.tables import Table

_COUPLING = 8  # the error between two directions, in units of the rounding of each


def _measured(table: Table, moments: Moments, directions: Tensor) -> Tensor:
    """The unbiased covariance of the rows' projections, which are found in the table's dtype."""
    if table.is_sparse:
        blocks = centred_blocks(table, moments.origin, moments.offset, len(directions))
        scores = (rows.times(directions.T) for rows in blocks)
    else:
        columns, mean = directions.T.to(table.dtype), moments.mean.to(table.dtype)
        scores = (product(rows.detach(), columns, mean).double() for rows in table.blocks())
    return of_blocks(scores, table.dtype).covariance * (table.n / (table.n - 1))


def refined(table: Table, moments: Moments, solution: Solution) -> tuple[Moments, Solution] | None:
    """Both again, with every variance accurate, if that can be shown. `solution` has all d."""
    components, variances, columns, error = solution[:4]
    assert columns.rounding is not None
    scale = torch.ones_like(variances) if columns.scale is None else columns.scale
    rounding = components.square() @ columns.rounding
    is_constant = rounding == 0
    own_error = (ERROR_IN_EPS + 4 * table.d**0.5) * rounding + error
    is_weak = (ACCURACY * variances < own_error) & ~is_constant
    is_strong, weak = ~is_weak & ~is_constant, components[is_weak]
    strong = variances[is_strong]

    if len(weak):
        values, turns = eigh(_measured(table, moments, weak / scale))
        weak = turns.T @ weak
        # What rounding has left between a weak and a strong direction moves both values.
        squares = _COUPLING**2 * (weak.square() @ columns.rounding).outer(rounding[is_strong])
        squares += (_COUPLING / ERROR_IN_EPS * error) ** 2
        shifts = squares / (strong - values[:, None]).abs().maximum(squares.sqrt())
        blur = shifts.sum(1) + squares_error(values.flip(0))
        floor = hopeless_share(table.dtype) * (weak.square() @ columns.variances)
        is_zero = (values <= blur) & (values.abs() + squares_error(values.flip(0)) <= floor)
        is_accurate = is_zero | (blur <= ACCURACY * values)
        if not (is_accurate.all() and (shifts.sum(0) <= ACCURACY * strong).all()):
            return None
        components, variances = components.clone(), variances.clone()
        components[is_weak], variances[is_weak] = weak * leading_signs(weak), values * ~is_zero

    variances, order = variances.sort(descending=True, stable=True)
    components = components[order]
    moments = moments._replace(
        covariance=torch.zeros_like(components),
        factor=components * ((table.n - 1) * variances[:, None]).sqrt() * scale,
        rounding=moments.rounding * (_COUPLING**2 * (rounding[is_strong] / strong).sum()),
    )
    return moments, Solution(components, variances, columns._replace(rounding=None))
