"""The passes of a fused convolution, on torch's (image, channel, row, column) tensors.

A mask is (image, row, column, channel), and has no images if none is kept.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.epilogue import RELU, Epilogue, Pool
from mlfast.kernels.gpu.constants import constants
from mlfast.kernels.gpu.conv import activation
from mlfast.kernels.gpu.conv.forward import convolve_tile
from mlfast.kernels.gpu.conv.images import ALIGNED_CHANNELS, Images, as_images
from mlfast.kernels.gpu.conv.patches import Layer, Tile
from mlfast.kernels.gpu.conv.weight_gradient import Shares, Sums, add_shares, gradient_share
from mlfast.kernels.sizes import ceil_div

_LINE = 128  # bytes: a cache line, and the widest row that tensor cores read without conflicts
_PROGRAMS = 256  # of the weight's gradient: about as many as an H100 runs at once
_FEWEST_STEPS = 4  # in a share, or writing its result would cost more than computing it
_LONGEST_SUM = 4096  # pixels in a share, which bounds its rounding error


class Plan(NamedTuple):
    """How a layer is computed."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    size: tuple[int, int]  # of the convolution, before pooling
    epilogue: Epilogue  # with `IDENTITY` or `RELU`, and any residual before it
    allow_tf32: bool  # only ever for float32

    def layer(self, weight: Tensor, direction: int = 1) -> Layer:
        filters, channels, rows, columns = weight.shape
        return Layer(
            channels,
            filters,
            rows * columns * channels,
            columns,
            *self.stride,
            *self.padding,
            direction,
            self.epilogue.activation == RELU,
            self.epilogue.pool,
            self.allow_tf32,
        )


def _has_tensor_cores(layer: Layer, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 or layer.allow_tf32


def _filter_tile(layer: Layer) -> int:
    """Unaligned filters take a pointer each, and 64 of those would overflow the registers."""
    return 64 if layer.filters > 32 and layer.filters % ALIGNED_CHANNELS == 0 else 32


def forward_tile(layer: Layer, dtype: torch.dtype) -> Tile:
    """128 pixels give each thread whole pooling windows. 16 taps are the fewest in a product."""
    filters = _filter_tile(layer)
    if not _has_tensor_cores(layer, dtype) or layer.filters % ALIGNED_CHANNELS:
        return Tile(128, 16, filters, warps=8)  # 4 would run out of registers
    if layer.channels % ALIGNED_CHANNELS:  # each element needs a pointer of its own
        return Tile(128, 16, filters)
    return Tile(128, _LINE // dtype.itemsize, filters)


def gradient_tile(layer: Layer, dtype: torch.dtype) -> Tile:
    """As `forward_tile`, but this sum runs over the pixels. 32 taps hold a 3 x 3 filter of RGB."""
    filters = _filter_tile(layer)
    if not _has_tensor_cores(layer, dtype):
        return Tile(16, 32, filters)
    if layer.channels % ALIGNED_CHANNELS or layer.filters % ALIGNED_CHANNELS:
        return Tile(32, 32, filters)
    # TF32 operands must be transposed on their way, which copies in flight do 4 bytes at a time.
    return Tile(_LINE // dtype.itemsize, 128, filters, stages=1 if layer.allow_tf32 else 3)


def _operand(tensor: Tensor) -> Images:
    """An operand is read many times, which pays for a copy that can be read 16 bytes at a time."""
    if tensor.shape[1] % ALIGNED_CHANNELS == 0:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return as_images(tensor)


def _per_channel(vector: Tensor) -> Images:
    return as_images(vector[None, :, None, None])


def _mask(mask: Tensor, plan: Plan) -> Images | None:
    is_used = len(mask) > 0 and plan.epilogue.activation == RELU
    return as_images(mask.permute(0, 3, 1, 2)) if is_used else None


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Images | None,
    residual: Images | None,
    layer: Layer,
    out: Tensor,
    mask: Images | None,
) -> None:
    tile = forward_tile(layer, out.dtype)
    window = activation.WINDOW.value if layer.pool != Pool.NONE else 1
    pixels = out.numel() // layer.filters * window
    programs = ceil_div(pixels, tile.pixels) * ceil_div(layer.filters, tile.filters)
    convolve_tile[(programs,)](
        _operand(input),
        _operand(weight),
        bias,
        residual,
        as_images(out),
        mask,
        constants(layer),
        constants(tile),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    plan: Plan,
    out: Tensor,
    mask: Tensor,
) -> None:
    """Fill `out` and `mask`."""
    _convolve(
        input,
        weight,
        None if bias is None else _per_channel(bias),
        None if residual is None else as_images(residual),
        plan.layer(weight),
        out,
        _mask(mask, plan),
    )


def gradient_of_sums(gradient: Tensor, mask: Tensor, plan: Plan, out: Tensor) -> None:
    """Fill `out` by passing `gradient` back through the plan's epilogue."""
    filters = out.shape[1]
    pixel_tiles = ceil_div(out.numel() // filters, activation.ROUTED_PIXELS.value)
    programs = pixel_tiles * ceil_div(filters, activation.ROUTED_FILTERS.value)
    activation.route_gradient[(programs,)](
        as_images(gradient), _mask(mask, plan), as_images(out), plan.epilogue.pool
    )


def input_gradient(d_sums: Tensor, weight: Tensor, plan: Plan, out: Tensor) -> None:
    """Fill `out` by convolving the gradient of the sums with the mirrored weight. For stride 1."""
    weight, (top, left) = weight.transpose(0, 1), plan.padding
    layer = plan._replace(padding=(-top, -left), epilogue=Epilogue()).layer(weight, direction=-1)
    _convolve(d_sums, weight, None, None, layer, out, None)


def _steps_in_share(all_steps: int, tiles: int, pixels_in_step: int) -> int:
    """So many that the programs fill the device a whole number of times."""
    in_one_round = ceil_div(all_steps * tiles, _PROGRAMS)
    rounds = ceil_div(in_one_round * pixels_in_step, _LONGEST_SUM)
    return max(ceil_div(in_one_round, rounds), _FEWEST_STEPS)


def parameter_gradients(
    gradient: Tensor, mask: Tensor, input: Tensor, plan: Plan, weight_out: Tensor, bias_out: Tensor
) -> None:
    """Fill `weight_out` and `bias_out`."""
    layer, (rows, columns) = plan.layer(weight_out), plan.size
    tile = gradient_tile(layer, input.dtype)
    tap_tiles = ceil_div(layer.taps, tile.taps) + 1  # the last is the bias's
    filter_tiles = ceil_div(layer.filters, tile.filters)
    all_steps = len(input) * ceil_div(rows * columns, tile.pixels)
    steps = _steps_in_share(all_steps, tap_tiles * filter_tiles, min(rows * columns, tile.pixels))
    count = ceil_div(all_steps, steps)
    results = input.new_empty(count, layer.taps + 1, layer.filters, dtype=torch.float32)
    shares = Shares(results, count, steps, all_steps)

    is_reread = layer.channels % ALIGNED_CHANNELS == 0  # by each of many tiles
    source = _operand(gradient) if is_reread else as_images(gradient)
    sums = Sums(source, _mask(mask, plan), rows, columns)
    gradient_share[count * tap_tiles, filter_tiles](
        _operand(input),
        sums,
        shares,
        constants(layer),
        constants(tile),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    add_shares[layer.taps + 1, filter_tiles](
        shares, as_images(weight_out), _per_channel(bias_out), constants(layer), constants(tile)
    )
