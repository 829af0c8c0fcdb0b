"""Weighted means and covariances of floats.

Rows are taken a chunk at a time and centred in cache on the chunk's own mean, so nothing large is
ever subtracted from a sum of products. Chunks merge by Chan's formula, whose correction is an outer
product and so is simply one more row of the chunk.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.covariance import triangle as tri
from mlfast.kernels.cpu.covariance.narrow import is_narrow, narrow_moments
from mlfast.kernels.cpu.covariance.problems import Data, Moments
from mlfast.kernels.cpu.covariance.small import is_small, small_moments
from mlfast.kernels.cpu.covariance.triangle import CHUNK, Split, Triangle
from mlfast.kernels.cpu.gemm.tiles import panel_width, panels
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast
from mlfast.kernels.cpu.sums import add_shares
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided

_CACHED_COLUMNS = 1024


class _Work(NamedTuple):
    rows: View  # (chunk, padded d)
    weights: View  # (2, chunk): the weights and their roots
    centres: View  # (2, padded d): the origin and the running mean
    triangle: Triangle


@jit
def _padded_chunk(x: View, problem: int, first: int, staging: View) -> View:
    """A chunk's rows as whole panels, with anything in the columns past the last."""
    (batch, n, d), rows, padded = (
        x.shape,
        x[problem, first : first + len(staging)],
        staging.shape[1],
    )
    following = 0  # values that lie right behind the chunk, for its last row to run on into
    if x.strides[1] == d:
        following = (n - first - len(rows)) * d + (batch - problem - 1) * n * d * (
            x.strides[0] == n * d
        )
    # Long rows are fetched better one by one than a panel at a time.
    if x.strides[2] == 1 and following >= padded - d and d <= CHUNK:
        return strided(rows, (len(rows), padded), rows.strides)
    copy(rows, staging)
    return staging[: len(rows)]


@jit
def _load_weights(data: Data, problem: int, first: int, count: int, work: _Work) -> float:
    """Fill `work.weights` for a chunk, and return their sum."""
    if len(data.weights) == 0:
        return float(count)
    total = 0.0
    for row in range(count):
        weight = work.weights[0, row] = data.weights[problem, first + row]
        work.weights[1, row] = math.sqrt(weight)
        total += weight
    return total


@jit
def _centre_chunk(
    rows: View, is_weighted: bool, weight: float, earlier_weight: float, work: _Work
) -> None:
    """Fill the triangle's chunk from `rows`, (count, panels), and update the running mean."""
    weights, roots = work.weights[0], work.weights[1]
    centres, centred = panels(work.centres), panels(work.triangle.chunk)[:, :, 0]
    share = weight / (earlier_weight + weight) if weight > 0 else 0.0
    for panel in range(len(centred)):
        origin, zero = centres[0, panel], broadcast(0, rows)
        total = zero
        for row in range(len(rows)):
            offset = rows[row, panel] - origin
            if is_weighted and weights[row] == 0:  # such a row may hold NaN
                offset = zero
            centred[panel, row] = offset
            total += weights[row] * offset if is_weighted else offset
        mean = total / weight if weight > 0 else total
        for row in range(len(rows)):
            offset = centred[panel, row] - mean
            centred[panel, row] = roots[row] * offset if is_weighted else offset
        earlier_mean = centres[1, panel] if earlier_weight > 0 else zero
        centred[panel, len(rows)] = math.sqrt(earlier_weight * share) * (mean - earlier_mean)
        centres[1, panel] = earlier_mean + share * (mean - earlier_mean)


@jit
def _scatter_part(task: int, data: Data, out: Moments, split: Split, work: _Work) -> None:
    (segment, problem, part), (_, n, d) = tri.locate(task, split), data.x.shape
    copy(data.origin[problem : problem + 1], work.centres)
    start, total = segment * split.segment_rows, 0.0
    for first in range(start, min(start + split.segment_rows, n), len(work.rows)):
        rows = _padded_chunk(data.x, problem, first, work.rows)
        count = len(rows)
        weight = _load_weights(data, problem, first, count, work)
        if len(data.weights) > 0:  # two calls, so that the test is folded out of the loops
            _centre_chunk(panels(rows), True, weight, total, work)
        else:
            _centre_chunk(panels(rows), False, weight, total, work)
        upcoming = data.x[problem, first + CHUNK :][: CHUNK if d <= CHUNK else 0]
        tri.add_chunk(work.triangle, count + 1, d, part, split.parts, first > start, upcoming)
        total += weight

    sums, factor = panels(work.triangle.sums)[:, :d, 0], 1 / data.divisors[problem]
    for panel in range(len(sums)):
        for row in range(panel * split.parts * work.triangle.sums.shape[2], d):
            sums[panel, row] *= factor
    tri.store_sums(work.triangle, part, split.parts, out.scatters[segment, problem])
    if part == 0:
        out.totals[segment, problem] = total
        copy(work.centres[1:, :d], out.means[segment, problem:])


def _segment_moments(data: Data, split: Split, scatters: Tensor) -> Moments:
    x = data.x
    (batch, n, d), dtype = x.shape, x.dtype
    totals, means = temporary(x, split.segments, batch), temporary(x, split.segments, batch, d)
    out = Moments(totals, means, scatters)
    if is_narrow(data):
        narrow_moments(data, split._replace(parts=1), out)
        return out
    # Sums that are far larger than L2 are visited less often.
    chunk, padded = (
        min(n, CHUNK if d <= _CACHED_COLUMNS else 2 * CHUNK),
        round_up(d, panel_width(dtype)),
    )
    work = _Work(
        Scratch(dtype, (chunk, padded), skew=0),
        Scratch(dtype, (2, chunk)),
        Scratch(dtype, (2, padded)),
        tri.triangle_scratch(dtype, chunk + 1, d, split),
    )
    launch(
        _scatter_part, data, out, split, work, tasks=split.tasks, cost=tri.task_cost(n, d, split)
    )
    return out


def moments(data: Data) -> tuple[Tensor, Tensor]:
    """Return mean - origin, (batch, d), and Σ w (x - mean)(x - mean)ᵀ / divisor, (batch, d, d)."""
    x = data.x
    (batch, n, d), dtype = x.shape, x.dtype
    if is_small(batch, n, d):
        return small_moments(data)
    split, out = tri.split_tasks(batch, n, d, dtype), temporary(x, batch, d, d)
    if split.segments == 1:
        return _segment_moments(data, split, out[None]).means[0], out
    # The scatter within the segments, plus that of their means.
    scatters = temporary(x, split.segments + 1, batch, d, d)
    totals, means, _ = _segment_moments(data, split, scatters[:-1])
    zeros = torch.zeros(d, dtype=dtype, device="cpu").expand(batch, d)
    between = Data(means.transpose(0, 1), totals.T, zeros, data.divisors)
    split = tri.split_tasks(batch, split.segments, d, dtype)
    means = _segment_moments(between, split, scatters[-1:]).means
    add_shares(scatters.flatten(2).transpose(0, 1), out.flatten(1))
    return means[0], out
