"""`activation((x - mean) / deviation * weight + bias + residual)`, in one pass.

The mean is subtracted first. Folding it into the bias would lose the digits of data far from 0.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.epilogue import absent, activate
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.maps import copy_images
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.norm.moments import MEAN, VARIANCE
from mlfast.kernels.cpu.norm.shares import (
    as_rows,
    count_shares,
    has_even_steps,
    or_line,
    piece,
    pixels_in_row,
    share,
    with_curve,
)
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import lanes
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part
from mlfast.kernels.epilogue import Activation

CENTRE, SCALE, SHIFT = range(3)


class Norm(NamedTuple):
    """The numbers for each channel. Any of the views may be empty."""

    moments: View  # (2, channels), in float64
    weight: View  # (1, channels), or (images, channels) for gates
    bias: View
    eps: float


def make_norm(
    dtype: torch.dtype,
    moments: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Norm:
    """`weight` is (channels,), or (images, channels) for gates."""
    return Norm(
        absent(torch.float64, 2) if moments is None else moments,
        absent(dtype, 2) if weight is None else weight if weight.ndim == 2 else weight[None],
        absent(dtype, 1) if bias is None else bias,
        float(eps),
    )


@jit
def mean_and_gain(norm: Norm, channel: int) -> tuple[float, float]:
    """The gain is the inverse of the standard deviation."""
    if len(norm.moments) == 0:
        return 0.0, 1.0
    return norm.moments[MEAN, channel], 1 / math.sqrt(norm.moments[VARIANCE, channel] + norm.eps)


@jit
def _fill_terms(group: int, norm: Norm, channels: int, terms: View) -> None:
    lines = terms[group]
    for channel in range(channels):
        mean, gain = mean_and_gain(norm, channel)
        scale = gain * norm.weight[group, channel] if len(norm.weight) > 0 else gain
        shift = float(norm.bias[channel]) if len(norm.bias) > 0 else 0.0
        lines[CENTRE, channel] = mean
        rounding = lines[CENTRE, channel] - mean
        shift = shift + rounding * scale if rounding != 0 else shift
        for index in range(channel, lines.shape[1], channels):
            lines[CENTRE, index], lines[SCALE, index], lines[SHIFT, index] = mean, scale, shift


def terms_of(norm: Norm, images: Tensor) -> Tensor:
    """The centre, the scale and the shift of each value of a row: for all images, or for each."""
    channels = images.shape[3]
    length = round_up(pixels_in_row(images) * channels, lane_count(images.dtype))
    terms = temporary(images, max(len(norm.weight), 1), 3, length)
    launch(_fill_terms, norm, channels, terms, tasks=len(terms), cost=32 * channels)
    return terms


@jit
def _normalise_vector(
    rows: tuple[View, View, View, View], at: tuple[int, int, int], terms: View, curve: Activation
) -> None:
    (row, first, count), width = at, lanes(terms)
    x, before, after = tuple(load_part(piece(rows[i], row, first, count), width) for i in range(3))
    centre, scale, shift = tuple(load_part(piece(terms, i, first, width), width) for i in range(3))
    value = activate((x - centre) * scale + shift + before, curve) + after
    store_part(piece(rows[3], row, first, count), value)


@jit
def _normalise_share(
    task: int,
    curve: Constant,
    activation: Activation,
    shares: int,
    lists: tuple[View, View, View, View],
    terms: View,
    zeros: View,
) -> None:
    inputs, before, after, out = tuple(share(lists[at], task, shares) for at in range(4))
    rows = inputs, or_line(before, zeros, out), or_line(after, zeros, out), out
    lines, fixed = terms[task // shares % len(terms)], with_curve(curve, activation)
    width, rest = lanes(out), out.shape[1] % lanes(out)
    for row in range(len(out)):
        for first in range(0, out.shape[1] - rest, width):
            _normalise_vector(rows, (row, first, width), lines, fixed)
        if rest > 0:
            _normalise_vector(rows, (row, out.shape[1] - rest, rest), lines, fixed)


def normalise(
    images: Tensor,
    terms: Tensor,
    before: Tensor | None,
    activation: Activation,
    after: Tensor | None,
    out: Tensor,
) -> None:
    """Fill `out`. Residuals join before or after the activation."""
    target = out if has_even_steps(out) else temporary(out, *out.shape)
    lists = tuple(as_rows(images, before, after, target, joins_images=len(terms) == 1))
    shares = count_shares(lists[0])
    tasks = len(lists[0]) * shares
    cost = 8 * out.numel() // tasks
    curve, zeros = Constant(int(activation.curve)), Scratch(out.dtype, terms.shape[2:])
    launch(_normalise_share, curve, activation, shares, lists, terms, zeros, tasks=tasks, cost=cost)
    if target is not out:
        copy_images(target, out)
