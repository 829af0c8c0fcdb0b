"""Pooling, means and interpolation on a tape."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mlfast.graph import lowering, windows
from mlfast.graph import operations as op
from mlfast.graph.layouts import as_pixels
from mlfast.graph.tape.tape import Backward, Tape, fresh, like
from mlfast.kernels.cpu import unpooling
from mlfast.kernels.cpu.maps import with_dense_channels
from mlfast.kernels.epilogue import Pool


def mean(tape: Tape, step: Any, destination: lowering.Destination) -> Tensor:
    """Over all pixels. Its gradient is the same in each, and so is stored once."""
    input = step.input

    def pull(backward: Backward, gradient: Tensor) -> None:
        rows = gradient.view(gradient.shape[:2])
        share = op.PerChannel(None, rows.numel() / input.numel(), op.Operator.MULTIPLY, None)
        rows = lowering.lower(op.Chain(op.View(rows), -1, (share,)), fresh(rows))
        backward.add(input, rows[(..., *[None] * (input.ndim - 2))].expand(input.shape))

    return tape.record(lowering.lower(step, destination), [input], pull)


def _spreading(
    tape: Tape, input: Tensor, out: Tensor, readers: list[unpooling.Readers], winners: Any = None
) -> Tensor:
    axis = -1 - len(readers)
    down, across = [unpooling.window_readers(windows.single_row(), 1, input.dtype), *readers][-2:]

    def pixels(value: Tensor | None) -> Any:
        return None if value is None else with_dense_channels(as_pixels(value, axis))

    def pull(backward: Backward, gradient: Tensor) -> None:
        operands = pixels(gradient), winners, down, across, pixels(backward.take(input))
        unpooling.spread(*operands, pixels(d_input := like(input, axis)))
        backward.add_new(input, d_input)

    return tape.record(out, [input], pull)


def _over_windows(
    tape: Tape,
    step: Any,
    axes: int,
    find: Callable[[Any, int, int], Any],
    destination: lowering.Destination,
) -> Tensor:
    input, axis, is_max = step.input, -1 - axes, getattr(step, "kind", None) == Pool.MAX
    tables = [find(step, input.shape[side], side) for side in range(-axes, 0)]
    readers_of = functools.partial(unpooling.window_readers, dtype=input.dtype, is_max=is_max)
    readers = list(map(readers_of, tables, input.shape[-axes:]))
    if not is_max:
        return _spreading(tape, input, lowering.lower(step, destination), readers)
    out = destination((*input.shape[:-axes], *(len(each.table) for each in tables)), axis)
    down, across = [windows.single_row(), *tables][-2:]
    images = with_dense_channels(as_pixels(input, axis))
    winners = unpooling.pool_with_winners(images, down, across, as_pixels(out, axis))
    return _spreading(tape, input, out, readers, winners)


def pool(tape: Tape, step: Any, destination: lowering.Destination) -> Tensor:
    """A `Pooling` or an `AdaptivePooling`."""
    if isinstance(step, op.Pooling):
        return _over_windows(tape, step, step.axes, windows.pooling_windows, destination)
    if step.kind == Pool.AVERAGE and all(windows.on_axis(step.size, x) == 1 for x in (-2, -1)):
        return mean(tape, step, destination)
    return _over_windows(tape, step, step.axes, windows.adaptive_windows, destination)


def resample(tape: Tape, step: op.Resample, destination: lowering.Destination) -> Tensor:
    """`F.interpolate`."""
    input, axes = step.input, step.input.ndim - 2
    if step.mode.startswith("nearest"):
        return _over_windows(tape, step, axes, windows.nearest_windows, destination)
    readers = [
        unpooling.neighbour_readers(windows.neighbours(step, length, side, input.dtype), length)
        for side, length in enumerate(input.shape[2:], -axes)
    ]
    return _spreading(tape, input, lowering.lower(step, destination), readers)
