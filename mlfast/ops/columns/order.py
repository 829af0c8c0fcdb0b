"""Each column's quantiles and most frequent value, exactly."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.columns.summary import COLUMN_DTYPES
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned

_KERNEL_WINS_FROM = 1 << 13  # rows
_BLOCK_VALUES = 1 << 22  # sorted at a time
_MARGIN = 2  # a rank in a sample of m has a standard deviation of at most √m / 2: this is 4 of them


def _sort_in_place(rows: Tensor) -> Tensor:
    """Sort along the last axis, with NaN last."""
    if not rows.is_cpu:
        return rows.copy_(rows.sort().values)
    rows.numpy().sort()  # vectorised, and many times faster than torch's
    return rows


def _float_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float64


def _sorted_columns(x: Tensor) -> Iterator[Tensor]:
    """The columns as sorted rows, a few at a time."""
    for block in x.split(max(_BLOCK_VALUES // len(x), 1), dim=1):
        rows = block.T.to(_float_dtype(x), memory_format=torch.contiguous_format, copy=True)
        yield _sort_in_place(rows)


def _select_by_sorting(x: Tensor, ranks: Tensor, *_: object) -> Tensor:
    values, first = x.new_empty(ranks.shape, dtype=_float_dtype(x)), 0
    for rows in _sorted_columns(x):
        own = slice(first, first := first + len(rows))
        values[own] = rows[:, None].take_along_dim(ranks[own], 2)
    return values


def _brackets(x: Tensor, shares: Tensor, size: int) -> Tensor:
    """From a sample of rows, values that very likely enclose those at these shares of the ranks."""
    rows = np.sort(np.random.default_rng(0).integers(len(x), size=size))
    sample = torch.cat([*_sorted_columns(x[torch.from_numpy(rows)])])[:, None]
    count = size - sample.isnan().sum(2, keepdim=True)
    sides = torch.tensor([-1, 1], device=x.device)
    places = (shares * count + sides * (_MARGIN * count.sqrt() + 1)).long()
    ends = sample.take_along_dim(places.clamp(0, size - 1), 2)
    return ends.where(places >= 0, -math.inf).where(places < count, math.inf)


def _neighbours_in_order(rows: Tensor, places: Tensor) -> Tensor:
    """What sorting would put at each row's two places, of which the second is at most 1 later."""
    values = np.empty(places.shape, rows.numpy().dtype)
    flat = (x.reshape(-1, x.shape[-1]) for x in (rows.numpy(), places.numpy(), values))
    for row, (first, second), pair in zip(*flat, strict=True):
        row.partition(first)  # vectorised only for a single place
        pair[:] = row[first], row[second:].min()
    return torch.from_numpy(values)


def _select_by_sampling(x: Tensor, ranks: Tensor, counts: Tensor) -> Tensor:
    """Look only at the few values inside each bracket, or sort the column if one has missed."""
    from mlfast.kernels.cpu.columns.brackets import sift

    size = math.ceil(len(x) ** (2 / 3))  # a sample about as large as what it leaves to sort
    ends = _brackets(x, ranks / counts.clamp(min=1)[:, None, None], size)
    expected = len(x) * 2 * _MARGIN / math.sqrt(size)
    tally, found, is_complete = sift(x, ends, room=math.ceil(expected * (1 + 3 / size**0.25)))
    below, up_to_low, inside, up_to_high = (part[..., None] for part in tally)

    places = ranks - up_to_low
    values = _neighbours_in_order(found, places.clamp(0, found.shape[2] - 1))
    values = values.where(places >= 0, ends[..., :1]).where(places < inside, ends[..., 1:])
    is_found = (below <= ranks) & (ranks < up_to_high) & is_complete[..., None]
    for column in (~is_found.flatten(1).all(1)).nonzero():
        values[column] = _select_by_sorting(x[:, column], ranks[column])
    return values


@planned
def _select(x: Tensor, ranks: Tensor, counts: Tensor) -> Plan:
    has_kernel = choose_kernel(
        "quantiles", x, wins=len(x) >= _KERNEL_WINS_FROM, dtypes=COLUMN_DTYPES
    )
    return _select_by_sampling if has_kernel else _select_by_sorting


def quantiles(x: Tensor, fractions: Sequence[float], counts: Tensor) -> Tensor:
    """Return float64 (fractions, d), as `numpy.nanquantile`. `counts` are those of `summarise`."""
    x = x.detach()
    positions = (counts[:, None] - 1).clamp(min=0) * counts.new_tensor(fractions)
    ranks = torch.stack((positions.floor(), positions.ceil()), 2).long()
    lower, upper = _select(x, ranks, counts).double().unbind(2)
    return lower.lerp(upper, positions.frac()).T


def _most_frequent(rows: Tensor) -> Tensor:
    begins = torch.ones_like(rows, dtype=torch.bool)
    torch.ne(rows[:, 1:], rows[:, :-1], out=begins[:, 1:])  # each NaN is a run of one, and last
    starts = begins.view(-1).nonzero()[:, 0]
    sizes = starts.diff(append=starts.new_tensor([rows.numel()]))
    scores = torch.zeros_like(rows, dtype=torch.int64).put_(starts, sizes)
    return rows.take_along_dim(scores.argmax(1, keepdim=True), 1)[:, 0]


def modes(x: Tensor) -> Tensor:
    """Return each column's most frequent value, or the smallest of several, as float64."""
    return torch.cat([*map(_most_frequent, _sorted_columns(x.detach()))]).double()
