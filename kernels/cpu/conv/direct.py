"""Convolution as it is defined, by unfolding a window into a matrix.

This serves layers with too few input channels to repay Winograd's transforms, and the tiles that
Winograd would get wrong.
"""

import math

import torch

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.conv.strips import TILE, Geometry
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.matmul import multiply, panels, tileable
from mlfast.kernels.cpu.threads import Scratch
from mlfast.kernels.cpu.view import View


def window_scratch(dtype: torch.dtype, geometry: Geometry, columns: int, channels: int) -> Scratch:
    """Room for the inputs of a strip. Channels are planes, so that unfolding copies whole rows."""
    (kernel_rows, kernel_columns), (down, across), _ = geometry
    shape = ((TILE - 1) * down + kernel_rows, (columns - 1) * across + kernel_columns, channels)
    return Scratch(dtype, shape, order=(2, 0, 1))


def unfolded_scratch(
    dtype: torch.dtype, geometry: Geometry, columns: int, channels: int
) -> Scratch:
    """Room for `unfold`."""
    return Scratch(dtype, (tileable(math.prod(geometry.kernel) * channels), TILE, columns))


@subroutine
def unfold(window: View, geometry: Geometry, rows: int, columns: int, unfolded: View) -> None:
    """`unfolded[(i, j, channel), row, column]` = the input that tap (i, j) of that output reads."""
    (kernel_rows, kernel_columns), (down, across), _ = geometry
    depth = 0
    for i in range(kernel_rows):
        for j in range(kernel_columns):
            for channel in range(window.shape[2]):
                copy(window[i::down, j::across, channel][:rows, :columns], unfolded[depth])
                depth += 1


@jit
def convolve_unfolded(unfolded: View, taps: View, rows: int, columns: int, sums: View) -> None:
    """Fill `sums[:rows, :columns]`. taps: (panels, depth, panel width)."""
    for panel in range(len(taps)):
        for row in range(rows):
            out = panels(sums)[row, : tileable(columns), panel]
            multiply(unfolded[:, row].T, panels(taps)[panel, :, 0], out, False)


@jit
def correlate_unfolded(unfolded: View, gradient: View, rows: int, columns: int, sums: View) -> None:
    """Add the weight gradient from `gradient[:rows, :columns]` to `sums`, (depth, channels)."""
    for panel in range(panels(gradient).shape[2]):
        for row in range(rows):
            multiply(
                unfolded[:, row],
                panels(gradient)[row, :columns, panel],
                panels(sums)[:, panel],
                True,
            )
