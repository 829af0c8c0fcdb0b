"""Each column's moments and extremes."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.precision import working_dtype

WIDE_INTEGERS = torch.int32, torch.int64  # which count as float64, without a copy
COLUMN_DTYPES = torch.float32, torch.float64, *WIDE_INTEGERS

_KERNEL_WINS_FROM, _RECORDING_WINS_FROM = 1 << 14, 1 << 10  # values
_LONGEST_ROW = 512  # whose running extremes stay in L1
_FEWEST_ROWS = 512
_EPS = torch.finfo(torch.float64).eps
_BLOCK_VALUES = 1 << 24  # that the reference holds in float64 at a time
_PIXEL_VALUES = 1 << 22  # held as floats at a time


class Summary(NamedTuple):
    """Float64 vectors. A column without values has a mean and variance of NaN, and ±Inf bounds."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    variance: Tensor  # biased
    minimum: Tensor
    maximum: Tensor

    def pooled(self) -> "Summary":
        """Merge the summaries that are stacked along the first axis, by Chan's formula."""
        if len(self.count) == 1:
            return Summary(*(field[0] for field in self))
        count, low, high = self.count.sum(0), self.minimum.amin(0), self.maximum.amax(0)

        def average(values: Tensor) -> Tensor:
            return torch.where(self.count > 0, values, 0).mul_(self.count / count).sum(0)

        mean = average(self.mean).clamp_(low, high)  # which makes a constant column's exact
        return Summary(count, mean, average(self.variance + (self.mean - mean).square()), low, high)

    def merged(self, other: "Summary") -> "Summary":
        """The summary of both sets of rows."""
        return Summary(*map(torch.stack, zip(self, other, strict=True))).pooled()

    def is_constant(self) -> Tensor:
        """Whether a column's values, if any, differ by rounding alone."""
        return are_close(self.minimum, self.maximum)


def are_close(low: Any, high: Any) -> Any:
    """Whether `high` exceeds `low` by no more than the rounding of float64."""
    return high - low <= _EPS * abs(low) + _EPS * abs(high)


def _reference_extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    x, is_missing = x if x.is_floating_point() else x.double(), x.isnan()
    return x.masked_fill(is_missing, math.inf).amin(0), x.masked_fill(is_missing, -math.inf).amax(0)


def _reference(block: Tensor) -> Summary:
    x, is_present = block.double(), ~block.isnan()
    low, high = _reference_extremes(x)
    count = is_present.sum(0, dtype=torch.float64)
    offsets = (x - low).nansum(0) / count
    variance = (x - (low + offsets)).square_().nansum(0) / count
    return Summary(count, low + offsets, variance, low, high)


def _as_table(images: Tensor) -> Summary:
    """Summarise memory as the table that it is, and then pool the columns of each channel."""
    channels, floats = images.shape[1], images.to(working_dtype(images))
    if floats.stride(1) == 1 and channels > 1:
        table = floats.movedim(1, 3).flatten(2).flatten(0, 1)
    else:
        table = floats.flatten(2).flatten(0, 1).T
    return Summary(*(field.view(-1, channels) for field in summarise(table))).pooled()


def _of_bytes(images: Tensor) -> Summary:
    from mlfast.kernels.cpu.columns.pixels import pixel_sums

    parts, n = pixel_sums(images).numpy(), images.numel() // images.shape[1]
    totals, squares = parts[:, :2].sum(0).astype(object)  # Python's integers cannot overflow
    moments = [n] * len(totals), totals / n, (n * squares - totals * totals) / n**2
    fields = np.array([*moments, parts[:, 2].min(0), parts[:, 3].max(0)], np.float64)
    return Summary(*torch.from_numpy(fields))


@planned
def _summarise(x: Tensor) -> Plan:
    if not choose_kernel(
        "summarise", x, wins=x.numel() >= _RECORDING_WINS_FROM, dtypes=COLUMN_DTYPES
    ):
        rows = max(_BLOCK_VALUES // x.shape[1], 1)
        return lambda x: functools.reduce(Summary.merged, map(_reference, x.split(rows)))
    from mlfast.kernels.cpu.columns.summary import summarise_columns
    from mlfast.kernels.cpu.recording import Recording

    kernel = Recording(summarise_columns, x)
    return lambda x: Summary(*kernel(x).unbind())


def summarise(x: Tensor) -> Summary:
    """Summarise the columns of a matrix that has rows, on its device."""
    return _summarise(x.detach().resolve_neg())


@planned
def summarise_pixels(images: Tensor) -> Plan:
    """Summarise the channels of (n, channels, height, width) images, on their own scale."""
    is_interleaved = images.shape[1] <= 4 and images.movedim(1, 3).is_contiguous()
    is_bytes = images.dtype == torch.uint8 and (images.is_contiguous() or is_interleaved)
    wins = images.numel() >= _KERNEL_WINS_FROM
    if is_bytes and choose_kernel("summarise", images, wins=wins, dtypes=(torch.uint8,)):
        return _of_bytes
    count = 1 + _PIXEL_VALUES // images[0].numel()
    return lambda images: functools.reduce(Summary.merged, map(_as_table, images.split(count)))


@planned
def _extremes(x: Tensor) -> Plan:
    is_large = x.numel() >= _KERNEL_WINS_FROM
    is_dense = x.is_contiguous() or x.T.is_contiguous()
    fits = (
        is_dense and x.is_floating_point() and len(x) >= _FEWEST_ROWS and x.shape[1] <= _LONGEST_ROW
    )
    if not (fits and choose_kernel("extremes", x, wins=is_large)):
        return (lambda x: summarise(x)[-2:]) if is_large else _reference_extremes
    from mlfast.kernels.cpu.columns import extremes as kernel

    return kernel.extremes


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The minimum and the maximum of `summarise`, which are quicker to find alone."""
    low, high = _extremes(x.detach())
    return low.double(), high.double()
