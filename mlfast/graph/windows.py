"""Which inputs each output of a pooling or an interpolation reads, as torch has it."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from mlfast.graph import operations as op
from mlfast.kernels.cpu.pooling import Windows
from mlfast.kernels.cpu.resampling import Neighbours
from mlfast.kernels.sizes import ceil_div


def on_axis(value: Any, axis: int) -> Any:
    """An option's value for the axis -2 or -1."""
    return value[max(axis, -len(value))] if isinstance(value, (tuple, list)) else value


def _windows(rows: list[tuple[int, int, int]], step: int = 1) -> Windows:
    return Windows(torch.tensor(rows, dtype=torch.int64, device="cpu"), step)


def single_row() -> Windows:
    """The first axis of a signal."""
    return _windows([(0, 1, 1)])


def pooling_windows(pooling: op.Pooling, length: int, axis: int) -> Windows:
    """Along one axis of this length."""
    window, stride, padding, dilation = (on_axis(value, axis) for value in pooling[3:7])
    room = length + 2 * padding - dilation * (window - 1) - 1
    count = (ceil_div(room, stride) if pooling.rounds_up else room // stride) + 1
    count -= (count - 1) * stride >= length + padding  # no window starts in the padding at the end
    rows = []
    for start in range(-padding, count * stride - padding, stride):
        inside = range(
            start % dilation if start < 0 else start,
            min(start + window * dilation, length),
            dilation,
        )
        padded = min(start + window, length + padding) - start
        rows.append((inside.start, len(inside), padded if pooling.counts_padding else len(inside)))
    return _windows(rows, dilation)


def adaptive_windows(pooling: op.AdaptivePooling, length: int, axis: int) -> Windows:
    """Along one axis of this length."""
    count = on_axis(pooling.size, axis) or length
    bounds = [(at * length // count, ceil_div((at + 1) * length, count)) for at in range(count)]
    return _windows([(start, end - start, end - start) for start, end in bounds])


def _size_and_factor(resample: op.Resample, length: int, axis: int) -> tuple[int, float | None]:
    factor = on_axis(resample.factor, axis)
    count = on_axis(resample.size, axis) if factor is None else math.floor(length * factor)
    return count, None if resample.recomputes_factor else factor


def nearest_windows(resample: op.Resample, length: int, axis: int) -> Windows:
    """Windows of one pixel. torch rounds in its own way, so it is asked to pick the indices."""
    count, factor = _size_and_factor(resample, length, axis)
    indices = torch.arange(length, dtype=torch.float32, device="cpu")[None, None]
    picked = F.interpolate(indices, None if factor else count, factor, resample.mode)
    return _windows([(index, 1, 1) for index in picked.flatten().long().tolist()])


def neighbours(resample: op.Resample, length: int, axis: int, dtype: torch.dtype) -> Neighbours:
    """For linear interpolation along one axis, with positions rounded to `dtype` as torch's are."""
    count, factor = _size_and_factor(resample, length, axis)
    positions = torch.arange(count, dtype=dtype, device="cpu")
    if resample.aligns_corners:
        positions *= (length - 1) / max(count - 1, 1)
    elif count != length:
        positions = ((positions + 0.5) * (1 / factor if factor else length / count) - 0.5).clamp(0)
    before = positions.long().clamp(max=length - 1)
    after, share = (
        (before + (count != length)).clamp(max=length - 1),
        (positions - before).clamp(0, 1),
    )
    return Neighbours(torch.stack((before, after), 1), torch.stack((1 - share, share), 1))
