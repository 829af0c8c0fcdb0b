"""Compares queries with a run of packed rows, and notes those that may be near enough.

With lengths p and r from the frame's origin, a squared distance is p² + r² - 2 p r cos. An error e
in the cosine moves that by at most e (p² + r²), so a row can be within the limit only if

    r (p cos - (1 - e) r / 2)  ≥  ((1 - e) p² - limit) / 2

The left side costs three operations for each product. The few rows that pass are shortlisted.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.gemm.tiles import panels
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.neighbors.directions import (
    GROUP,
    PANEL,
    PER_PRODUCT,
    Frame,
    Packed,
    aim_group,
    cosine_error,
    frame_scratch,
    multiply_group,
)
from mlfast.kernels.cpu.neighbors.rows import Rows
from mlfast.kernels.cpu.neighbors.shortlist import Shortlists, make_room, note, shortlists_scratch
from mlfast.kernels.cpu.simd import (
    broadcast,
    convert,
    lowest_bit,
    max_lane,
    maximum,
    to_bits,
)
from mlfast.kernels.cpu.view import View, vectors

RUN = min(512, 32 * PANEL)  # rows at a time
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
    chosen: View  # (queries,) int64: those that the next scan is for
    products: View  # (GROUP, RUN) int32
    lengths: View  # (RUN,) float32: r, in units of the longest
    halves: View  # (RUN,) float32: (1 - e) r / 2
    masks: View  # (RUN / PANEL,) int64: which rows have passed


def block_size(places: int, values: int) -> int:
    """How many queries a task takes, against rows that hold this many values."""
    return max(GROUP, min(_MOST_QUERIES, _MOST_PLACES // places, _MOST_PRODUCTS // values))


def scanner_scratch(queries: int, places: int, d: int) -> Scanner:
    """For blocks of this many queries."""
    return Scanner(
        frame_scratch(d),
        shortlists_scratch(queries, places),
        Scratch(torch.int64, (queries,), is_zeroed=False),
        Scratch(torch.int32, (GROUP, RUN), skew=0, is_zeroed=False),
        Scratch(torch.float32, (RUN,), is_zeroed=False),
        Scratch(torch.float32, (RUN,), is_zeroed=False),
        Scratch(torch.int64, (RUN // PANEL,), is_zeroed=False),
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
def _filter(scanner: Scanner, slot: int, panel_count: int, slope: float, threshold: float) -> int:
    """Fill `masks`, and return a bit for each panel in which a row has passed."""
    lengths, halves, busy = panels(scanner.lengths), panels(scanner.halves), 0
    for panel in range(panel_count):
        products = convert(panels(scanner.products)[slot, panel], np.float32)
        passed = to_bits(lengths[panel] * (products * slope - halves[panel]) >= threshold)
        scanner.masks[panel] = passed
        busy |= (passed != 0) << panel
    return busy


@subroutine
def scan(
    scanner: Scanner, queries: Rows, count: int, rows: Rows, start: int, packed: Packed
) -> None:
    """For the first `count` chosen queries, and the rows from `start` on, seen from the origin."""
    frame, lists, error = scanner.frame, scanner.lists, cosine_error(rows.values.shape[1])
    per_unit = _stage_lengths(scanner, packed, 1 - error)
    slack = _UNIT_ROUNDING if rows.is_cosine else 0.0
    for first in range(0, count, GROUP):
        group = scanner.chosen[first : min(first + GROUP, count)]
        aim_group(frame, queries, group)
        multiply_group(frame, len(group), packed, scanner.products)
        for slot in range(len(group)):
            query, p = group[slot], frame.lengths[slot]
            slope = PER_PRODUCT * (p * per_unit if p * per_unit < _FARTHEST else _FARTHEST)
            least = ((1 - error) * p * p - slack - lists.limits[query]) * per_unit * per_unit / 2
            busy = _filter(scanner, slot, len(packed.directions), slope, least - _UNDERFLOW)
            while busy != 0:
                panel = lowest_bit(busy)
                passed = scanner.masks[panel]
                row = panel * PANEL + lowest_bit(passed)
                scanner.masks[panel] = passed = passed & passed - 1
                busy ^= (passed == 0) << panel
                r = packed.lengths[row]
                square = p * p + r * r - 2 * PER_PRODUCT * p * r * scanner.products[slot, row]
                doubt = error * (p * p + r * r) + slack
                if note(lists, query, start + row, square - doubt, square + doubt):
                    make_room(lists, queries, query, rows)
