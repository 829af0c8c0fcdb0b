"""What the kernel of a staged algorithm is given, and its scratch memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv.sink import Sink
from mlfast.kernels.cpu.conv.strips import (
    Geometry,
    Grid,
    Source,
    Strip,
    geometry_of,
    make_grid,
    read_source,
    used_part,
    window_corner,
    window_shape,
)
from mlfast.kernels.cpu.gemm.tiles import tileable
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.view import View


class Layer(NamedTuple):
    """One convolution."""

    source: Source
    taps: View  # (panels, taps, a window's channels, panel width)
    sink: Sink
    geometry: Geometry
    grid: Grid


class Buffers(NamedTuple):
    """A task's scratch memory."""

    window: View  # one strip's inputs
    staging: View
    sums: View  # (strip rows, the task's strips side by side, the task's padded channels)


def make_layer(problem: Problem, source: Source, taps: Tensor, sink: Sink, tile: int) -> Layer:
    """With strips of `tile` rows."""
    grid = make_grid(problem.images, *problem.out_size, tile)
    return Layer(source, taps, sink, geometry_of(problem), grid)


@jit
def read_inputs(layer: Layer, strip: Strip, buffers: Buffers) -> None:
    """Fill `buffers.window`."""
    top, left = window_corner(layer.geometry, strip)
    read_source(layer.source, strip.image, top, left, used_part(buffers.window), buffers.staging)


def plan_buffers(
    dtype: torch.dtype, geometry: Geometry, grid: Grid, channels: int, columns: int, filters: int
) -> Buffers:
    """Room for one strip's inputs, and for this many columns of sums."""
    rows, window_columns = window_shape(geometry, grid)
    return Buffers(
        Scratch(dtype, (rows, window_columns, channels)),
        Scratch(dtype, (rows, window_columns, max(channels, filters)), is_zeroed=False),
        Scratch(dtype, (grid.tile, tileable(columns), filters), skew=0, is_zeroed=False),
    )
