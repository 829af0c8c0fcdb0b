"""Maps of each value by the numbers of its column, or of its channel: the second axis.

They compute in float64 and round once, so that data far from 0 keeps its digits.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mlfast.ops.columns.summary import COLUMN_DTYPES, WIDE_INTEGERS
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import needs_gradient
from mlfast.ops.precision import working_dtype

_KERNEL_WINS_FROM = 1 << 14  # values
_BLOCK_VALUES = 1 << 24  # that the reference holds in float64 at a time


class InfiniteValueError(ValueError):
    """The data holds Inf. Callers catch this to say where."""


def _reference(x: Tensor, numbers: Tensor, is_affine: bool) -> Tensor:
    first, second, third = numbers.view(3, -1, *[1] * (x.ndim - 2))
    if is_affine:
        return torch.addcmul(third, x - first, second)
    return torch.where(x.isnan(), third, x.double().clamp(first, second))


def _in_blocks(
    x: Tensor, table: Tensor, is_affine: bool, dtype: torch.dtype
) -> tuple[Tensor, bool]:
    if x.numel() <= _BLOCK_VALUES:
        out = _reference(x, table, is_affine).to(dtype)
    else:
        blocks = x.split(max(_BLOCK_VALUES // x.shape[1:].numel(), 1))
        out = torch.cat([_reference(block, table, is_affine).to(dtype) for block in blocks])
    return out, bool(x.isinf().any())


@planned
def _map_columns(x: Tensor, *_: object) -> Plan:
    obstacle = "the data needs a gradient" if needs_gradient(x) else None
    wins, dtypes = x.numel() >= _KERNEL_WINS_FROM, (*COLUMN_DTYPES, torch.uint8)
    if not choose_kernel("map_columns", x, wins=wins, obstacle=obstacle, dtypes=dtypes):
        return _in_blocks
    from mlfast.kernels.cpu.columns.mapping import map_columns

    return map_columns


def _map(x: Tensor, numbers: tuple[ArrayLike, ...], is_affine: bool) -> Tensor:
    rows = np.empty((3, x.shape[1]))
    rows[0], rows[1], rows[2] = numbers
    dtype = torch.float64 if x.dtype in WIDE_INTEGERS else working_dtype(x)
    out, has_inf = _map_columns(x, torch.from_numpy(rows).to(x.device), is_affine, dtype)
    if has_inf:
        raise InfiniteValueError("x must not hold Inf")
    return out


def affine(x: Tensor, centre: ArrayLike, factor: ArrayLike, offset: ArrayLike = 0) -> Tensor:
    """Return `(x - centre) * factor + offset`."""
    return _map(x, (centre, factor, offset), is_affine=True)


def repair(
    x: Tensor, low: ArrayLike = -np.inf, high: ArrayLike = np.inf, fill: ArrayLike = np.nan
) -> Tensor:
    """Return `x` clipped to [low, high], with `fill` in place of NaN."""
    return _map(x, (low, high, fill), is_affine=False)
