"""Exact moments of uint8 data.

Each lane holds a column's values from several rows, less 128, and one instruction sums their
products: four bytes where the processor can, and else two int16.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.covariance import triangle as tri
from mlfast.kernels.cpu.covariance.triangle import CHUNK, Split, Triangle
from mlfast.kernels.cpu.gemm.tiles import MULTIPLIES_BYTES, PANEL_REGISTERS, panel_width, panels
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import broadcast, convert, lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_LONGEST_SEGMENT = 1 << 15  # rows whose products of 255 x 128 still sum to an int32
_MIDDLE = 128
_PACKED, _WORD = (4, torch.uint32) if MULTIPLIES_BYTES else (2, torch.int32)
_BITS = 32 // _PACKED


class _Work(NamedTuple):
    rows: View  # (packed * chunk, padded d) uint8
    totals: View  # (1, padded d)
    triangle: Triangle


@jit
def _pack_rows(count: int, accumulate: bool, work: _Work) -> None:
    chunk, totals = panels(work.triangle.chunk)[:, :, 0], panels(work.totals)[0]
    rows = vectors(work.rows, lanes(work.totals, PANEL_REGISTERS))
    for panel in range(len(chunk)):
        for row in range(count, round_up(count, _PACKED)):
            rows[row, panel] = _MIDDLE
        total = totals[panel] if accumulate else broadcast(0, totals)
        for index in range(ceil_div(count, _PACKED)):
            word = broadcast(0, totals)
            for place in unrolled(_PACKED):
                value = convert(rows[_PACKED * index + place, panel], totals) - _MIDDLE
                word |= (value & (1 << _BITS) - 1) << _BITS * place
                total += value
            chunk[panel, index] = word
        totals[panel] = total


@jit
def _pixel_part(
    task: int, x: View, totals: View, products: View, split: Split, work: _Work
) -> None:
    (segment, problem, part), d = tri.locate(task, split), x.shape[2]
    own = x[problem, segment * split.segment_rows :][: split.segment_rows]
    for first in range(0, len(own), len(work.rows)):
        rows = own[first : first + len(work.rows)]
        copy(rows, work.rows)
        _pack_rows(len(rows), first > 0, work)
        words = ceil_div(len(rows), _PACKED)
        tri.add_chunk(work.triangle, words, d, part, split.parts, first > 0, rows[:0])
    if MULTIPLIES_BYTES:  # one factor of each product had 128 added again
        sums = panels(work.triangle.sums)[:, :d, 0]
        for panel in range(len(sums)):
            for row in range(d):
                sums[panel, row] -= _MIDDLE * work.totals[0, row]
    tri.store_sums(work.triangle, part, split.parts, products[segment, problem])
    if part == 0:
        copy(work.totals[:, :d], totals[segment, problem:])


def _exact_sum(segments: Tensor) -> Tensor:
    """In a third of the time of `sum`, which first converts them all."""
    return functools.reduce(Tensor.add_, segments[1:], segments[0].double())


def pixel_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ y and Σ y yᵀ as exact float64, where y is a row of `x` minus the first row."""
    batch, n, d = x.shape
    split = tri.split_tasks(batch, n, d, torch.int32, longest=_LONGEST_SEGMENT)
    totals = x.new_empty(split.segments, batch, d, dtype=torch.int32)
    products = x.new_empty(split.segments, batch, d, d, dtype=torch.int32)
    words, padded = min(ceil_div(n, _PACKED), CHUNK), round_up(d, panel_width(_WORD))
    work = _Work(
        Scratch(torch.uint8, (_PACKED * words, padded), skew=0),
        Scratch(_WORD, (1, padded)),
        tri.triangle_scratch(_WORD, words, d, split),
    )
    out, cost = (totals.view(_WORD), products.view(_WORD)), tri.task_cost(n, d, split)
    launch(_pixel_part, x, *out, split, work, tasks=split.tasks, cost=cost)

    # Integers stay exact as the origin moves, and a constant column then has sums of 0.
    origin, middle_sums = x[:, 0].double() - _MIDDLE, _exact_sum(totals)
    sums = middle_sums - n * origin
    left, right = torch.stack((origin, sums), 2), torch.stack((middle_sums, origin), 1)
    return sums, _exact_sum(products).baddbmm_(left, right, alpha=-1)
