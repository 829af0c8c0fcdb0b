"""Weighted means and covariances of float32, on tensor cores and in full precision.

A program sums a tile of the lower triangle over a segment of the rows. It centres them on the mean
of the segment's first eighth, and corrects for the true mean at the end. The scatter about that
centre is at most 8 times that about the mean, so nothing large is ever subtracted. Segments merge
by Chan's formula.

A piece is one segment of one problem. Narrow pieces lie side by side in a tile, whose entries that
mix two of them are dropped.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlfast.kernels.gpu.constants import SEAL, constants
from mlfast.kernels.gpu.products import precise_cross_product
from mlfast.kernels.sizes import ceil_div, round_up

_CHUNK = tl.constexpr(32)  # rows at a time; with more, their three parts overflow the registers
_PILOT = tl.constexpr(8)  # the first of so many parts of a segment gives its centre
_STAGES = tl.constexpr(3)  # chunks in flight
_WARPS = 1024  # keep an H100's memory busy
_SHORTEST_SEGMENT = 256  # rows; below it, merging costs more than the segment
_LONGEST_SEGMENT = 1 << 16  # rows; bounds the rounding error of a sum of chunks


class Tile(NamedTuple):
    """What a kernel is compiled for."""

    side: int  # 16 is the least that tensor cores take; past 64, the sums overflow the registers
    width: int  # the columns given to each piece
    is_whole: bool  # it holds all features


class _Data(NamedTuple):
    x: tl.tensor  # (batch, n, d)
    x_strides: tuple[int, ...]
    weights: tl.tensor | None  # (batch, n)
    weight_strides: tuple[int, ...]
    origin: tl.tensor  # (batch, d)
    origin_strides: tuple[int, ...]
    divisors: tl.tensor  # (batch,)
    divisor_stride: int
    seal: tl.constexpr = SEAL


class _Sizes(NamedTuple):
    n: int
    d: int
    pieces: int
    segments: int  # of each problem
    segment_rows: int


class _Moments(NamedTuple):
    totals: tl.tensor  # (batch, segments) sums of weights
    means: tl.tensor  # (batch, segments, d), relative to the origin
    scatters: tl.tensor  # (batch, segments, d, d), divided


class _Pieces(NamedTuple):
    """The piece in each column of a tile. Each field is a row, of one entry if all are the same."""

    number: tl.tensor
    problem: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor  # 0 past the last piece


class _Columns(NamedTuple):
    """One side of a tile. Each field is a row."""

    feature: tl.tensor
    exists: tl.tensor
    origin: tl.tensor


@triton.jit
def _pieces(sizes: _Sizes, group: tl.tensor, tile: Tile) -> _Pieces:
    slot = tl.arange(0, 1 if tile.width == tile.side else tile.side)[None, :] // tile.width
    number = group * (tile.side // tile.width) + slot
    first_row = (number % sizes.segments).to(tl.int64) * sizes.segment_rows
    rows = tl.where(number < sizes.pieces, tl.minimum(sizes.n - first_row, sizes.segment_rows), 0)
    problem = number // sizes.segments
    return _Pieces(number.to(tl.int64), problem.to(tl.int64), first_row, rows.to(tl.int32))


@triton.jit
def _columns(data: _Data, d: tl.tensor, pieces: _Pieces, panel: tl.tensor, tile: Tile) -> _Columns:
    feature = panel * tile.side + tl.arange(0, tile.side)[None, :] % tile.width
    exists, feature = (pieces.rows > 0) & (feature < d), feature.to(tl.int64)
    offset = pieces.problem * data.origin_strides[0] + feature * data.origin_strides[1]
    return _Columns(feature, exists, tl.load(data.origin + offset, exists, other=0.0))


@triton.jit
def _chunk_offsets(strides: tl.tuple, pieces: _Pieces, first: tl.tensor) -> tl.tensor:
    row = pieces.first_row + tl.arange(0, _CHUNK)[:, None]
    return pieces.problem * strides[0] + row * strides[1] + tl.cast(first, tl.int64) * strides[1]


@triton.jit
def _load_chunk(
    data: _Data, pieces: _Pieces, columns: _Columns, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Rows minus the origin, and their weights. A row of weight 0 is finite, whatever it held."""
    exists = tl.arange(0, _CHUNK)[:, None] < pieces.rows - first
    x = data.x + columns.feature * data.x_strides[2] + _chunk_offsets(data.x_strides, pieces, first)
    offsets = tl.load(x, exists & columns.exists, other=0.0) - columns.origin
    if data.weights is None:
        weights = exists.to(tl.float32)
    else:
        pointers = data.weights + _chunk_offsets(data.weight_strides, pieces, first)
        weights = tl.load(pointers, exists, other=0.0)
        offsets = tl.where(weights != 0, offsets, 0.0)
    return offsets, weights


@triton.jit
def _mean(sums: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.sum(sums, 0, keep_dims=True) / tl.where(total == 0, 1.0, total)


@triton.jit
def _pilot(
    data: _Data, sizes: _Sizes, pieces: _Pieces, columns: _Columns
) -> tuple[tl.tensor, tl.tensor]:
    """A centre for each column, and the weight of each whole piece."""
    # The first rows may carry none of the weight, so weighted rows are all read.
    rows = tl.cdiv(sizes.segment_rows, _PILOT) if data.weights is None else sizes.segment_rows
    sums = tl.zeros((_CHUNK, columns.feature.shape[1]), tl.float32)
    totals = tl.zeros((_CHUNK, pieces.rows.shape[1]), tl.float32)
    for first in range(0, rows, _CHUNK):
        offsets, weights = _load_chunk(data, pieces, columns, first)
        sums, totals = sums + weights * offsets, totals + weights
    total = tl.sum(totals, 0, keep_dims=True)
    return _mean(sums, total), pieces.rows.to(tl.float32) if data.weights is None else total


@triton.jit
def _centred_chunk(
    data: _Data,
    pieces: _Pieces,
    columns: _Columns,
    centre: tl.tensor,
    first: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Centred rows times the roots of their weights, and `sums` plus the weighted rows."""
    offsets, weights = _load_chunk(data, pieces, columns, first)
    roots = weights if data.weights is None else tl.sqrt(weights)
    centred = roots * (offsets - centre)
    return centred, sums + roots * centred


@triton.jit
def _store_symmetric(
    scatter: tl.tensor,
    piece: tl.tensor,
    left: _Columns,
    right: _Columns,
    d: tl.tensor,
    out: tl.tensor,
) -> None:
    row, column = left.feature.T, right.feature
    is_kept = left.exists.T & (piece == piece.T) & (column <= row)
    tl.store(out + (piece * d + row) * d + column, scatter, is_kept)
    tl.store((out + (piece * d + column) * d + row).T, scatter.T, (is_kept & (column < row)).T)


@triton.jit
def _scatter_tile(
    data: _Data,
    sizes: _Sizes,
    out: _Moments,
    pieces: _Pieces,
    left_panel: tl.tensor,
    right_panel: tl.tensor,
    tile: Tile,
) -> None:
    left = _columns(data, sizes.d, pieces, left_panel, tile)
    right = _columns(data, sizes.d, pieces, right_panel, tile)
    left_centre, total = _pilot(data, sizes, pieces, left)
    right_centre = left_centre if tile.is_whole else _pilot(data, sizes, pieces, right)[0]

    scatter = tl.zeros((tile.side, tile.side), tl.float32)
    left_sums = tl.zeros((_CHUNK, tile.side), tl.float32)
    right_sums = tl.zeros_like(left_sums)
    for first in tl.range(0, sizes.segment_rows, _CHUNK, num_stages=_STAGES):
        left_rows, left_sums = _centred_chunk(data, pieces, left, left_centre, first, left_sums)
        right_rows = left_rows
        if not tile.is_whole:
            right_rows, right_sums = _centred_chunk(
                data, pieces, right, right_centre, first, right_sums
            )
        # Tensor cores round towards 0, so the long sum is not left to them.
        scatter += precise_cross_product(left_rows, right_rows)

    left_drift = _mean(left_sums, total)
    right_drift = left_drift if tile.is_whole else _mean(right_sums, total)
    scatter -= (total * left_drift).T * right_drift
    divisor = tl.load(data.divisors + pieces.problem * data.divisor_stride, pieces.rows > 0, 1.0)
    _store_symmetric(scatter / divisor, pieces.number, left, right, sizes.d, out.scatters)
    if right_panel == 0:
        mean = left_centre + left_drift
        tl.store(out.means + pieces.number * sizes.d + left.feature, mean, left.exists)
        tl.store(
            out.totals + pieces.number + left.feature, total, left.exists & (left.feature == 0)
        )


@triton.jit
def segment_moments(data: _Data, sizes: _Sizes, out: _Moments, tile: Tile) -> None:
    """Compute a tile of the pieces of one group. Programs above the diagonal do nothing."""
    panels = 1 if tile.is_whole else tl.cdiv(sizes.d, tile.side)
    program = tl.program_id(0)
    left_panel, right_panel = program // panels % panels, program % panels
    if right_panel <= left_panel:
        pieces = _pieces(sizes, program // panels // panels, tile)
        _scatter_tile(data, sizes, out, pieces, left_panel, right_panel, tile)


def tile_for(d: int) -> Tile:
    """The smallest tile that holds `d` features, or else the largest."""
    width = min(max(triton.next_power_of_2(d), 4), 64)
    return Tile(max(width, 16), width, d <= width)


def _launch(x: Tensor, weights: Tensor | None, origin: Tensor, divisors: Tensor) -> _Moments:
    (batch, n, d), tile = x.shape, tile_for(x.shape[2])
    panels, side_by_side, warps = ceil_div(d, tile.side), tile.side // tile.width, tile.side // 16
    wanted = _WARPS * side_by_side // (batch * panels * (panels + 1) // 2 * warps)
    segments = max(min(wanted, n // _SHORTEST_SEGMENT), ceil_div(n, _LONGEST_SEGMENT))
    segment_rows = round_up(ceil_div(n, segments), _CHUNK.value)
    segments = ceil_div(n, segment_rows)

    weight_strides = (0, 0) if weights is None else weights.stride()
    data = _Data(
        x,
        x.stride(),
        weights,
        weight_strides,
        origin,
        origin.stride(),
        divisors,
        *divisors.stride(),
    )
    sizes = _Sizes(n, d, batch * segments, segments, segment_rows)
    out = _Moments(*(x.new_empty(batch, segments, *[d] * axes) for axes in range(3)))
    programs = ceil_div(sizes.pieces, side_by_side) * panels**2
    segment_moments[(programs,)](data, sizes, out, constants(tile), num_warps=warps)
    return out


def moments(
    x: Tensor, weights: Tensor | None, origin: Tensor, divisors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return mean - origin, (batch, d), and Σ w (x - mean)(x - mean)ᵀ / divisor, (batch, d, d).

    x: (batch, n, d). weights: (batch, n). origin: (batch, d), a point close to the data.
    """
    totals, means, scatters = _launch(x, weights, origin, divisors)
    if totals.shape[1] == 1:
        return means[:, 0], scatters[:, 0]
    # The scatter within the segments, plus that of their means.
    mean, between = moments(means, totals, torch.zeros_like(origin), divisors)
    return mean, between.add_(scatters.sum(1))
