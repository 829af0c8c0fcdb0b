"""`activation((x - mean) / deviation * weight + bias + residual)`, in one pass.

The mean is subtracted first. Folding it into the bias would lose the digits of data far from 0.
"""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.epilogue import activate
from mlfast.kernels.cpu.norm.moments import MEAN, VARIANCE
from mlfast.kernels.cpu.norm.shares import BLOCK, REGISTERS, as_lists, count_shares, share
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, lanes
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


@jit
def mean_and_gain(norm: Norm, channel: int) -> tuple[float, float]:
    """The gain is the inverse of the standard deviation."""
    if len(norm.moments) == 0:
        return 0.0, 1.0
    return norm.moments[MEAN, channel], 1 / math.sqrt(norm.moments[VARIANCE, channel] + norm.eps)


@jit
def _fill_terms(group: int, norm: Norm, terms: View) -> None:
    for channel in range(terms.shape[2]):
        mean, gain = mean_and_gain(norm, channel)
        scale = gain * norm.weight[group, channel] if len(norm.weight) > 0 else gain
        shift = float(norm.bias[channel]) if len(norm.bias) > 0 else 0.0
        terms[group, CENTRE, channel], terms[group, SCALE, channel] = mean, scale
        rounding = terms[group, CENTRE, channel] - mean
        terms[group, SHIFT, channel] = shift + rounding * scale if rounding != 0 else shift


def terms_of(norm: Norm, images: Tensor) -> Tensor:
    """The centre, the scale and the shift of each channel: for all images, or for each."""
    terms = temporary(images, max(len(norm.weight), 1), 3, images.shape[3])
    launch(_fill_terms, norm, terms, tasks=len(terms), cost=32 * images.shape[3])
    return terms


@jit
def load_terms(terms: View, index: int, first: int) -> tuple[Vector, Vector, Vector]:
    """Those of one list, for a vector of channels."""
    lines, width = terms[index % len(terms), :, first:], lanes(terms, REGISTERS)
    centre, scale = load_part(lines[CENTRE], width), load_part(lines[SCALE], width)
    return centre, scale, load_part(lines[SHIFT], width)


@jit
def _normalise_share(
    task: int,
    shares: int,
    lists: tuple[View, View, View, View],
    terms: View,
    activation: Activation,
) -> None:
    inputs, before, after, out = tuple(share(lists[at], task, shares) for at in range(4))
    width = lanes(out, REGISTERS)
    for top in range(0, len(out), BLOCK):
        for first in range(0, out.shape[1], width):
            centre, scale, shift = load_terms(terms, task // shares, first)
            for pixel in range(top, min(top + BLOCK, len(out))):
                value = (load_part(inputs[pixel, first:], width) - centre) * scale + shift
                if len(before) > 0:
                    value += load_part(before[pixel, first:], width)
                value = activate(value, activation)
                if len(after) > 0:
                    value += load_part(after[pixel, first:], width)
                store_part(out[pixel, first:], value)


def normalise(
    images: Tensor,
    norm: Norm,
    before: Tensor | None,
    activation: Activation,
    after: Tensor | None,
    out: Tensor,
) -> None:
    """Fill `out`, which is contiguous. Residuals are added `before` and `after` the activation."""
    terms = terms_of(norm, images)
    lists = tuple(as_lists(images, before, after, out, joins_images=len(terms) == 1))
    shares = count_shares(lists[0])
    tasks = len(lists[0]) * shares
    cost = 8 * out.numel() // tasks
    launch(_normalise_share, shares, lists, terms, activation, tasks=tasks, cost=cost)
