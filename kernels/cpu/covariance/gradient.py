"""The gradient of the moments: centred rows times that of the covariance, with no copy."""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu import groups
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy, prefetch_share
from mlfast.kernels.cpu.covariance.problems import Data
from mlfast.kernels.cpu.covariance.small import is_small
from mlfast.kernels.cpu.gemm.tiles import TALL_TILE, multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, lanes, where
from mlfast.kernels.cpu.threads import launch, thread_count
from mlfast.kernels.cpu.view import View, load_part, store_part, strided, vectors

_CHUNK = 8 * TALL_TILE  # rows at a time
_TASK_ROWS = 16 * _CHUNK  # enough to repay preparing the d x d factor, unless threads would idle


class _Work(NamedTuple):
    factor: View  # (d, padded d)
    lines: View  # (3, padded d): the origin, the mean minus that, and its gradient
    rows: View  # (chunk, padded d)
    sums: View  # the same


@jit
def _centre(rows: View, work: _Work) -> None:
    width, d = lanes(rows), rows.shape[1]
    if rows.strides[1] != 1:
        copy(rows, work.rows)
        rows = work.rows[: len(rows), :d]
    for index in range(ceil_div(d, width)):
        origin, offset = vectors(work.lines)[0, index], vectors(work.lines)[1, index]
        for row in range(len(rows)):
            values = load_part(rows[row, index * width :], width)
            vectors(work.rows)[row, index] = values - origin - offset


@jit
def _moments_gradient(
    task: int, data: Data, saved: tuple[View, ...], task_rows: int, out: View, work: _Work
) -> None:
    (offsets, d_offsets, d_matrices), (_, n, d), width = saved, out.shape, lanes(out)
    problem, start = task // ceil_div(n, task_rows), task % ceil_div(n, task_rows) * task_rows
    d_matrix, inverse = d_matrices[problem], 1 / data.divisors[problem]
    is_weighted = len(data.weights) > 0
    for i in range(d):
        work.lines[0, i], work.lines[1, i] = data.origin[problem, i], offsets[problem, i]
        if len(d_offsets) > 0:
            work.lines[2, i] = d_offsets[problem, i] / (1 if is_weighted else n)
        for j in range(i + 1):
            work.factor[i, j] = work.factor[j, i] = (d_matrix[i, j] + d_matrix[j, i]) * inverse

    for first in range(start, min(start + task_rows, n), _CHUNK):
        count = min(_CHUNK, n - first)
        _centre(data.x[problem, first : first + count], work)
        for panel in range(panels(work.sums).shape[1]):
            sums = panels(work.sums)[: tileable(count), panel]
            multiply(work.rows, panels(work.factor)[:, panel], sums, False)
        for row in range(count):
            for index in range(ceil_div(d, width)):
                values = vectors(work.sums)[row, index] + vectors(work.lines)[2, index]
                if is_weighted:  # a row of weight 0 may hold NaN
                    weight = data.weights[problem, first + row]
                    values = values * weight if weight != 0 else broadcast(0, values)
                store_part(out[problem, first + row, index * width :], values)


@jit
def _flat(batch: View, group: int, size: int) -> View:
    """A group's memory, for fetching it."""
    members = batch[group * size :][:size]
    return strided(members, (len(members), batch.shape[1] * batch.shape[2]), (batch.strides[0], 1))


@jit
def _small_gradient(
    group: int, saved: tuple[View, ...], out: View, tables: View, small: View
) -> None:
    """A problem to a lane."""
    (x, shares, origins, divisors, offsets, d_offsets, d_matrices), (_, n, d) = saved, out.shape
    rows, weights = groups.load(x, group, tables[0]), groups.load(shares, group, tables[2])[0]
    origin, offset = (
        groups.load(origins, group, small[0])[0],
        groups.load(offsets, group, small[1])[0],
    )
    factor, d_x = groups.load(d_matrices, group, small[2]), groups.matrix(tables[1], n, d)
    twice, d_offset = (
        2 / groups.load(divisors, group, small[3])[0, 0],
        groups.load(d_offsets, group, small[4])[0],
    )
    groups.symmetrize(factor)
    for j in range(d):
        groups.scale(factor[j], twice, factor[j])
        d_offset[j] /= 1 if len(shares) > 0 else n
    upcoming, results = _flat(x, group + 1, tables.shape[2]), _flat(out, group, tables.shape[2])
    for i in range(n):
        prefetch_share(upcoming, i, n)
        prefetch_share(results, i, n)
        for j in range(d):
            rows[i, j], d_x[i, j] = rows[i, j] - origin[j] - offset[j], d_offset[j]
    groups.multiply(rows, factor, d_x, True, False)
    for i in range(n if len(shares) > 0 else 0):
        for j in range(d):
            d_x[i, j] = where(weights[i] == 0, 0, weights[i] * d_x[i, j])
    groups.store(tables[1], out, group)


def moments_gradient(
    data: Data, offsets: Tensor, d_offsets: Tensor | None, d_matrices: Tensor
) -> Tensor:
    """The gradient of `data.x`, for those of what `moments` returned."""
    d_offsets = offsets[:0] if d_offsets is None else d_offsets
    (batch, n, d), dtype = data.x.shape, data.x.dtype
    out, padded = temporary(data.x, batch, n, d), round_up(d, panel_width(dtype))
    if is_small(batch, n, d):
        lines = data.weights, data.origin, data.divisors[:, None], offsets, d_offsets
        saved = data.x, *(line[:, None] for line in lines), d_matrices
        buffers = groups.buffers(dtype, 3, n * d), groups.buffers(dtype, 5, d * d)
        launch(_small_gradient, saved, out, *buffers, **groups.tasks(out, n * d * (d + 8)))
        return out
    work = _Work(*(Scratch(dtype, (rows, padded), skew=0) for rows in (d, 3, _CHUNK, _CHUNK)))
    rows = min(round_up(ceil_div(batch * n, thread_count()), _CHUNK), _TASK_ROWS)
    tasks, cost = batch * ceil_div(n, rows), min(n, rows) * (d + 4) * padded
    saved = offsets, d_offsets, d_matrices
    launch(_moments_gradient, data, saved, rows, out, work, tasks=tasks, cost=cost)
    return out
