"""`patchesᵀ @ gradient of the sums`, and the sum of the latter for the bias.

The sum over all pixels is cut into shares, whose results are added in a fixed order. Its steps go
through the images before they move on to the next span of pixels, so that nothing but one offset
changes in the inner loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mlfast.kernels.gpu.constants import SEAL
from mlfast.kernels.gpu.conv.activation import load_gradient_of_sums
from mlfast.kernels.gpu.conv.images import Images, Pixel, Tap, store
from mlfast.kernels.gpu.conv.patches import Layer, Tile, load_patches, tap_at
from mlfast.kernels.gpu.products import dot

_SHARES_AT_ONCE = tl.constexpr(64)  # enough loads in flight to hide their latency


class Sums(NamedTuple):
    """The convolution before its activation, and the gradient that reaches it."""

    gradient: Images
    mask: Images | None
    rows: int
    columns: int
    seal: tl.constexpr = SEAL


class Shares(NamedTuple):
    """How the sum is cut."""

    results: tl.tensor  # (shares, taps + 1, filters) in float32; the last tap is the bias
    number: int
    steps: int  # in each
    all_steps: int


@triton.jit
def _sum_share(
    input: Images,
    sums: Sums,
    steps: tl.tuple,
    tap: tl.tensor | None,
    filter: tl.tensor,
    layer: Layer,
    tile: Tile,
) -> tl.tensor:
    """A tile of (taps, filters). Without taps, the gradient summed into (pixels, filters)."""
    first, end = steps
    images = input.shape[0]
    total = tl.zeros((tile.pixels if tap is None else tile.taps, tile.filters), tl.float32)
    for span in range(first // images, tl.cdiv(end, images)):
        number = span * tile.pixels + tl.arange(0, tile.pixels)[:, None]
        row, column = number // sums.columns, number % sums.columns
        for image in range(max(first - span * images, 0), min(end - span * images, images)):
            pixel = Pixel(image, row, column)
            gradient = load_gradient_of_sums(sums.gradient, sums.mask, pixel, filter, layer.pool)
            if tap is None:
                total += gradient.to(tl.float32)
            else:
                patches = load_patches(input, pixel, tap, layer, row < sums.rows, transposed=True)
                total = dot(patches, gradient, total, layer.allow_tf32)
    return total


@triton.jit
def _results(
    shares: Shares, share: tl.tensor, tap: tl.tensor, filter: tl.tensor, layer: Layer
) -> tl.tensor:
    return shares.results + (share.to(tl.int64) * (layer.taps + 1) + tap) * layer.filters + filter


@triton.jit
def gradient_share(input: Images, sums: Sums, shares: Shares, layer: Layer, tile: Tile) -> None:
    """Compute one share of a tile of the weight's gradient or, past the last tap, the bias's."""
    tap_tiles: tl.constexpr = (layer.taps + tile.taps - 1) // tile.taps + 1
    first_tap, share = tl.program_id(0) % tap_tiles * tile.taps, tl.program_id(0) // tap_tiles
    filter = tl.program_id(1) * tile.filters + tl.arange(0, tile.filters)[None, :]
    steps = share * shares.steps, min((share + 1) * shares.steps, shares.all_steps)
    if first_tap < layer.taps:
        taps = first_tap + tl.arange(0, tile.taps)
        tl.store(
            _results(shares, share, taps[:, None], filter, layer),
            _sum_share(input, sums, steps, taps[None, :], filter, layer, tile),
            (taps[:, None] < layer.taps) & (filter < layer.filters),
        )
    else:
        tl.store(
            _results(shares, share, layer.taps, filter, layer),
            tl.sum(_sum_share(input, sums, steps, None, filter, layer, tile), 0, keep_dims=True),
            filter < layer.filters,
        )


@triton.jit
def add_shares(
    shares: Shares, weight_out: Images, bias_out: Images, layer: Layer, tile: Tile
) -> None:
    """Finish the gradient of one tap, or of the bias, for a tile of filters."""
    tap = tl.program_id(0)
    filter = tl.program_id(1) * tile.filters + tl.arange(0, tile.filters)[None, :]
    totals = tl.zeros((_SHARES_AT_ONCE, tile.filters), tl.float32)
    for first in range(0, shares.number, _SHARES_AT_ONCE):
        share = first + tl.arange(0, _SHARES_AT_ONCE)[:, None]
        exists = (share < shares.number) & (filter < layer.filters)
        totals += tl.load(_results(shares, share, tap, filter, layer), exists, other=0.0)
    total = tl.sum(totals, 0, keep_dims=True)
    if tap < layer.taps:
        store(weight_out, Pixel(filter, 0, 0), tap_at(tap, layer), total)
    else:
        store(bias_out, Pixel(0, 0, 0), Tap(filter), total)
