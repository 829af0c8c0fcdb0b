"""Predicts whether the CPU kernels or torch will be faster on a shape.

Costs count multiply-adds at the machine's peak rate. They were fitted to timings of 260 random
shapes on two AVX2 cores, and are the same for a layer's forward pass and, tripled, for training.
"""

from torch import Tensor

from mlfast.kernels.sizes import ceil_div, round_up
from mlfast.ops.conv.arguments import Options

# By the kernel's side: with fewer input channels, Winograd's transforms cost more than they save.
_WINOGRAD_FROM = {3: 8, 5: 24}
_WINOGRAD_SPAN = 6
_PANEL = 16

_OUR_CALL = 14e6  # more than torch's
_PER_TILE_AND_CHANNEL = 750
_PER_FILTER = 1200  # one input channel of one filter
_OUR_OUTPUT = 15
_TORCH_WEIGHT, _TORCH_WEIGHT_IN_TRAINING = 16, 45
_TORCH_OUTPUT = 13
_TORCH_POOL = 20  # per member of a window
_TORCH_PLANAR_POOL = 230  # outside channels-last, its pooling is not vectorised
_ALWAYS_FRESH = 32 << 20  # bytes: the C library maps such a block anew for each call
_TORCH_PAGE_FAULTS = 100  # per output; ours get huge pages
_MARGIN = 1.1  # in doubt, torch


def suits_winograd(weight: Tensor, options: Options) -> bool:
    """Whether Winograd's method is the better of our two."""
    _, channels, rows, columns = weight.shape
    return options.stride == (1, 1) and any(
        rows == columns == side and channels >= fewest for side, fewest in _WINOGRAD_FROM.items()
    )


def kernel_wins(
    input: Tensor,
    weight: Tensor,
    options: Options,
    *,
    is_training: bool = False,
    is_prepared: bool = False,
) -> bool:
    """Whether our kernels beat torch. `is_prepared` says that neither has to pack the weight."""
    (filters, channels, side, kernel_columns), (rows, columns) = weight.shape, options.size
    images = input.shape[0] if input.ndim == 4 else 1
    outputs, taps = images * rows * columns, side * kernel_columns * channels
    if input.element_size() == 8:  # torch has no fast float64 convolution
        return taps > channels and rows > 1 and outputs * taps * filters > _OUR_CALL / 4

    padded_filters = round_up(filters, _PANEL)
    if suits_winograd(weight, options):
        tile = _WINOGRAD_SPAN - side + 1
        tiles = images * ceil_div(rows, tile) * ceil_div(columns, tile)
        ours = tiles * _WINOGRAD_SPAN**2 * channels * padded_filters * 1.15
        ours += tiles * (channels + padded_filters) * _PER_TILE_AND_CHANNEL
        ours += 0 if is_prepared else channels * padded_filters * _PER_FILTER
    elif channels < max(_WINOGRAD_FROM.values()) and rows > 1:
        ours = outputs * padded_filters * (taps + _OUR_OUTPUT) * round_up(columns, 4) / columns
    else:
        return False

    per_output = taps + _TORCH_OUTPUT
    if outputs * filters * input.element_size() >= _ALWAYS_FRESH:
        per_output += _TORCH_PAGE_FAULTS
    if options.pool is not None and options.pool_size == (2, 2):
        is_planar = input.stride(-3) != 1 and weight.stride(1) != 1 and not is_prepared
        per_output += _TORCH_PLANAR_POOL if is_planar else _TORCH_POOL
    per_weight = 0 if is_prepared else _TORCH_WEIGHT_IN_TRAINING if is_training else _TORCH_WEIGHT
    return (ours + _OUR_CALL) * _MARGIN < filters * (outputs * per_output + taps * per_weight)
