"""What a forward kernel is given, and the scratch memory that each method needs."""

from typing import NamedTuple

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv.epilogue import Sink
from mlfast.kernels.cpu.conv.strips import (
    Geometry,
    Grid,
    Source,
    Strip,
    read_source,
    used_part,
    window_corner,
    window_shape,
)
from mlfast.kernels.cpu.matmul import tileable
from mlfast.kernels.cpu.threads import Scratch
from mlfast.kernels.cpu.view import View


class Filters(NamedTuple):
    """A weight in the kernels' layout."""

    taps: View  # (panels, taps, a window's channels, panel width)
    transformed: View  # (panels, 6, 6, channels, panel width); no panels if that is yet to do
    importance: View  # from `channel_importance`, for Winograd only


class Layer(NamedTuple):
    """One convolution."""

    source: Source
    filters: Filters
    sink: Sink
    geometry: Geometry
    grid: Grid


class Work(NamedTuple):
    """A task's scratch memory."""

    window: View  # one strip's inputs
    staging: View
    sums: View  # (strip rows, the task's strips side by side, the task's padded channels)


@jit
def read_inputs(layer: Layer, strip: Strip, work: Work) -> None:
    """Fill `work.window`."""
    top, left = window_corner(layer.geometry, strip)
    read_source(layer.source, strip.image, top, left, used_part(work.window), work.staging)


def plan_work(
    dtype: torch.dtype, geometry: Geometry, grid: Grid, channels: int, columns: int, filters: int
) -> Work:
    """Room for one strip's inputs, and for this many columns of sums."""
    rows, window_columns = window_shape(geometry, grid)
    return Work(
        Scratch(dtype, (rows, window_columns, channels)),
        Scratch(dtype, (rows, window_columns, max(channels, filters))),
        Scratch(dtype, (grid.tile, tileable(columns), filters), skew=0),
    )
