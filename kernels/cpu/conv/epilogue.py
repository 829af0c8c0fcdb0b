"""What happens to a strip after its convolution: bias, residual, ReLU, pooling and the store."""

from typing import NamedTuple

import numpy as np

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.conv.strips import Strip, read_window
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.simd import Vector, broadcast, convert, lanes, maximum, where
from mlfast.kernels.cpu.view import View, vectors

IDENTITY, RELU, RELU_MAX_POOL, RELU_AVERAGE_POOL = range(4)
_WINDOW = 2 * 2


class Sink(NamedTuple):
    """Where outputs go, and what is done to them first. An absent tensor has no images."""

    out: View
    # A byte per output, with channels padded to whole vectors. Bit 2 * row + column is set if that
    # member of the pooling window receives gradient; without pooling, bit 0.
    mask: View
    bias: View  # padded to whole vectors
    residual: View
    activation: int


@jit
def _bit_if_active(value: Vector, bit: Vector) -> Vector:
    return where(value <= 0, 0, bit)  # as in torch, NaN passes gradient


@jit
def _relu(value: Vector) -> tuple[Vector, Vector]:
    return maximum(0, value), _bit_if_active(value, broadcast(1, value))


@jit
def _relu_max_pool(window: tuple[Vector, ...]) -> tuple[Vector, Vector]:
    best, bit = window[0], broadcast(1, window[0])
    for member in unrolled(1, _WINDOW):
        value = window[member]
        wins = (value > best) | (value != value)
        best, bit = where(wins, value, best), where(wins, 1 << member, bit)
    return maximum(0, best), _bit_if_active(best, bit)


@jit
def _relu_average_pool(window: tuple[Vector, ...]) -> tuple[Vector, Vector]:
    total = bits = broadcast(0, window[0])
    for member in unrolled(_WINDOW):
        value, is_active = _relu(window[member])
        total += value
        bits += is_active * (1 << member)
    return total * (1 / _WINDOW), bits


@jit
def _activate(
    sums: View, bias: View, activation: int, target: View, masks: View, keeps_mask: bool
) -> None:
    """Compute a row of outputs, and perhaps of `masks[0]`, from the top of `sums`."""
    for column in range(len(target)):
        for group in range(target.shape[1]):
            if activation >= RELU_MAX_POOL:
                corner = sums[:, 2 * column :, group]
                window = tuple(
                    corner[member // 2, member % 2] + bias[group] for member in range(_WINDOW)
                )
                if activation == RELU_MAX_POOL:
                    value, bits = _relu_max_pool(window)
                else:
                    value, bits = _relu_average_pool(window)
            else:
                value = bits = sums[0, column, group] + bias[group]
                if activation == RELU:
                    value, bits = _relu(value)
            target[column, group] = value
            if keeps_mask:
                masks[0, column, group] = convert(convert(bits, np.int32), np.uint8)


@jit
def select_channels(sink: Sink, first: int, end: int) -> Sink:
    """The part of `sink` for these channels."""
    out, mask, bias, residual, activation = sink
    return Sink(
        out[:, :, :, first:end],
        mask[:, :, :, first:],
        bias[first:],
        residual[:, :, :, first:end],
        activation,
    )


@subroutine
def finish_strip(sums: View, strip: Strip, sink: Sink, staging: View) -> None:
    """Store a strip, given its `sums`, (rows, columns, padded channels), which are overwritten."""
    groups = vectors(sums)
    if len(sink.residual) > 0:
        residual = staging[: strip.rows, : strip.columns, : sums.shape[2]]
        read_window(sink.residual[strip.image], strip.top, strip.left, residual)
        for row in range(strip.rows):
            for column in range(strip.columns):
                for group in range(groups.shape[2]):
                    groups[row, column, group] += vectors(residual)[row, column, group]

    shift = int(sink.activation >= RELU_MAX_POOL)
    top, left, columns = strip.top >> shift, strip.left >> shift, strip.columns >> shift
    out = sink.out[strip.image, top:, left : left + columns]
    channels = out.shape[2]
    stores_vectors = out.strides[2] == 1 and channels % lanes(out) == 0
    for row in range(strip.rows >> shift):
        target = (
            out[row] if stores_vectors else sums[row, :columns, : round_up(channels, lanes(out))]
        )
        masks = vectors(sink.mask, lanes(out))[strip.image :, top + row, left:]
        inputs, bias = groups[row << shift :], vectors(sink.bias)
        # A call for each pair of constants, so that the inner loop tests neither.
        for activation in unrolled(RELU_AVERAGE_POOL + 1):
            if sink.activation == activation and (len(masks) == 0 or activation == IDENTITY):
                _activate(inputs, bias, activation, vectors(target), masks, False)
            elif sink.activation == activation:
                _activate(inputs, bias, activation, vectors(target), masks, True)
        if not stores_vectors:
            copy(target[:, :channels], out[row])
