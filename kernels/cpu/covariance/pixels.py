"""Exact moments of uint8 data.

Two rows share a vector, as pairs of int16, so one instruction does twice the multiplications of a
floating-point one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.covariance import triangle as tri
from mlfast.kernels.cpu.covariance.triangle import CHUNK, Split, Triangle
from mlfast.kernels.cpu.gemm.tiles import PANEL_REGISTERS, panel_width, panels
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import broadcast, convert, lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_LONGEST_SEGMENT = 1 << 15  # rows whose products of 255 x 255 still sum to an int32


class _Work(NamedTuple):
    rows: View  # (1 + 2 * chunk, padded d) uint8; the first is the origin
    totals: View  # (1, padded d)
    triangle: Triangle


@jit
def _pair_rows(count: int, accumulate: bool, work: _Work) -> None:
    chunk, totals = panels(work.triangle.chunk)[:, :, 0], panels(work.totals)[0]
    rows = vectors(work.rows, lanes(work.totals, PANEL_REGISTERS))
    for panel in range(len(chunk)):
        origin = convert(rows[0, panel], totals)
        total = totals[panel] if accumulate else broadcast(0, totals)
        for pair in range(ceil_div(count, 2)):
            second = 2 * pair + 2 if 2 * pair + 1 < count else 0  # a lone row pairs with zeros
            low = convert(rows[2 * pair + 1, panel], totals) - origin
            high = convert(rows[second, panel], totals) - origin
            chunk[panel, pair] = low & 0xFFFF | high << 16
            total += low + high
        totals[panel] = total


@jit
def _pixel_part(
    task: int, x: View, totals: View, products: View, split: Split, work: _Work
) -> None:
    (segment, problem, part), (_, n, d) = tri.locate(task, split), x.shape
    copy(x[problem, :1], work.rows)
    start = segment * split.segment_rows
    for first in range(start, min(start + split.segment_rows, n), 2 * CHUNK):
        rows = x[problem, first : first + 2 * CHUNK]
        copy(rows, work.rows[1:])
        _pair_rows(len(rows), first > start, work)
        tri.add_chunk(
            work.triangle, ceil_div(len(rows), 2), d, part, split.parts, first > start, rows[:0]
        )
    tri.store_sums(work.triangle, part, split.parts, products[segment, problem])
    if part == 0:
        copy(work.totals[:, :d], totals[segment, problem:])


def pixel_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ y and Σ y yᵀ as exact float64, where y is a row of `x` minus the first row."""
    batch, n, d = x.shape
    split = tri.split_tasks(batch, n, d, torch.int32, longest=_LONGEST_SEGMENT)
    totals = x.new_empty(split.segments, batch, d, dtype=torch.int32)
    products = x.new_empty(split.segments, batch, d, d, dtype=torch.int32)
    pairs, padded = min(ceil_div(n, 2), CHUNK), round_up(d, panel_width(torch.int32))
    work = _Work(
        Scratch(torch.uint8, (1 + 2 * pairs, padded), skew=0),
        Scratch(torch.int32, (1, padded)),
        tri.triangle_scratch(torch.int32, pairs, d, split),
    )
    launch(
        _pixel_part,
        x,
        totals,
        products,
        split,
        work,
        tasks=split.tasks,
        cost=tri.task_cost(n, d, split),
    )
    return totals.sum(0, dtype=torch.float64), products.sum(0, dtype=torch.float64)
