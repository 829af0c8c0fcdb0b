"""Weighted means and scatter matrices, in one pass over memory.

Rows are taken a chunk at a time and centred in cache on the chunk's own mean, so nothing large is
ever subtracted from a sum of products. Chunks merge by Chan's formula, whose correction is an outer
product and so is simply one more row of the chunk. Only the lower triangle is multiplied out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.matmul import multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.memory import ceil_div, round_up, sum_partials, with_huge_pages
from mlfast.kernels.cpu.simd import broadcast
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View

_CHUNK = 128  # rows: two panels of a chunk then fit in half of L1
# A long input is cut into segments, for threads to share and to keep float32 sums short.
_MOST_TASKS = 64
_SHORTEST_SEGMENT = 2048  # rows
_MOST_PARTIAL_ENTRIES = 1 << 21  # in all the segments' matrices together


class _Data(NamedTuple):
    x: View  # (batch, n, d)
    weights: View  # (batch, n), or no rows for weights of 1
    origin: View  # (batch, d): subtracted first, so that means are held as small offsets


class _Moments(NamedTuple):
    totals: View  # (segments, batch) sums of weights
    means: View  # (segments, batch, d), relative to the origin
    scatters: View  # (segments, batch, d, d)


class _Work(NamedTuple):
    rows: View  # (chunk, padded d)
    weights: View  # (2, chunk): the weights and their roots
    centres: View  # (2, padded d): the origin and the running mean
    centred: View  # (panels, chunk + 1, panel width)
    sums: View  # (the task's panels, padded d, panel width)


@jit
def _centre_chunk(count: int, earlier_weight: float, work: _Work) -> float:
    """Fill `work.centred` from `count` loaded rows. Returns the weight of all rows so far."""
    weights, roots = work.weights[0], work.weights[1]
    rows, centres, centred = panels(work.rows), panels(work.centres), panels(work.centred)[:, :, 0]
    chunk_weight = 0.0
    for row in range(count):
        chunk_weight += weights[row]
    share = chunk_weight / (earlier_weight + chunk_weight) if chunk_weight > 0 else 0.0
    for panel in range(len(centred)):
        origin, total = centres[0, panel], broadcast(0, rows)
        for row in range(count):
            # A row of weight 0 may hold NaN.
            offset = rows[row, panel] - origin if weights[row] != 0 else broadcast(0, rows)
            centred[panel, row] = offset
            total += weights[row] * offset
        mean = total / chunk_weight if chunk_weight > 0 else total
        for row in range(count):
            centred[panel, row] = roots[row] * (centred[panel, row] - mean)
        earlier_mean = centres[1, panel] if earlier_weight > 0 else broadcast(0, rows)
        centred[panel, count] = math.sqrt(earlier_weight * share) * (mean - earlier_mean)
        centres[1, panel] = earlier_mean + share * (mean - earlier_mean)
    return earlier_weight + chunk_weight


@jit
def _scatter_part(
    task: int, data: _Data, out: _Moments, segment_rows: int, parts: int, work: _Work
) -> None:
    """One segment of one problem: the columns in every `parts`-th panel."""
    batch, n, d = data.x.shape
    part, problem, segment = task % parts, task // parts % batch, task // parts // batch
    panel_count, _, width = work.centred.shape
    copy(data.origin[problem : problem + 1], work.centres)

    start, weight = segment * segment_rows, 0.0
    for first in range(start, min(start + segment_rows, n), _CHUNK):
        rows = data.x[problem, first : first + _CHUNK]
        copy(rows, work.rows)
        for row in range(len(rows)):
            if len(data.weights) > 0:
                work.weights[0, row] = data.weights[problem, first + row]
                work.weights[1, row] = math.sqrt(work.weights[0, row])
            else:
                work.weights[0, row] = work.weights[1, row] = 1
        weight = _centre_chunk(len(rows), weight, work)
        centred = work.centred[:, : len(rows) + 1]
        for panel in range(part, panel_count, parts):
            sums = panels(work.sums)[panel // parts, :, 0]
            for other in range(panel, panel_count):
                block = sums[other * width :][: tileable(min(width, d - other * width))]
                multiply(centred[other].T, panels(centred)[panel, :, 0], block, first > start)

    scatter = out.scatters[segment, problem]
    for panel in range(part, panel_count, parts):
        left = panel * width
        sums = work.sums[panel // parts, left:d, : d - left]
        copy(sums, scatter[left:, left:])
        copy(sums[sums.shape[1] :].T, scatter[left:, left + width :])
    if part == 0:
        out.totals[segment, problem] = weight
        copy(work.centres[1:, :d], out.means[segment, problem:])


def _segment_moments(data: _Data, segments: int) -> _Moments:
    x = data.x
    (batch, n, d), dtype = x.shape, x.dtype
    segment_rows = round_up(ceil_div(n, segments), _CHUNK)
    segments = ceil_div(n, segment_rows)
    width = panel_width(dtype)
    panel_count, chunk = ceil_div(d, width), min(n, _CHUNK)
    # Each part centres all columns again, so split only to occupy threads. No result depends on it.
    threads = torch.get_num_threads()
    parts = 1 if segments * batch >= 4 * threads else min(threads, ceil_div(panel_count, 4))
    out = _Moments(
        x.new_empty(segments, batch),
        x.new_empty(segments, batch, d),
        with_huge_pages(x.new_empty(segments, batch, d, d)),
    )
    work = _Work(
        Scratch(dtype, (chunk, panel_count * width)),
        Scratch(dtype, (2, chunk)),
        Scratch(dtype, (2, panel_count * width)),
        Scratch(dtype, (panel_count, chunk + 1, width)),
        Scratch(dtype, (ceil_div(panel_count, parts), panel_count * width, width)),
    )
    cost = min(n, segment_rows) * (d + width) * (d + width) // parts
    launch(
        _scatter_part,
        data,
        out,
        segment_rows,
        parts,
        work,
        tasks=segments * batch * parts,
        cost=cost,
    )
    return out


def moments(x: Tensor, weights: Tensor | None, origin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean, (batch, d), and Σ w (x - mean)(x - mean)ᵀ, (batch, d, d).

    x: (batch, n, d). weights: (batch, n). origin: (batch, d), any point close to the data.
    """
    batch, n, d = x.shape
    segments = min(
        _MOST_TASKS // batch, n // _SHORTEST_SEGMENT, _MOST_PARTIAL_ENTRIES // (batch * d * d)
    )
    data = _Data(x, x.new_empty(0, 0) if weights is None else weights, origin)
    totals, means, scatters = _segment_moments(data, max(segments, 1))
    scatter = scatters[0]
    if len(totals) > 1:
        # The scatter within the segments, plus that of their means.
        data = _Data(means.transpose(0, 1), totals.T, torch.zeros_like(origin))
        _, means, between = _segment_moments(data, 1)
        scatter = sum_partials(scatters) + between[0]
    return origin + means[0], scatter
