"""The gradients of `normalise`. The activation's derivative is worked out again from the input.

With `d` the gradient before the activation, and `c` the centred input, the parameters need the sums
of `d` and `d c`. If the moments are the batch's own, the input needs them too, in a second pass.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.epilogue import absent, before_activation
from mlfast.kernels.cpu.norm.forward import CENTRE, Norm, load_terms, mean_and_gain, terms_of
from mlfast.kernels.cpu.norm.shares import (
    BLOCK,
    REGISTERS,
    accumulate,
    add_totals,
    as_lists,
    count_shares,
    share,
)
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part
from mlfast.kernels.epilogue import CHEAP_CURVES, IDENTITY, Activation

_LEVEL, _TILT = range(2)


class Gradients(NamedTuple):
    """What to fill. Images are contiguous, and None if they are not wanted."""

    input: Tensor | None
    weight: Tensor  # (1, channels), or (images, channels) for gates
    bias: Tensor  # the same
    residual: Tensor | None


@jit
def _pull_share(
    task: int,
    shares: int,
    lists: tuple[View, View, View, View, View],
    terms: View,
    activation: Activation,
    trend: View,
    totals: View,
) -> None:
    """`trend` is the part of `d` that moves only the batch's moments: a line in `c`, or empty."""
    gradient, inputs, residual, d_sums, d_input = tuple(
        share(lists[at], task, shares) for at in range(5)
    )
    width = lanes(inputs, REGISTERS)
    if len(totals) > 0:
        clear(totals[task])
    for top in range(0, len(inputs), BLOCK):
        for first in range(0, inputs.shape[1], width):
            centre, scale, shift = load_terms(terms, task // shares, first)
            total = products = level = tilt = broadcast(0, centre)
            if len(trend) > 0:
                level = load_part(trend[_LEVEL, first:], width)
                tilt = load_part(trend[_TILT, first:], width)
            for pixel in range(top, min(top + BLOCK, len(inputs))):
                centred = load_part(inputs[pixel, first:], width) - centre
                value = centred * scale + shift
                if len(residual) > 0:
                    value += load_part(residual[pixel, first:], width)
                d = before_activation(load_part(gradient[pixel, first:], width), value, activation)
                total += d
                products += d * centred
                if len(d_sums) > 0:
                    store_part(d_sums[pixel, first:], d)
                if len(d_input) > 0:
                    d = d - level - centred * tilt if len(trend) > 0 else d
                    store_part(d_input[pixel, first:], d * scale)
            if len(totals) > 0:
                accumulate(totals[task, 0, first:], total)
                accumulate(totals[task, 1, first:], products)


@jit
def _conclude(
    group: int,
    sums: View,
    norm: Norm,
    terms: View,
    count: int,
    d_weight: View,
    d_bias: View,
    trend: View,
) -> None:
    for channel in range(sums.shape[2]):
        mean, gain = mean_and_gain(norm, channel)
        total, products = sums[group, 0, channel], sums[group, 1, channel]
        rounding = terms[group, CENTRE, channel] - mean
        if rounding != 0:
            products += rounding * total
        d_weight[group, channel], d_bias[group, channel] = products * gain, total
        if len(trend) > 0:
            tilt = products * gain * gain / count
            trend[_LEVEL, channel], trend[_TILT, channel] = total / count + rounding * tilt, tilt


def gradients(
    gradient: Tensor,
    images: Tensor,
    norm: Norm,
    residual: Tensor | None,
    activation: Activation,
    is_of_batch: bool,
    out: Gradients,
) -> None:
    """`residual` was added before the activation. `is_of_batch` says whose the moments are."""
    terms, channels = terms_of(norm, images), images.shape[3]
    operands = gradient, images, residual, out.residual, out.input, None
    gradient, inputs, residual, d_sums, d_input, none = as_lists(
        *operands, joins_images=len(terms) == 1
    )
    shares, no_trend = count_shares(inputs), absent(images.dtype, 2)
    tasks = len(inputs) * shares

    def pull(lists: tuple[Tensor, ...], curve: Activation, trend: Tensor, totals: Tensor) -> None:
        arguments = shares, lists, terms, curve, trend, totals
        launch(_pull_share, *arguments, tasks=tasks, cost=16 * images.numel() // tasks)

    has_second_pass = is_of_batch and out.input is not None
    if has_second_pass and d_sums is none and activation.curve not in CHEAP_CURVES:
        d_sums = d_input  # storing `d` there costs less than a second exponential
    totals = temporary(images, tasks, 2, channels, dtype=torch.float64)
    first_pass = gradient, inputs, residual, d_sums, none if has_second_pass else d_input
    pull(first_pass, activation, no_trend, totals)

    trend = temporary(images, 2, channels) if has_second_pass else no_trend
    arguments = add_totals(totals, len(terms)), norm, terms, images.numel() // channels
    launch(_conclude, *arguments, out.weight, out.bias, trend, tasks=len(terms), cost=32 * channels)
    if has_second_pass:
        if d_sums is not none:
            gradient, residual, activation = d_sums, none, IDENTITY
        second_pass = gradient, inputs, residual, none, d_input
        pull(second_pass, activation, trend, absent(torch.float64, 3))
