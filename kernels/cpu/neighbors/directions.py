"""Points as a length and a 16-bit direction, seen from an origin nearby.

The tile multiplies int16 pairs at twice the rate of float32, and its integer sums are exact. So the
product of two directions is their cosine to within `cosine_error`, whatever the data's dtype, scale
and distance from 0.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import types

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.gemm.tiles import multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.neighbors.rows import STEP, Rows, columns
from mlfast.kernels.cpu.simd import VectorType, as_integers, broadcast, convert, sum_lanes
from mlfast.kernels.cpu.view import View, vectors

PANEL = panel_width(torch.int32)  # points
GROUP = 24  # the directions that are multiplied at a time, whose products stay in L1
_DEPTH = 128  # words of a panel, which then stays in L1 for a whole group
_UNIT = 32767
PER_PRODUCT = 1 / _UNIT**2  # turns a product of directions into a cosine
_WORDS = STEP // 2
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the lowest bits
_LATER_ROUNDING = 4e-6  # of the float32 arithmetic on a cosine
_SHORTEST = 1e-150  # a length whose square has lost digits


class Packed(NamedTuple):
    """Points in the order in which the tile reads them."""

    directions: View  # (panels, pairs of columns, PANEL) int32
    lengths: View  # (panels * PANEL,) float64. NaN where there is no finite point


class Frame(NamedTuple):
    """One thread's origin, and some points that are seen from it."""

    origin: View  # (padded d,) float64
    offsets: View  # (GROUP, padded d) float64
    directions: View  # (slots, padded d / 2) int32
    lengths: View  # (slots,) float64


def frame_scratch(d: int, count: int = GROUP) -> Frame:
    """For `count` points of d columns."""
    padded, slots = round_up(d, STEP), round_up(count, GROUP)
    return Frame(
        Scratch(torch.float64, (padded,), is_zeroed=False),
        Scratch(torch.float64, (GROUP, padded), skew=0, is_zeroed=False),
        Scratch(torch.int32, (slots, padded // 2), skew=0, is_zeroed=False),
        Scratch(torch.float64, (slots,), is_zeroed=False),
    )


def packed_scratch(count: int, d: int) -> Packed:
    """For `count` points of d columns."""
    return Packed(
        Scratch(torch.int32, (ceil_div(count, PANEL), ceil_div(d, 2), PANEL), is_zeroed=False),
        Scratch(torch.float64, (round_up(count, PANEL),), is_zeroed=False),
    )


@jit
def cosine_error(d: int) -> float:
    """A bound: rounding moves each of two directions by at most √d / 2."""
    return (math.sqrt(d) * _UNIT + d / 4) * PER_PRODUCT + _LATER_ROUNDING


@primitive
def _in_pairs(vector: VectorType) -> Lowering:
    result = VectorType(types.int32, vector.lanes // 2)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.bitcast(value, context.get_value_type(result))

    return result, emit


@jit
def move_origin(frame: Frame, rows: Rows, index: int) -> None:
    """To this point."""
    origin = vectors(frame.origin, STEP)
    for step in range(len(origin)):
        origin[step] = columns(rows.values[index], step) * rows.factors[index]


@jit
def _stage(frame: Frame, slot: int, rows: Rows, index: int) -> None:
    origin, offset = vectors(frame.origin, STEP), vectors(frame.offsets[slot], STEP)
    row, factor, squares = rows.values[index], rows.factors[index], broadcast(0, origin)
    for step in range(len(origin)):
        part = columns(row, step) * factor - origin[step]
        offset[step], squares = part, squares + part * part
    frame.lengths[slot] = math.sqrt(sum_lanes(squares))


@jit
def _round_directions(frame: Frame, count: int) -> None:
    """Apart from `_stage`, it does not wait for each square root."""
    for slot in range(count):
        offset, words = vectors(frame.offsets[slot], STEP), vectors(frame.directions[slot], _WORDS)
        scale = _UNIT / (frame.lengths[slot] + _SHORTEST)
        for step in range(len(offset)):
            words[step] = _in_pairs(convert(as_integers(offset[step] * scale + _ROUNDER), np.int16))


@jit
def slots_from(frame: Frame, first: int) -> Frame:
    """The frame without its first slots."""
    return Frame(frame.origin, frame.offsets, frame.directions[first:], frame.lengths[first:])


@subroutine
def aim(frame: Frame, rows: Rows, indices: View) -> None:
    """Put these points in the frame's slots."""
    for first in range(0, len(indices), GROUP):
        group, count = slots_from(frame, first), min(GROUP, len(indices) - first)
        for slot in range(count):
            _stage(group, slot, rows, indices[first + slot])
        _round_directions(group, count)


@jit
def panels_of(packed: Packed, first: int, count: int) -> Packed:
    """The panels that hold `count` points, from the panel `first` on."""
    end = first + ceil_div(count, PANEL)
    return Packed(packed.directions[first:end], packed.lengths[first * PANEL : end * PANEL])


@subroutine
def pack(frame: Frame, rows: Rows, packed: Packed) -> None:
    """Write all of `rows` to `packed`. This overwrites the frame's first slots."""
    for first in range(0, len(rows.ids), GROUP):
        count = min(GROUP, len(rows.ids) - first)
        for slot in range(count):
            _stage(frame, slot, rows, first + slot)
        _round_directions(frame, count)
        for slot in range(count):
            index, words = first + slot, frame.directions[slot]
            packed.lengths[index] = frame.lengths[slot]
            column = packed.directions[index // PANEL, :, index % PANEL]
            for word in range(len(column)):
                column[word] = words[word]
    for index in range(len(rows.ids), len(packed.lengths)):
        packed.lengths[index] = math.nan


@jit
def multiply_group(frame: Frame, count: int, packed: Packed, products: View) -> None:
    """Multiply the first `count` directions, at most a group, by all of `packed`."""
    for panel in range(len(packed.directions)):
        out, right = panels(products)[: tileable(count), panel], panels(packed.directions[panel])
        for word in range(0, len(right), _DEPTH):
            multiply(frame.directions[:, word:], right[word : word + _DEPTH, 0], out, word > 0)
