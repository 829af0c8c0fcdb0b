"""The gradients of `normalise`. The activation's derivative is worked out again from the input.

With `d` the gradient before the activation, and `c` the centred input, the parameters need the sums
of `d` and `d c`. If the moments are the batch's own, the input needs them too, in a second pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.epilogue import absent, before_activation
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.norm.forward import CENTRE, Norm, make_norm, mean_and_gain, terms_of
from mlfast.kernels.cpu.norm.shares import (
    BLOCK,
    add_totals,
    as_rows,
    channel_sum,
    count_shares,
    or_line,
    piece,
    share,
    with_curve,
)
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, convert, lanes
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part, vectors
from mlfast.kernels.epilogue import CHEAP_CURVES, IDENTITY, RELU, Activation

_LEVEL, _TILT = range(2)


class Gradients(NamedTuple):
    """What to fill. Images are contiguous, and one may be the gradient. None is not wanted."""

    input: Tensor | None
    weight: Tensor | None  # (1, channels), or (images, channels) for gates
    bias: Tensor | None  # the same
    residual: Tensor | None


class _Rows(NamedTuple):
    """The operands of a pass: all lists, or one task's share."""

    gradient: View
    inputs: View
    residual: View  # this and the next may be absent
    added: View
    out: View  # absent only in the first pass


class _Lines(NamedTuple):
    """Scratch memory, for each value of a row."""

    zeros: View
    unwanted: View
    sums: View  # (2, values)


@jit
def _share_of_rows(lists: _Rows, task: int, shares: int, lines: _Lines) -> _Rows:
    gradient, inputs, residual, added, out = tuple(
        share(lists[at], task, shares) for at in range(5)
    )
    residual, added = or_line(residual, lines.zeros, inputs), or_line(added, lines.zeros, inputs)
    return _Rows(gradient, inputs, residual, added, or_line(out, lines.unwanted, inputs))


@jit
def _slope(
    rows: _Rows, at: tuple[int, int, int], terms: View, curve: Activation
) -> tuple[Vector, Vector, Vector]:
    """`d`, `c` and the scale, for some values of a row."""
    (row, first, count), width = at, lanes(terms)
    gradient, x, other = tuple(
        load_part(piece(rows[i], row, first, count), width) for i in range(3)
    )
    centre, scale, shift = tuple(load_part(piece(terms, i, first, width), width) for i in range(3))
    d = before_activation(gradient, (x - centre) * scale + shift + other, curve)
    return d, x - centre, scale


@jit
def _sum_vector(
    rows: _Rows, at: tuple[int, int, int], terms: View, curve: Activation, scales: bool, sums: View
) -> None:
    d, centred, scale = _slope(rows, at, terms, curve)
    vectors(piece(sums, 0, at[1], len(d)))[0] += d
    vectors(piece(sums, 1, at[1], len(d)))[0] += d * centred
    store_part(piece(rows.out, at[0], at[1], at[2]), d * scale if scales else d)


@jit
def _sum_slopes(
    task: int,
    curve: Constant,
    activation: Activation,
    shares: int,
    lists: _Rows,
    terms: View,
    lines: _Lines,
    scales: bool,
    totals: View,
) -> None:
    """The first pass. It stores `d`, or with `scales` the input's gradient."""
    rows, fixed = _share_of_rows(lists, task, shares, lines), with_curve(curve, activation)
    own, (count, length), width = (
        terms[task // shares % len(terms)],
        rows.inputs.shape,
        lanes(terms),
    )
    rest, short, wide = length % width, vectors(lines.sums), vectors(totals[task], width)
    clear(totals[task])
    for top in range(0, count, BLOCK):
        for row in range(top, min(top + BLOCK, count)):
            for first in range(0, length - rest, width):
                _sum_vector(rows, (row, first, width), own, fixed, scales, lines.sums)
            if rest > 0:
                _sum_vector(rows, (row, length - rest, rest), own, fixed, scales, lines.sums)
        for line in range(2):
            for index in range(short.shape[1]):
                wide[line, index] += convert(short[line, index], totals)
                short[line, index] = 0


@jit
def _pull_vector(
    rows: _Rows, at: tuple[int, int, int], terms: View, curve: Activation, trend: View
) -> None:
    (row, first, count), (d, centred, scale) = at, _slope(rows, at, terms, curve)
    if len(trend) > 0:
        level, tilt = tuple(vectors(piece(trend, i, first, len(d)))[0] for i in range(2))
        d = d - level - centred * tilt
    added = load_part(piece(rows.added, row, first, count), len(d))
    store_part(piece(rows.out, row, first, count), d * scale + added)


@jit
def _pull_share(
    task: int,
    curve: Constant,
    activation: Activation,
    shares: int,
    lists: _Rows,
    terms: View,
    lines: _Lines,
    trend: View,
) -> None:
    """The second pass. `trend` is the part of `d` that moves only the batch's moments, or empty."""
    rows, fixed = _share_of_rows(lists, task, shares, lines), with_curve(curve, activation)
    own, (count, length), width = (
        terms[task // shares % len(terms)],
        rows.inputs.shape,
        lanes(terms),
    )
    rest = length % width
    for row in range(count):
        for first in range(0, length - rest, width):
            _pull_vector(rows, (row, first, width), own, fixed, trend)
        if rest > 0:
            _pull_vector(rows, (row, length - rest, rest), own, fixed, trend)


@jit
def _conclude(
    group: int,
    sums: View,
    norm: Norm,
    terms: View,
    size: tuple[int, int],
    d_weight: View,
    d_bias: View,
    trend: View,
) -> None:
    count, channels = size
    for channel in range(channels):
        mean, gain = mean_and_gain(norm, channel)
        total, products = tuple(channel_sum(sums[group, at], channel, channels) for at in range(2))
        rounding = terms[group, CENTRE, channel] - mean
        if rounding != 0:
            products += rounding * total
        if len(d_weight) > 0:
            d_weight[group, channel] = products * gain
        if len(d_bias) > 0:
            d_bias[group, channel] = total
        tilt = products * gain * gain / count
        for index in range(channel, trend.shape[1], channels):
            trend[_LEVEL, index], trend[_TILT, index] = total / count + rounding * tilt, tilt


def gradients(
    gradient: Tensor,
    images: Tensor,
    numbers: tuple[Norm, Tensor],
    residual: Tensor | None,
    activation: Activation,
    is_of_batch: bool,
    out: Gradients,
    added: Tensor | None = None,
) -> None:
    """For a norm and its `terms_of`. `is_of_batch` says whose the moments are.

    `residual` was added before the activation. `added` is added to the input's gradient.
    """
    (norm, terms), channels, dtype = numbers, images.shape[3], images.dtype
    operands = gradient, images, residual, added, out.residual, out.input, None
    gradient, inputs, residual, added, d_sums, d_input, none = as_rows(
        *operands, joins_images=len(terms) == 1
    )
    shares, length, trend = count_shares(inputs), inputs.shape[2], absent(dtype, 2)
    tasks, padded = len(inputs) * shares, round_up(length, lane_count(dtype))
    lines = _Lines(*(Scratch(dtype, shape) for shape in ((padded,), (padded,), (2, padded))))

    def run(kernel: Any, curve: Activation, rows: _Rows, *rest: Any) -> None:
        arguments = Constant(int(curve.curve)), curve, shares, rows, terms, lines, *rest
        launch(kernel, *arguments, tasks=tasks, cost=16 * images.numel() // tasks)

    has_trend = is_of_batch and out.input is not None
    is_one_pass = not has_trend and operands[3] is None and out.residual is None
    stored = d_input if is_one_pass else d_sums
    if out.residual is None and activation.curve not in CHEAP_CURVES:
        stored = d_input  # keeping `d` there costs less than a second exponential
    totals = temporary(images, tasks, 2, padded, dtype=torch.float64)
    run(
        _sum_slopes,
        activation,
        _Rows(gradient, inputs, residual, none, stored),
        is_one_pass,
        totals,
    )

    if has_trend or out.weight is not None or out.bias is not None:
        trend = temporary(images, 2, padded) if has_trend else trend
        moments = make_norm(dtype, norm.moments, None, None, norm.eps)  # `terms` has the rest
        sums, size = add_totals(totals, len(terms))[:, :, :length], images.numel() // channels
        results = (absent(dtype, 2) if line is None else line for line in (out.weight, out.bias))
        arguments = sums, moments, terms, (size, channels), *results, trend
        launch(_conclude, *arguments, tasks=len(terms), cost=32 * channels)
    if out.input is not None and not is_one_pass:
        if stored.numel() > 0:
            gradient, residual, activation = stored, none, IDENTITY
        run(_pull_share, activation, _Rows(gradient, inputs, residual, added, d_input), trend)


def rectify(gradient: Tensor, outputs: Tensor, d_sums: Tensor, d_bias: Tensor | None) -> None:
    """Pass a gradient back through the ReLU that gave `outputs`, and sum it into `d_bias`."""
    norm = make_norm(outputs.dtype, None, None, None, 0)
    out = Gradients(d_sums, None, None if d_bias is None else d_bias[None], None)
    gradients(gradient, outputs, (norm, terms_of(norm, outputs)), None, RELU, False, out)
