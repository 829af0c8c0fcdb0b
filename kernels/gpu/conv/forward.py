"""`activate(patches @ filters + bias + residual)`. Mirrored, this is also the input's gradient."""

import triton
import triton.language as tl

from mlfast.kernels.gpu.conv.activation import WINDOW, activate, is_pooled, window_members
from mlfast.kernels.gpu.conv.images import Images, Pixel, Tap, load, pixel_at, store
from mlfast.kernels.gpu.conv.patches import Layer, Tile, load_patches, tap_at
from mlfast.kernels.gpu.products import dot


@triton.jit
def _pixels_of_tile(
    number: tl.tensor, out: Images, layer: Layer, pixels: tl.constexpr
) -> tuple[Pixel, Pixel]:
    """The pixels of a tile's sums, and those of its outputs."""
    rows, columns = out.shape[2], out.shape[3]
    outputs: tl.constexpr = pixels // WINDOW if is_pooled(layer.pool) else pixels
    of_outputs = pixel_at(number * outputs + tl.arange(0, outputs)[:, None], rows, columns)
    of_sums = of_outputs
    if is_pooled(layer.pool):
        window, down, right = window_members(pixels)
        image, row, column = pixel_at(number * outputs + window, rows, columns)
        of_sums = Pixel(image, 2 * row + down, 2 * column + right)
    return of_sums, of_outputs


@triton.jit
def convolve_tile(
    input: Images,
    weight: Images,
    bias: Images | None,
    residual: Images | None,
    out: Images,
    mask: Images | None,
    layer: Layer,
    tile: Tile,
) -> None:
    """Compute a tile of (pixels, filters)."""
    filter_tiles: tl.constexpr = (layer.filters + tile.filters - 1) // tile.filters
    filters = tl.program_id(0) % filter_tiles * tile.filters + tl.arange(0, tile.filters)
    pixel, out_pixel = _pixels_of_tile(tl.program_id(0) // filter_tiles, out, layer, tile.pixels)

    sums = tl.zeros((tile.pixels, tile.filters), tl.float32)
    for first_tap in range(0, layer.taps, tile.taps):
        tap = first_tap + tl.arange(0, tile.taps)[None, :]
        weights = load(weight, Pixel(filters[:, None], 0, 0), tap_at(tap, layer))
        sums = dot(load_patches(input, pixel, tap, layer), weights.T, sums, layer.allow_tf32)

    filter = Tap(filters[None, :])
    if bias is not None:
        sums += load(bias, Pixel(0, 0, 0), filter).to(tl.float32)
    if residual is not None:
        sums += load(residual, pixel, filter).to(tl.float32)
    if layer.relu:
        sums, bits = activate(sums, layer.pool)
        if mask is not None:
            store(mask, out_pixel, filter, bits)
    store(out, out_pixel, filter, sums)
