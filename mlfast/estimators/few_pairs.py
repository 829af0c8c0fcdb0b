"""The largest eigenpairs of a stored symmetric matrix, by the method that costs least.

Lanczos's method needs a space of about 2 k dimensions if the spectrum falls, and of 100 + 12 k if
it is flat. Narrow blocks get there with the least arithmetic, but see only as many copies of a
repeated eigenvalue as they are wide.
"""

import contextlib
import math
import operator
import sys

import torch
from torch import Tensor

from mlfast.ops.lanczos import Lanczos
from mlfast.ops.pca import leading_pairs
from mlfast.ops.signs import leading_signs

_SMALLEST_SIDE, _SIDE_FOR_EACH_PAIR = 384, 12  # below either, the direct method is as quick
_LARGEST_SHARE = 0.6  # of all dimensions, at which iteration has cost as much as that method
_CACHED_BYTES = 1 << 23  # a larger matrix takes as long to read as to multiply by six vectors
_ROUNDING = {torch.float32: 6e-7, torch.float64: 1e-13}  # of a product, over the largest eigenvalue
_ORTHOGONAL = {torch.float32: 1e-5, torch.float64: 1e-11}
_CLUSTER = 100  # residuals: eigenvalues this close may be taken for one


def _steps_for_a_look(matrix: Tensor, space: Lanczos, k: int) -> float:
    """The ratio of two times in nanoseconds: to solve the projection, and to add a block."""
    solving = 200_000 + space.size * (20 * space.size + 60 * k)
    return solving / (15_000 + matrix.nbytes * (space.width + 2) / 280)


def _ritz_pairs(space: Lanczos, k: int) -> tuple[Tensor, Tensor]:
    lower = space.projection()
    return leading_pairs(lower + lower.tril(-1).T, k)


def _iterate(
    matrix: Tensor, k: int, width: int, tolerance: float, noise: float
) -> tuple[Tensor, Tensor, list[float]] | None:
    """The pairs and the bounds on their residuals, or None if they are too slow to converge."""
    unit, most = float(matrix.diagonal().abs().max()) or 1.0, int(_LARGEST_SHARE * len(matrix))
    space, last_excess = Lanczos(matrix, unit, width, most), 0.0
    steps = math.ceil(2 * k / width + max(5, _steps_for_a_look(matrix, space, k)))
    while (steps := min(steps, (most - space.size) // width)) > 0:
        space.grow(steps)
        values, mixtures = _ritz_pairs(space, k)
        sizes = [abs(value) for value in values.tolist()]
        floor = _ROUNDING[matrix.dtype] * sizes[0] + noise / unit + sys.float_info.min
        bounds = [tolerance * size + floor for size in sizes]
        worst = max(map(operator.truediv, space.residuals(mixtures).tolist(), bounds))
        if worst <= 1:
            return (values * unit).to(matrix), space.vectors(mixtures), [unit * b for b in bounds]
        if not math.isfinite(excess := math.log(worst)):
            break
        # The residuals fall ever faster, so their latest rate gives enough steps.
        enough = steps * excess / (last_excess - excess) if last_excess > excess else math.inf
        worthwhile = max(4 * _steps_for_a_look(matrix, space, k), 1)
        steps, last_excess = math.ceil(min(enough, worthwhile, space.size / width)), excess
    return None


def _may_lack_copies(values: list[float], bounds: list[float], width: int) -> bool:
    """Whether a value fills a whole block, so that further copies could displace the last one."""
    return any(
        first - last <= _CLUSTER * bound and first - values[-1] > bound
        for first, last, bound in zip(values, values[width - 1 : -1], bounds, strict=False)
    )


def _are_orthonormal(rows: Tensor) -> bool:
    skew = (rows @ rows.T).sub_(torch.eye(len(rows), dtype=rows.dtype, device=rows.device))
    return float(skew.abs_().max()) <= _ORTHOGONAL[rows.dtype]


def few_pairs(
    matrix: Tensor, k: int, tolerance: float, noise: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`leading_pairs`, each with ‖A v - λ v‖ ≤ `tolerance` λ, or as little as rounding allows.

    `noise` is how far rounding may have left the matrix from being symmetric.
    """
    if len(matrix) >= max(_SMALLEST_SIDE, _SIDE_FOR_EACH_PAIR * k):
        narrow = max(k, 2) if k <= 4 and matrix.nbytes <= _CACHED_BYTES else 6
        for width in (narrow, k):
            found = None
            with contextlib.suppress(torch.linalg.LinAlgError):  # from an overflow
                found = _iterate(matrix, k, width, tolerance, noise)
            if found is None or not _are_orthonormal(found[1]):
                break
            values, rows, bounds = found
            if not _may_lack_copies(values.tolist(), bounds, width):
                return values, rows * leading_signs(rows)
    return leading_pairs(matrix, k)
