"""Maps of each value, with three numbers for each column or channel.

Memory is read and written in order, whatever the layout. Where columns alternate in it, their
numbers repeat with the same period, and a vector of them is loaded at the matching phase.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba.core import cgutils, types
from torch import Tensor

from mlfast.kernels.cpu.columns.recycling import empty_result
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import (
    Vector,
    VectorType,
    broadcast,
    convert,
    max_lane,
    maximum,
    minimum,
    where,
)
from mlfast.kernels.cpu.target import CACHE_LINE, lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import Layout, View, ViewType, address, item_bytes, strided, vectors

_LANES = 2 * lane_count(torch.float32)  # two registers share the work of keeping the phase
# Pieces are long, because threads that reach a new huge page together each clear one.
_LONGEST_PIECE = 1 << 23  # values
_ALIGNMENT = min(CACHE_LINE, 4 * _LANES)  # bytes
_UNCACHED_BYTES = 1 << 25  # a larger result would leave the cache before it is read


@primitive
def _stream(_: ViewType, __: VectorType) -> Lowering:
    """`_stream(line, vector)` stores past the cache, which need not read the old values first.

    The line is aligned. The atomic count that ends a task makes the store visible.
    """

    def emit(_: Any, builder: Any, line: Any, vector: Any) -> None:
        pointer = builder.bitcast(Layout.unpack(builder, line).data, vector.type.as_pointer())
        store = builder.store(vector, pointer, align=_ALIGNMENT)
        store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))

    return types.none, emit


@jit
def _sliding(values: View) -> View:
    """The vectors that start at each element."""
    return strided(vectors(values, _LANES), (len(values) - _LANES + 1,), (1,))


@jit
def _mapped(value: Vector, numbers: View, phase: int, is_affine: bool) -> Vector:
    first, second, third = tuple(_sliding(numbers[index])[phase] for index in range(3))
    if is_affine:
        return (value - first) * second + third
    return where(value == value, minimum(second, maximum(first, value)), third)


@jit
def _map_values(
    source: View, target: View, numbers: View, span: tuple[int, int], is_affine: bool, streams: bool
) -> bool:
    """Map whole vectors from the span's start. Returns whether a value is infinite."""
    (start, stop), period = span, numbers.shape[1] - _LANES + 1
    phase, step = start % period, _LANES % period
    sources, targets = _sliding(source), _sliding(target)
    largest = broadcast(0, targets)
    for index in range(start, stop - _LANES + 1, _LANES):
        value = convert(sources[index], targets)
        largest = maximum(abs(value), largest)
        result = _mapped(convert(value, np.float64), numbers, phase, is_affine)
        if streams:
            _stream(target[index:], convert(result, targets))
        else:
            targets[index] = convert(result, targets)
        phase = phase + step if phase + step < period else phase + step - period
    return max_lane(largest) == math.inf


@jit
def _map_piece(
    task: int, piece: int, x: View, out: View, numbers: View, is_affine: int, has_inf: View
) -> None:
    (count, length), begin = x.shape, task * piece
    for run in range(begin // length, min(ceil_div(begin + piece, length), count)):
        start = max(begin - run * length, 0)
        stop = max(min(begin + piece - run * length, length), _LANES)
        source, target, own = x[run], out[run], numbers[:, run % numbers.shape[1]]
        aligned = start + -address(target[start:]) % _ALIGNMENT // item_bytes(target)
        # The first and the last vector may overlap the aligned ones.
        spans = (start, min(start + _LANES, stop)), (aligned, stop), (stop - _LANES, stop)
        for part in range(len(spans)):
            streams = part == 1 and count * length * item_bytes(out) >= _UNCACHED_BYTES
            if is_affine:  # two calls, so that the test is folded out of the loop
                found = _map_values(source, target, own, spans[part], True, streams)
            else:
                found = _map_values(source, target, own, spans[part], False, streams)
            if found:
                has_inf[0] = 1


def _map_runs(runs: Tensor, out: Tensor, numbers: Tensor, is_affine: bool) -> bool:
    """Map the rows of `runs`, which take turns at `numbers`: (3, turns, period)."""
    (count, length), period = runs.shape, numbers.shape[2]
    if length < _LANES:
        wider = out.new_empty(count, length + _LANES)
        has_inf = _map_runs(F.pad(runs, (0, _LANES)), wider, numbers, is_affine)
        out.copy_(wider[:, :length])
        return has_inf
    repeated = torch.from_numpy(numbers.numpy().take(np.arange(period + _LANES - 1) % period, 2))
    status = runs.new_zeros(1, dtype=torch.int32)
    tasks = round_up(ceil_div(runs.numel(), _LONGEST_PIECE), torch.get_num_threads())
    piece = ceil_div(runs.numel(), tasks)
    launch(_map_piece, piece, runs, out, repeated, is_affine, status, tasks=tasks, cost=piece)
    return bool(status)


def map_columns(
    x: Tensor, numbers: Tensor, is_affine: bool, dtype: torch.dtype
) -> tuple[Tensor, bool]:
    """Return `x`, (n, d, ...), mapped into `dtype` and its own layout, and whether it holds Inf.

    `numbers` are float64 (3, d): the centres, factors and offsets of an affine map, or else the
    lower and upper bounds to clip to, and what to put in place of NaN.
    """
    if x.ndim == 2 and x.stride(0) < x.stride(1) and min(x.shape) > 1:  # column-major
        order, runs, numbers = [1, 0], x.shape[1], numbers[..., None]
    elif x.ndim == 2 or x.movedim(1, -1).is_contiguous():  # row-major, or channels last
        order, runs, numbers = [0, *range(2, x.ndim), 1], 1, numbers[:, None]
    else:  # a plane for each channel
        order, runs, numbers = [*range(x.ndim)], len(x) * x.shape[1], numbers[..., None]
    source, out = x.permute(order).contiguous(), empty_result(x.numel(), dtype)
    has_inf = _map_runs(source.view(runs, -1), out.view(runs, -1), numbers, is_affine)
    return out.view(source.shape).movedim([*range(x.ndim)], order), has_inf
