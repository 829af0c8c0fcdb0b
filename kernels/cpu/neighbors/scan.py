"""Compares queries with a run of packed rows, and notes those that may be near enough.

With lengths p and r from the frame's origin, a squared distance is p² + r² - 2 p r cos. An error e
in the cosine moves that by at most e (p² + r²), so a row can be within the limit only if

    r (p cos - (1 - e) r / 2)  ≥  ((1 - e) p² - limit) / 2

The left side costs three operations for each product. The few rows that pass are shortlisted.
"""

from typing import NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.gemm.tiles import panels
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.neighbors.directions import (
    GROUP,
    PANEL,
    PER_PRODUCT,
    Frame,
    Packed,
    cosine_error,
    frame_scratch,
    multiply_group,
    slots_from,
)
from mlfast.kernels.cpu.neighbors.rows import RIGHT_ANGLE, Rows
from mlfast.kernels.cpu.neighbors.shortlist import Shortlists, make_room, note, shortlists_scratch
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    convert,
    lowest_bit,
    max_lane,
    maximum,
    to_bits,
)
from mlfast.kernels.cpu.view import View, vectors

RUN = min(512, 32 * PANEL)  # the most rows at a time
_RUN_VALUES = 1 << 17
_MOST_QUERIES = 384
_MOST_PLACES = 1 << 17  # of all queries in a block
_MOST_PRODUCTS = 1 << 37  # in a task, which Ctrl-C waits for
_FARTHEST = 1e20  # a query's length in units of the run's, beyond which float32 could overflow
_UNDERFLOW = 1e-30  # what float32 may have lost of the left side
_UNIT_ROUNDING = 1e-29  # what the rounding of unit vectors may add to a squared distance of 0


class Scanner(NamedTuple):
    """One thread's memory for a block of queries."""

    frame: Frame
    lists: Shortlists
    chosen: View  # (queries,) int64: which of them is in each of the frame's slots
    products: View  # (GROUP, RUN) int32
    lengths: View  # (RUN,) float32: r, in units of the longest
    halves: View  # (RUN,) float32: (1 - e) r / 2


@jit
def run_length(d: int) -> int:
    """How many rows of d columns to scan at a time, so that they stay in L2."""
    return min(RUN, round_up(1 + _RUN_VALUES // d, PANEL))


def block_size(places: int, values: int) -> int:
    """How many queries a task takes, against rows that hold this many values."""
    return max(GROUP, min(_MOST_QUERIES, _MOST_PLACES // places, _MOST_PRODUCTS // values))


def scanner_scratch(queries: int, places: int, d: int) -> Scanner:
    """For blocks of this many queries."""
    return Scanner(
        frame_scratch(d, queries + GROUP),  # with a group to spare, for `pack`
        shortlists_scratch(queries, places),
        Scratch(torch.int64, (queries,), is_zeroed=False),
        Scratch(torch.int32, (GROUP, RUN), skew=0, is_zeroed=False),
        Scratch(torch.float32, (RUN,), is_zeroed=False),
        Scratch(torch.float32, (RUN,), is_zeroed=False),
    )


@jit
def _stage_lengths(scanner: Scanner, packed: Packed, kept: float) -> float:
    """Returns the reciprocal of their unit."""
    lengths = vectors(packed.lengths, PANEL)
    longest = broadcast(0, lengths)
    for panel in range(len(lengths)):
        longest = maximum(lengths[panel], longest)
    unit = max_lane(longest)
    per_unit = 1 / unit if unit > 0 else 1.0
    for panel in range(len(lengths)):
        length = convert(lengths[panel] * per_unit, np.float32)
        panels(scanner.lengths)[panel], panels(scanner.halves)[panel] = length, length * (kept / 2)
    return per_unit


@jit
def _left_side(scanner: Scanner, slot: int, panel: int, slope: float) -> Vector:
    products = convert(panels(scanner.products)[slot, panel], np.float32)
    return panels(scanner.lengths)[panel] * (products * slope - panels(scanner.halves)[panel])


@jit
def _right_side(floor: float, limit: float, per_unit: float) -> float:
    return (floor - limit) * per_unit * (per_unit / 2) - _UNDERFLOW


@subroutine
def scan(
    scanner: Scanner, queries: Rows, count: int, rows: Rows, start: int, packed: Packed
) -> None:
    """For the queries in the frame's first `count` slots, and the rows from `start` on."""
    lists, error = scanner.lists, cosine_error(rows.values.shape[1])
    per_unit = _stage_lengths(scanner, packed, 1 - error)
    slack = _UNIT_ROUNDING if rows.is_cosine else 0.0
    for first in range(0, count, GROUP):
        group = slots_from(scanner.frame, first)
        multiply_group(group, min(GROUP, count - first), packed, scanner.products)
        for slot in range(min(GROUP, count - first)):
            query, p = scanner.chosen[first + slot], group.lengths[slot]
            slope = PER_PRODUCT * (p * per_unit if p * per_unit < _FARTHEST else _FARTHEST)
            floor, busy, is_zero = (1 - error) * p * p - slack, 0, queries.factors[query] == 0
            least = _right_side(floor, lists.limits[query], per_unit)
            for panel in range(len(packed.directions)):
                busy |= (to_bits(_left_side(scanner, slot, panel, slope) >= least) != 0) << panel
            while busy != 0:
                panel, busy = lowest_bit(busy), busy & busy - 1
                passed = to_bits(_left_side(scanner, slot, panel, slope) >= least)
                while passed != 0:
                    row, passed = panel * PANEL + lowest_bit(passed), passed & passed - 1
                    r = packed.lengths[row]
                    square = p * p + r * r - 2 * PER_PRODUCT * p * r * scanner.products[slot, row]
                    doubt = error * (p * p + r * r) + slack
                    has_zeros = rows.is_cosine and (is_zero | (rows.factors[start + row] == 0))
                    ceiling = RIGHT_ANGLE if has_zeros else square + doubt
                    if note(lists, query, start + row, square - doubt, ceiling):
                        make_room(lists, queries, query, rows)
                least = _right_side(floor, lists.limits[query], per_unit)
