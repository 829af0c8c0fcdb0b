"""Predicts whether the CPU kernels or torch will be faster on a shape.

Costs are nanoseconds on two cores. They were fitted to 1,500 random layers, half with AVX-512 and
half with AVX2, with a wrong choice of the kernels counting four times as much as a missed gain.
"""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.sizes import ceil_div, round_up
from mlfast.ops.conv.arguments import Options
from mlfast.ops.registry import needs_gradient

# By the kernel's side: with fewer input channels, Winograd's transforms cost more than they save.
_WINOGRAD_FROM = {3: 8, 5: 24}
_WINOGRAD_SPAN = 6
_FEWEST_IN_FLOAT64 = 1 << 21  # multiply-adds
_ALWAYS_FRESH = 8 << 20  # values: the C library maps such a block anew for each call
_MARGIN = 1.2  # in doubt, torch


class _Layer(NamedTuple):
    """What the costs depend on."""

    channels: int
    filters: int
    kernel: tuple[int, int]
    images: int
    pixels: int  # of all outputs, before pooling
    values: int  # read and written
    passes: int  # forward, then the weight's gradient, then the input's
    is_planar: bool
    packs_weight: bool
    lanes: int


def suits_winograd(weight: Tensor, options: Options) -> bool:
    """Whether Winograd's method is the better of our two."""
    _, channels, rows, columns = weight.shape
    return options.stride == (1, 1) and any(
        rows == columns == side and channels >= fewest for side, fewest in _WINOGRAD_FROM.items()
    )


def _winograd(layer: _Layer, options: Options) -> float:
    channels, filters = layer.channels, round_up(layer.filters, 2 * layer.lanes)
    side, (rows, columns) = _WINOGRAD_SPAN - layer.kernel[0] + 1, options.size
    products = 0.06 * _WINOGRAD_SPAN**2 * channels * filters / layer.lanes
    transforms = 140 + 7.3 * (round_up(channels, layer.lanes) + filters) / layer.lanes
    tiles = layer.images * ceil_div(rows, side) * ceil_div(columns, side)
    weight = 9 * channels * filters if layer.packs_weight else 0
    return layer.passes * (tiles * (products + transforms) + weight)


def _direct(layer: _Layer, options: Options) -> float:
    (height, width), lanes, columns = layer.kernel, layer.lanes, options.size[1]
    run, filters = width * layer.channels, round_up(layer.filters, 2 * lanes)
    per_pixel = (
        layer.passes * 0.06 * height * run * filters / lanes * round_up(columns, 4) / columns
    )
    if layer.passes == 3 and options.stride == (1, 1):  # the input gradient fills panels poorly
        per_pixel += 0.045 * height * ceil_div(layer.filters, lanes) * round_up(run, 2 * lanes)
    elif layer.passes == 3:  # it is torch's, after the mask has been unpacked
        per_pixel += 6.8 * layer.filters
    return layer.pixels * per_pixel


def _ours(layer: _Layer, options: Options, is_winograd: bool) -> float:
    call = 62e3 if layer.passes == 1 else 154e3
    copies = layer.passes * layer.values * (0.33 if layer.is_planar else 0.25)
    return call + copies + (_winograd if is_winograd else _direct)(layer, options)


def _torchs(layer: _Layer, options: Options) -> float:
    taps, outputs = layer.kernel[0] * layer.kernel[1], layer.pixels * layer.filters
    call = 24e3 if layer.passes == 1 else 110e3
    per_pass = 0.069 * layer.pixels * ceil_div(layer.filters, layer.lanes) * taps * layer.channels
    per_pass += layer.values * (0.3 if layer.is_planar else 0.088)
    per_pass += 0.24 * taps * layer.channels * layer.filters if layer.packs_weight else 0
    per_output = 0.5 * layer.passes if outputs >= _ALWAYS_FRESH else 0  # ours get huge pages
    if options.pool is not None and options.pool_size == (2, 2):
        per_output += 0.64 * layer.passes + (1.5 if layer.is_planar else 0)
    if layer.passes == 3:
        per_output += 0.092 * taps * (-layer.channels % layer.lanes) / layer.lanes
    return call + layer.passes * per_pass + outputs * per_output


def kernel_wins(
    input: Tensor,
    weight: Tensor,
    options: Options,
    *,
    is_training: bool = False,
    is_prepared: bool = False,
) -> bool:
    """Whether our kernels beat torch. `is_prepared` says that neither has to pack the weight."""
    (filters, channels, height, width), (rows, columns) = weight.shape, options.size
    images, is_winograd = input.shape[0] if input.ndim == 4 else 1, suits_winograd(weight, options)
    pixels = images * rows * columns
    if input.element_size() == 8:  # torch has no fast float64 convolution
        return height * width > 1 and rows > 1 and pixels * weight.numel() > _FEWEST_IN_FLOAT64
    if not is_winograd and (channels >= max(_WINOGRAD_FROM.values()) or rows == 1):
        return False
    from mlfast.kernels.cpu.target import VECTOR_BITS

    layer = _Layer(
        channels,
        filters,
        (height, width),
        images,
        pixels,
        values=input.numel() + pixels * filters,
        passes=3 if needs_gradient(input) else 2 if is_training else 1,
        is_planar=input.stride(-3) != 1 and weight.stride(1) != 1 and not is_prepared,
        packs_weight=not is_prepared,
        lanes=VECTOR_BITS // 32,
    )
    return _MARGIN * _ours(layer, options, is_winograd) < _torchs(layer, options)
