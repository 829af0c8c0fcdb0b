"""A table of any layout as tiles, in which each column is a contiguous run of whole vectors."""

import math

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.view import View, strided, vectors

LANES = lane_count(torch.float32)  # also for float64, where two registers hide an addition's wait
TILE_ROWS = 512  # enough to outweigh the sums across lanes that end a run
TILE_COLUMNS = 64  # the tile and its source then fit in L2


def tile_scratch(x: torch.Tensor, dtype: torch.dtype | None = None) -> Scratch:
    """The `staging` of `read_tile`."""
    return Scratch(dtype or x.dtype, (min(x.shape[1], TILE_COLUMNS), TILE_ROWS + LANES), skew=0)


@jit
def read_tile(x: View, first_row: int, first_column: int, multiple: int, staging: View) -> View:
    """A tile as (columns, rows), with missing values up to a multiple of this many rows."""
    tile = x[first_row : first_row + TILE_ROWS, first_column : first_column + TILE_COLUMNS].T
    columns, rows = tile.shape
    padded = round_up(rows, multiple)
    if tile.strides[1] == 1 and rows == padded:
        return tile
    copy(tile, staging)
    for start in range(rows, padded, LANES):
        for column in range(columns):
            vectors(staging[column, start:], LANES)[0] = math.nan
    return staging[:columns, :padded]


@jit
def share_of_tile(x: View, first_row: int, first_column: int, column: int) -> View:
    """The part of a later tile to prefetch while this column is worked on. It need not exist."""
    if x.strides[0] == 1:
        return x[first_row:, column]
    share = (column - first_column) * TILE_ROWS
    return strided(x[first_row:, first_column], (share,), (1,))[share:]
