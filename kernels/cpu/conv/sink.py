"""Where a convolution's sums go: through the epilogue, into images of any layout."""

from typing import NamedTuple

import numpy as np

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.conv.strips import AVERAGE_POOL, MAX_POOL, NO_POOL, Strip, read_window
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.epilogue import Finish, finish_pixels, from_channel, scale_and_bias
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.norm.moments import sum_powers
from mlfast.kernels.cpu.simd import Vector, broadcast, convert, lanes, maximum, where
from mlfast.kernels.cpu.view import View, store_part, vectors

_WINDOW = 2 * 2


class Sink(NamedTuple):
    """Where outputs go, and what is done to them first. An absent tensor has no images."""

    out: View
    # Only after a ReLU: a byte per output. Bit 2 * row + column is set if that member of the
    # pooling window receives gradient; without pooling, bit 0.
    mask: View
    residual: View
    finish: Finish
    pool: int
    totals: View  # (places, 2, channels): for BatchNorm, `sum_powers` of each place's outputs


@jit
def select_channels(sink: Sink, first: int, end: int) -> Sink:
    """The part of `sink` for these channels."""
    out, mask, residual, finish, pool, totals = sink
    return Sink(
        out[:, :, :, first:end],
        mask[:, :, :, first:],
        residual[:, :, :, first:end],
        from_channel(finish, first),
        pool,
        totals[:, :, first:end],
    )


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
def _rectify(sums: View, added: View, finish: Finish, pool: int, target: View, masks: View) -> None:
    """Compute a row of outputs, and of `masks[0]` if there is one, from the top of `sums`."""
    side = 1 if pool == NO_POOL else 2
    for group in range(target.shape[1]):
        scale, bias = scale_and_bias(finish, group * lanes(sums), broadcast(0, sums))
        for column in range(len(target)):
            corner, others = sums[:, side * column :, group], added[:, side * column :, group]
            window = tuple(corner[m // 2 % side, m % side] * scale + bias for m in range(_WINDOW))
            if len(added) > 0:
                window = tuple(window[m] + others[m // 2 % side, m % side] for m in range(_WINDOW))
            if pool == MAX_POOL:
                value, bits = _relu_max_pool(window)
            elif pool == AVERAGE_POOL:
                value, bits = _relu_average_pool(window)
            else:
                value, bits = _relu(window[0])
            target[column, group] = value
            if len(masks) > 0:
                codes = convert(convert(bits, np.int32), np.uint8)
                store_part(masks[0, column, group * lanes(sums) :], codes)


@subroutine
def finish_strip(sums: View, strip: Strip, sink: Sink, staging: View) -> None:
    """Store a strip, given its `sums`, (rows, columns, padded channels), which are overwritten."""
    channels, shift = sink.out.shape[3], int(sink.pool != NO_POOL)
    padded, is_rectified = round_up(channels, lanes(sums)), shift + len(sink.mask) > 0
    residual = staging[:0]
    if len(sink.residual) > 0:
        residual = sink.residual[strip.image, strip.top :, strip.left :]
        if residual.strides[2] != 1 or (is_rectified and channels != padded):
            residual = staging[: strip.rows, : strip.columns, :padded]
            read_window(sink.residual[strip.image], strip.top, strip.left, residual)

    top, left, columns = strip.top >> shift, strip.left >> shift, strip.columns >> shift
    out = sink.out[strip.image, top:, left : left + columns]
    is_direct = out.strides[2] == 1 and (channels == padded or not is_rectified)
    for row in range(strip.rows >> shift):
        target = out[row] if is_direct else sums[row, :columns, :padded]
        if is_rectified:
            masks = sink.mask[strip.image :, top + row, left:]
            inputs, added = vectors(sums)[row << shift :], vectors(residual)[row << shift :]
            for pool in unrolled(AVERAGE_POOL + 1):  # so that the inner loop does not test it
                if sink.pool == pool:
                    _rectify(inputs, added, sink.finish, pool, vectors(target), masks)
        else:
            others = residual[row] if len(residual) > 0 else target[:0]
            finish_pixels(sums[row], others, sink.finish, target[:, :channels])
        if not is_direct:
            copy(target[:, :channels], out[row])
    if len(sink.totals) > 0:
        sum_powers(out[: strip.rows], sink.totals[strip.number])
