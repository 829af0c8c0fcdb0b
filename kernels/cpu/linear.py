"""The general matrix product, with bias and ReLU fused."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.matmul import TALL_TILE, multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.memory import ceil_div, padded, round_up, with_huge_pages
from mlfast.kernels.cpu.replay import replayed
from mlfast.kernels.cpu.simd import maximum
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View

_DEPTH = 256  # a packed panel then takes half of L1
# A block's left factor and sums then fit in L2, and each packed value is used over 100 times.
_MOST_ROWS, _MOST_COLUMNS = 144, 256


class ProductWork(NamedTuple):
    """Scratch memory for `block_product`."""

    left: View  # (rows, depth)
    panel: View  # (depth, panel width)
    sums: View  # (rows, columns)


def product_work(dtype: torch.dtype, rows: int, depth: int, columns: int) -> ProductWork:
    """Room for products of up to these sizes."""
    rows, depth, width = tileable(rows), min(depth, _DEPTH), panel_width(dtype)
    return ProductWork(
        Scratch(dtype, (rows, depth), skew=0),
        Scratch(dtype, (depth, width)),
        Scratch(dtype, (rows, round_up(columns, width)), skew=0),
    )


@subroutine
def block_product(left: View, right: View, work: ProductWork) -> None:
    """Leave `left @ right`, of any strides, in the top left of `work.sums`. The rest is junk."""
    depth, width = work.panel.shape
    sums = panels(work.sums)[: tileable(len(left))]
    for start in range(0, len(right), depth):
        rows = right[start : start + depth]
        copy(left[:, start : start + depth], work.left)
        for panel in range(ceil_div(right.shape[1], width)):
            copy(rows[:, panel * width : (panel + 1) * width], work.panel)
            multiply(work.left, panels(work.panel)[: len(rows), 0], sums[:, panel], start > 0)


@jit
def _linear_block(
    task: int, left: View, right: View, bias: View, relu: bool, out: View, work: ProductWork
) -> None:
    height, width = work.sums.shape
    across = ceil_div(out.shape[1], width)
    top, first = task // across * height, task % across * width
    target = out[top : top + height, first : first + width]
    block_product(left[top : top + height], right[:, first : first + width], work)

    sums = panels(work.sums)
    for panel in range(ceil_div(target.shape[1], work.panel.shape[1])):
        offset = panels(bias[first:])[panel]
        for row in range(len(target)):
            value = sums[row, panel] + offset
            sums[row, panel] = maximum(0, value) if relu else value
    copy(work.sums[: len(target), : target.shape[1]], target)


@replayed
def _linear(left: Tensor, right: Tensor, bias: Tensor | None, relu: bool, out: Tensor) -> None:
    (rows, depth), columns = left.shape, right.shape[1]
    down, threads = ceil_div(rows, _MOST_ROWS), torch.get_num_threads()
    across = round_up(ceil_div(columns, _MOST_COLUMNS), ceil_div(threads, down))
    height = min(tileable(rows), round_up(ceil_div(rows, down), TALL_TILE))
    work = product_work(left.dtype, height, depth, ceil_div(columns, across))
    width = work.sums.shape[1]
    offsets = Scratch(left.dtype, (round_up(columns, width),)) if bias is None else bias
    tasks = ceil_div(rows, height) * ceil_div(columns, width)
    launch(
        _linear_block,
        left,
        right,
        offsets,
        relu,
        out,
        work,
        tasks=tasks,
        cost=2 * height * depth * width,
    )


def linear(left: Tensor, right: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Compute `left @ right + bias`, then ReLU if asked. No result depends on the blocks."""
    out = with_huge_pages(left.new_empty(left.shape[0], right.shape[1]))
    _linear(left, right, None if bias is None else padded(bias, panel_width(left.dtype)), relu, out)
    return out
