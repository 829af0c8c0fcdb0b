"""ReLU and 2 x 2 pooling, and the way back through them.

The mask holds a byte per output. Bit 2 * row + column is set if that member of the pooling window
receives gradient; without pooling, bit 0.
"""

import triton
import triton.language as tl

from mlfast.kernels.epilogue import Pool
from mlfast.kernels.gpu.conv.images import Images, Pixel, Tap, load, pixel_at, store

WINDOW = tl.constexpr(2 * 2)
_MAX, _AVERAGE = tl.constexpr(Pool.MAX), tl.constexpr(Pool.AVERAGE)  # kernels see no other globals
# A thread's accumulators lie in rows 8 apart and half a tile apart. With a window's members in
# those rows, pooling exchanges nothing between threads.
_ROW_GAP = tl.constexpr(8)

ROUTED_PIXELS, ROUTED_FILTERS = tl.constexpr(64), tl.constexpr(32)  # 64-byte runs either way


@triton.constexpr_function
def is_pooled(pool: Pool) -> bool:
    """Whether four sums make one output."""
    return pool != Pool.NONE


@triton.jit
def window_members(pixels: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of a tile of sums: its window, and its row and column in that window."""
    index = tl.arange(0, pixels)[:, None]
    in_half = index % (pixels // 2)
    window = in_half // (2 * _ROW_GAP) * _ROW_GAP + in_half % _ROW_GAP
    return window, index // (pixels // 2), index // _ROW_GAP % 2


@triton.jit
def _by_member(sums: tl.tensor) -> tuple[tl.tensor, ...]:
    """Four tiles of (windows, filters) from one in the order of `window_members`."""
    windows: tl.constexpr = sums.shape[0] // WINDOW
    filters: tl.constexpr = sums.shape[1]
    sums = sums.reshape(2, windows // _ROW_GAP, 2, _ROW_GAP, filters).permute(1, 3, 4, 2, 0)
    top, bottom = sums.reshape(windows, filters, 2, 2).split()
    top_left, top_right = top.split()
    bottom_left, bottom_right = bottom.split()
    return top_left, top_right, bottom_left, bottom_right


@triton.jit
def _relu(value: tl.tensor, bit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    is_off = value <= 0  # as in torch, NaN stays and passes gradient
    return tl.where(is_off, 0.0, value), tl.where(is_off, 0, bit)


@triton.jit
def _relu_max_pool(members: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    best, bit = members[0], 1
    for member in tl.static_range(1, WINDOW):
        value = members[member]
        wins = (value > best) | (value != value)
        best, bit = tl.where(wins, value, best), tl.where(wins, 1 << member, bit)
    return _relu(best, bit)


@triton.jit
def _relu_average_pool(members: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    total, bits = _relu(members[0], 1)
    for member in tl.static_range(1, WINDOW):
        value, bit = _relu(members[member], 1 << member)
        total, bits = total + value, bits | bit
    return total * (1 / WINDOW), bits


@triton.jit
def activate(sums: tl.tensor, pool: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile of sums after ReLU and this pooling, and its mask."""
    if pool == _MAX:
        outputs, bits = _relu_max_pool(_by_member(sums))
    elif pool == _AVERAGE:
        outputs, bits = _relu_average_pool(_by_member(sums))
    else:
        outputs, bits = _relu(sums, 1)
    return outputs, bits


@triton.jit
def load_gradient_of_sums(
    gradient: Images, mask: Images | None, pixel: Pixel, filter: tl.tensor, pool: tl.constexpr
) -> tl.tensor:
    """Read the outputs' gradient, and pass it back to these sums. Without a mask, it is theirs."""
    bit = 1
    if is_pooled(pool):
        bit = 1 << (pixel.row % 2 * 2 + pixel.column % 2)
        pixel = Pixel(pixel.image, pixel.row // 2, pixel.column // 2)
    values = load(gradient, pixel, Tap(filter))
    if mask is not None:
        share: tl.constexpr = 1 / WINDOW if pool == _AVERAGE else 1.0
        receives = load(mask, pixel, Tap(filter)) & bit != 0
        values = tl.where(receives, values.to(tl.float32) * share, 0.0).to(values.dtype)
    return values


@triton.jit
def route_gradient(gradient: Images, mask: Images | None, out: Images, pool: tl.constexpr) -> None:
    """Write a tile of the gradient of the sums."""
    filter_tiles = tl.cdiv(out.shape[1], ROUTED_FILTERS)
    numbers = tl.program_id(0) // filter_tiles * ROUTED_PIXELS + tl.arange(0, ROUTED_PIXELS)
    filters = tl.program_id(0) % filter_tiles * ROUTED_FILTERS + tl.arange(0, ROUTED_FILTERS)
    pixel, filter = pixel_at(numbers[:, None], out.shape[2], out.shape[3]), filters[None, :]
    store(out, pixel, Tap(filter), load_gradient_of_sums(gradient, mask, pixel, filter, pool))
