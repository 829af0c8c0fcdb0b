"""`relu((left - origin) @ right + bias)`, on the shared tile, for operands of any strides.

A task owns a block of the result. It copies a slice of each operand into cache, multiplies those,
and moves on along the depth, so no result depends on the size of the blocks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.gemm.tiles import (
    PANEL_REGISTERS,
    TALL_TILE,
    multiply,
    panel_width,
    panels,
    tileable,
)
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import lanes, maximum
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided, vectors

_DEPTH = 128  # a panel this deep fills half of L1
_MOST_ROWS, _MOST_PANELS = 288, 8  # the two slices and the sums then fit in L2
_MOST_STAGED = _MOST_ROWS * _DEPTH


class _Problem(NamedTuple):
    left: View
    right: View
    origin: View  # (depth,), or empty
    bias: View  # (columns,), or empty
    is_rectified: bool
    out: View


class _Work(NamedTuple):
    left: View  # (rows, depth)
    right: View  # (depth, columns)
    sums: View  # (rows, columns)
    line: View  # one row, for a slice of the origin or of the bias


@jit
def _stage_line(values: View, work: _Work) -> View:
    copy(strided(values, (1, len(values)), (0, values.strides[0])), work.line)
    return vectors(work.line)[0, : ceil_div(len(values), lanes(values))]


@jit
def _multiply_block(task: int, problem: _Problem, work: _Work) -> None:
    height, width = work.sums.shape
    across = ceil_div(problem.out.shape[1], width)
    top, first = task // across * height, task % across * width
    out = problem.out[top : top + height, first : first + width]
    (rows, columns), depth = out.shape, len(work.right)
    for k in range(0, len(problem.right), depth):
        right = problem.right[k : k + depth, first : first + columns]
        copy(right, work.right)
        copy(problem.left[top : top + rows, k : k + depth], work.left)
        if len(problem.origin) > 0:
            origin = _stage_line(problem.origin[k : k + depth], work)
            for row in range(rows):
                for index in range(len(origin)):
                    vectors(work.left)[row, index] -= origin[index]
        for panel in range(ceil_div(columns, lanes(out, PANEL_REGISTERS))):
            sums = panels(work.sums)[: tileable(rows), panel]
            factors = panels(work.right)[: len(right), panel]
            for part in range(0, len(right), _DEPTH):
                multiply(work.left[:, part:], factors[part : part + _DEPTH], sums, k + part > 0)

    if len(problem.bias) > 0 or problem.is_rectified:
        bias = _stage_line(problem.bias[first : first + columns], work)
        for row in range(rows):
            values = vectors(work.sums)[row]
            for index in range(ceil_div(columns, lanes(out))):
                value = values[index] + bias[index] if len(bias) > 0 else values[index]
                values[index] = maximum(0, value) if problem.is_rectified else value
    copy(work.sums[:rows, :columns], out)


def _block_shape(rows: int, panel_count: int, depth: int) -> tuple[int, int]:
    """Even blocks, and as many as the threads can share evenly."""
    down, across = (
        ceil_div(rows, min(_MOST_ROWS, _MOST_STAGED // depth)),
        ceil_div(panel_count, _MOST_PANELS),
    )
    threads = torch.get_num_threads()
    while down * across < 8 * threads and down * across % threads:
        height, width = rows / down, panel_count / across
        if width > 1 and 4 * TALL_TILE * width > height:
            across += 1
        elif height > 2 * TALL_TILE:
            down += 1
        else:
            break
    return tileable(ceil_div(rows, down)), ceil_div(panel_count, across)


def product(
    left: Tensor, right: Tensor, origin: Tensor | None, bias: Tensor | None, is_rectified: bool
) -> Tensor:
    """left: (rows, depth). right: (depth, columns). origin: (depth,). bias: (columns,)."""
    out = temporary(left, left.shape[0], right.shape[1])
    (rows, columns), dtype, absent = out.shape, out.dtype, out.new_empty(0)
    panel = panel_width(dtype)
    # A narrow product waits for memory, which streams best in long slices of `left`.
    depth = _DEPTH * max(1, _MOST_PANELS // ceil_div(columns, panel))
    depth = min(depth, round_up(len(right), panel))
    height, panel_count = _block_shape(rows, ceil_div(columns, panel), depth)
    width = panel_count * panel
    origin, bias = (absent if part is None else part for part in (origin, bias))
    work = _Work(
        Scratch(dtype, (height, depth), skew=0),
        Scratch(dtype, (depth, width), skew=0),
        Scratch(dtype, (height, width), skew=0),
        Scratch(dtype, (1, max(depth, width))),
    )
    launch(
        _multiply_block,
        _Problem(left, right, origin, bias, is_rectified, out),
        work,
        tasks=ceil_div(rows, height) * ceil_div(columns, width),
        cost=height * width * len(right),
    )
    return out
