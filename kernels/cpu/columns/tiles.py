"""A table of any layout as tiles, in which each column is a contiguous run of whole vectors."""

import math
from typing import NamedTuple

import torch
from numba.core import types

from mlfast.kernels.cpu.compiler.jit import jit, overloaded
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import convert
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.view import View, strided, vectors

LANES = lane_count(torch.float32)  # also for float64, where two registers hide an addition's wait
TILE_ROWS = 512  # enough to outweigh the sums across lanes that end a run
TILE_COLUMNS = 64  # the tile and its source then fit in L2


class Staging(NamedTuple):
    """Room for one tile."""

    floats: View
    integers: View  # on their way to `floats`; no columns for a table of floats


def tile_scratch(x: torch.Tensor) -> Staging:
    """For `read_tile`."""
    columns, rows = min(x.shape[1], TILE_COLUMNS), TILE_ROWS + LANES
    return Staging(
        Scratch(x.dtype if x.is_floating_point() else torch.float64, (columns, rows), skew=0),
        Scratch(x.dtype, (0 if x.is_floating_point() else columns, rows), skew=0),
    )


@jit
def _padded(floats: View, rows: int, multiple: int) -> View:
    for start in range(rows, round_up(rows, multiple), LANES):
        for column in range(len(floats)):
            vectors(floats[column, start:], LANES)[0] = math.nan
    return floats[:, : round_up(rows, multiple)]


@jit
def _stage_floats(tile: View, multiple: int, staging: Staging) -> View:
    if tile.strides[1] == 1 and tile.shape[1] % multiple == 0:
        return tile
    copy(tile, staging.floats)
    return _padded(staging.floats[: len(tile)], tile.shape[1], multiple)


@jit
def _stage_integers(tile: View, multiple: int, staging: Staging) -> View:
    copy(tile, staging.integers)
    source, target = vectors(staging.integers, LANES), vectors(staging.floats, LANES)
    for column in range(len(tile)):
        for index in range(ceil_div(tile.shape[1], LANES)):
            target[column, index] = convert(source[column, index], staging.floats)
    return _padded(staging.floats[: len(tile)], tile.shape[1], multiple)


_stage = overloaded(
    lambda tile, *_: _stage_floats if isinstance(tile.scalar, types.Float) else _stage_integers
)


@jit
def read_tile(x: View, first_row: int, first_column: int, multiple: int, staging: Staging) -> View:
    """A tile as floats of (columns, rows), with missing values up to a multiple of so many rows."""
    tile = x[first_row : first_row + TILE_ROWS, first_column : first_column + TILE_COLUMNS]
    return _stage(tile.T, multiple, staging)


@jit
def share_of_tile(x: View, first_row: int, first_column: int, column: int) -> View:
    """The part of a later tile to prefetch while this column is worked on. It need not exist."""
    if x.strides[0] == 1:
        return x[first_row:, column]
    share = (column - first_column) * TILE_ROWS
    return strided(x[first_row:, first_column], (share,), (1,))[share:]
