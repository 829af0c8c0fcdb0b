"""Sorts rows into cells, so that a query need not look at all of them.

A few rounds of k-means give the cells. Along the line from one centre to another, each cell reaches
only so far, which bounds the distance from any point to all its rows. The bound holds for any
partition: a poor one only costs time.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.gemm.tiles import panels
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.neighbors.directions import (
    GROUP,
    PANEL,
    PER_PRODUCT,
    Frame,
    Packed,
    aim,
    cosine_error,
    frame_scratch,
    move_origin,
    multiply_group,
    pack,
    packed_scratch,
    panels_of,
)
from mlfast.kernels.cpu.neighbors.rows import STEP, Rows, between, columns
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    convert,
    lowest_bit,
    max_lane,
    maximum,
    to_bits,
)
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, store_part, vectors

_ROUNDS, _SAMPLED_PER_CELL = 3, 40  # of k-means
_MOST_VISITED = 0.8  # of the rows, beyond which one cell for all is faster
_ASSIGNED_AT_ONCE = 1024
_SMALLEST_CELL = 96  # on average: each query is aimed anew at each cell that it visits


class Cells(NamedTuple):
    """A table's rows, cell by cell."""

    rows: Rows
    starts: View  # (cells + 1,): each one's first row
    centres: Rows
    packed: Packed  # each cell from its centre, starting on a panel of its own
    first_panels: View  # (cells + 1,)
    reach: View  # (cells, padded cells) float64: how far cell i's rows go towards centre j
    spans: View  # the same shape: the distances between centres


class Compass(NamedTuple):
    """One thread's view of all centres from one of them."""

    centres: Packed
    products: View  # (GROUP, padded cells) int32


class Pieces(NamedTuple):
    """Rows sorted by cell, and cut into tasks that lie in one cell each."""

    order: View
    bounds: View  # (tasks, 3): the cell, and a start and an end in `order`


def compass_scratch(count: int, d: int) -> Compass:
    """For `count` centres of d columns."""
    products = Scratch(torch.int32, (GROUP, round_up(count, PANEL)), skew=0, is_zeroed=False)
    return Compass(packed_scratch(count, d), products)


@jit
def stand_at(frame: Frame, compass: Compass, centres: Rows, cell: int) -> None:
    """Move the origin to this cell's centre."""
    move_origin(frame, centres, cell)
    pack(frame, centres, compass.centres)


@subroutine
def take_bearings(frame: Frame, compass: Compass, rows: Rows, indices: View) -> None:
    """Prepare `advance` for a group of rows."""
    aim(frame, rows, indices)
    multiply_group(frame, len(indices), compass.centres, compass.products)


@jit
def advance(frame: Frame, compass: Compass, slot: int, panel: int, error: float) -> Vector:
    """At most how far a row of the group lies from the origin towards a panel of centres."""
    products = convert(panels(compass.products)[slot, panel], np.float64)
    return (products * PER_PRODUCT + error) * frame.lengths[slot]


@jit
def _nearest_centre(frame: Frame, compass: Compass, slot: int) -> int:
    """Centre 0 for a row that is not finite."""
    spans = vectors(compass.centres.lengths, PANEL)
    best = broadcast(-math.inf, spans)
    for panel in range(len(spans)):
        gain = spans[panel] * (2 * advance(frame, compass, slot, panel, 0.0) - spans[panel])
        best = maximum(gain, best)
    most = max_lane(best)
    for panel in range(len(spans)):
        gain = spans[panel] * (2 * advance(frame, compass, slot, panel, 0.0) - spans[panel])
        winners = to_bits(gain >= most)
        if winners != 0:
            return panel * PANEL + lowest_bit(winners)
    return 0


@jit
def _assign_piece(
    task: int,
    rows: Rows,
    pieces: Pieces,
    centres: Rows,
    labels: View,
    frame: Frame,
    compass: Compass,
) -> None:
    stand_at(frame, compass, centres, pieces.bounds[task, 0])
    own = pieces.order[pieces.bounds[task, 1] : pieces.bounds[task, 2]]
    for first in range(0, len(own), GROUP):
        group = own[first : first + GROUP]
        take_bearings(frame, compass, rows, group)
        for slot in range(len(group)):
            labels[group[slot]] = _nearest_centre(frame, compass, slot)


@jit
def _average_cell(
    cell: int, rows: Rows, order: View, starts: View, centres: View, line: View
) -> None:
    own, sums = order[starts[cell] : starts[cell + 1]], vectors(line, STEP)
    if len(own) == 0:
        return
    for step in range(len(sums)):
        sums[step] = 0
    for index in range(len(own)):
        row, factor = rows.values[own[index]], rows.factors[own[index]]
        for step in range(len(sums)):
            sums[step] += columns(row, step) * factor
    for step in range(len(sums)):
        store_part(centres[cell, step * STEP :], convert(sums[step] / len(own), centres))


@jit
def _finish_cell(cell: int, cells: Cells, frame: Frame, compass: Compass, group: View) -> None:
    rows = between(cells.rows, cells.starts[cell], cells.starts[cell + 1])
    stand_at(frame, compass, cells.centres, cell)
    pack(frame, rows, panels_of(cells.packed, cells.first_panels[cell], len(rows.ids)))
    reach, error = vectors(cells.reach[cell], PANEL), cosine_error(rows.values.shape[1])
    for panel in range(len(reach)):
        reach[panel] = -math.inf
        vectors(cells.spans[cell], PANEL)[panel] = vectors(compass.centres.lengths, PANEL)[panel]
    for first in range(0, len(rows.ids), GROUP):
        count = min(GROUP, len(rows.ids) - first)
        for slot in range(count):
            group[slot] = first + slot
        take_bearings(frame, compass, rows, group[:count])
        for slot in range(count):
            for panel in range(len(reach)):
                reach[panel] = maximum(advance(frame, compass, slot, panel, error), reach[panel])


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate(([0], sizes.cumsum()))


def _by_cell(members: np.ndarray, labels: np.ndarray, count: int) -> tuple[Tensor, np.ndarray]:
    """The members in the order of their labels, and where each cell starts."""
    own = labels[members]
    order = members[np.argsort(own, kind="stable")]
    return torch.from_numpy(order), _starts(np.bincount(own, minlength=count))


def cut_into_pieces(members: np.ndarray, labels: np.ndarray, count: int, most: int) -> Pieces:
    """Of at most `most` rows each, and even within a cell."""
    order, starts = _by_cell(members, labels, count)
    sizes = np.diff(starts)
    parts = -(-sizes // most)
    cell = np.repeat(np.arange(count), parts)
    part = np.arange(len(cell)) - _starts(parts)[cell]
    ends = (starts[cell] + sizes[cell] * (part + end) // parts[cell] for end in (0, 1))
    return Pieces(order, torch.from_numpy(np.stack((cell, *ends), 1)))


def _assign(rows: Rows, members: np.ndarray, centres: Rows, labels: np.ndarray) -> None:
    """Move these rows to their nearest centre, as seen from their present one."""
    count, d = centres.values.shape
    pieces = cut_into_pieces(members, labels, count, _ASSIGNED_AT_ONCE)
    scratch, tasks = (frame_scratch(d), compass_scratch(count, d)), len(pieces.bounds)
    cost = len(members) // tasks * count * d // 4
    arguments = rows, pieces, centres, torch.from_numpy(labels), *scratch
    launch(_assign_piece, *arguments, tasks=tasks, cost=cost)


def _no_labels(rows: Rows) -> np.ndarray:
    """Everything in cell 0. NumPy sorts 16 bits by radix."""
    return np.zeros(len(rows.ids), np.int16)


def cell_count(n: int) -> int:
    """About √n, where finding the cells and searching them cost alike."""
    return max(1, min(math.isqrt(n), n // _SMALLEST_CELL, np.iinfo(np.int16).max))


def _k_means(rows: Rows, sample: np.ndarray, count: int) -> tuple[Rows, np.ndarray]:
    """The centres, and each sampled row's cell."""
    d = rows.values.shape[1]
    seeds, labels = rows.take(torch.from_numpy(sample[:count])), _no_labels(rows)
    points = (seeds.values * seeds.factors[:, None]).to(seeds.values.dtype)
    centres = Rows(points, torch.ones_like(seeds.factors), seeds.ids, False)
    line = Scratch(torch.float64, (round_up(d, STEP),))
    for _ in range(_ROUNDS if count > 1 else 1):
        _assign(rows, sample, centres, labels)
        order, starts = _by_cell(sample, labels, count)
        arguments = rows, order, torch.from_numpy(starts), points, line
        launch(_average_cell, *arguments, tasks=count, cost=_SAMPLED_PER_CELL * d)
    return centres, labels


def locate(rows: Rows, members: np.ndarray, centres: Rows) -> np.ndarray:
    """The cell of each of these rows. The first look is from afar, and may miss."""
    labels = _no_labels(rows)
    for _ in range(2 if len(centres.ids) > 1 else 0):
        _assign(rows, members, centres, labels)
    return labels


def _fill_cells(rows: Rows, members: np.ndarray, centres: Rows, labels: np.ndarray) -> Cells:
    count, d = centres.values.shape
    order, starts = _by_cell(members, labels, count)
    panel_starts = _starts(-(-np.diff(starts) // PANEL))
    panel_count = int(panel_starts[-1])
    packed = Packed(
        temporary(order, panel_count, ceil_div(d, 2), PANEL, dtype=torch.int32),
        temporary(rows.factors, panel_count * PANEL),
    )
    first_rows, first_panels = map(torch.from_numpy, (starts, panel_starts))
    tables = temporary(rows.factors, 2, count, round_up(count, PANEL))
    cells = Cells(rows.take(order), first_rows, centres, packed, first_panels, *tables)
    scratch = frame_scratch(d), compass_scratch(count, d), Scratch(torch.int64, (GROUP,))
    launch(_finish_cell, cells, *scratch, tasks=count, cost=len(members) * d // 4)
    return cells


def _visited_share(cells: Cells) -> float:
    """A guess, for a query at a centre whose neighbours are as far as the cell's first row."""
    count, sizes = len(cells.reach), np.diff(cells.starts.numpy())
    gaps = (cells.spans.numpy()[:, :count] - cells.reach.numpy()[:, :count].T)[sizes > 0]
    radii = cells.packed.lengths.numpy()[cells.first_panels.numpy()[:-1][sizes > 0] * PANEL]
    return float(
        ((gaps <= radii[:, None]) * sizes * sizes[sizes > 0, None]).sum() / sizes.sum() ** 2
    )


def build_cells(rows: Rows, members: np.ndarray) -> tuple[Cells, np.ndarray]:
    """The cells of these finite rows, and each row's cell."""
    count = cell_count(len(members))
    size = min(len(members), count * _SAMPLED_PER_CELL)
    sample = np.random.default_rng(0).choice(members, size, replace=False)
    centres, labels = _k_means(rows, sample, count)
    if _visited_share(_fill_cells(rows, sample, centres, labels)) > _MOST_VISITED:
        centres = _k_means(rows, sample, 1)[0]
    labels = locate(rows, members, centres)
    return _fill_cells(rows, members, centres, labels), labels
