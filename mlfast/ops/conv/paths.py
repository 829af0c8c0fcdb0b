"""A checked convolution's reference, and the choice between that and the kernels."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.ops.backends import is_exporting, is_transformed, on_gpu, runs_kernel
from mlfast.ops.conv.arguments import Options
from mlfast.ops.conv.cost import kernel_wins, suits_winograd
from mlfast.ops.conv.cudnn import Tensors, triton_wins
from mlfast.ops.conv.fused import fused_convolution
from mlfast.ops.conv.shortcut import remember
from mlfast.ops.precision import autocast_dtype, autocast_obstacle, is_autocast
from mlfast.ops.registry import needs_gradient

_MOST_PIXELS = 1 << 30  # the Triton kernels number them in 32 bits; offsets have 64


def _geometry_obstacle(options: Options) -> str | None:
    is_plain = options.groups == 1 and options.dilation == (1, 1)
    return None if is_plain else "it has groups or dilation"


def obstacle(input: Tensor, options: Options) -> str | None:
    """Why the CPU kernels cannot serve this call, if they cannot."""
    return _geometry_obstacle(options) or autocast_obstacle(input)


def pool(activation: Tensor, options: Options) -> Tensor:
    """Apply the options' pooling, in plain torch."""
    if options.pool is None:
        return activation
    is_signal = options.pool_size[0] == 1 and options.size[0] == 1 and activation.is_contiguous()
    if options.pool == "max" and is_signal:  # for which torch has a much faster kernel
        return F.max_pool1d(activation.squeeze(-2), options.pool_size[1]).unsqueeze(-2)
    return (F.max_pool2d if options.pool == "max" else F.avg_pool2d)(activation, options.pool_size)


def fused_activation(options: Options) -> str:
    """As much of what follows the convolution as the kernels can do."""
    if options.pool is not None and options.pool_size == (2, 2):
        return options.pool
    return "relu" if options.relu else "none"


def activate(sums: Tensor, residual: Tensor | None, options: Options) -> Tensor:
    """Apply all that follows the convolution, in plain torch. May overwrite `sums`."""
    if residual is not None:
        fits = isinstance(residual, Tensor) and (residual.shape, residual.dtype) == (
            sums.shape,
            sums.dtype,
        )
        sums = sums.add_(residual) if fits and not is_transformed() else sums + residual
    return pool(sums.relu_(), options) if options.relu else sums


def reference(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Tensor:
    """The specification."""
    sums = F.conv2d(
        input, weight, bias, options.stride, options.padding, options.dilation, options.groups
    )
    return activate(sums, residual, options)


def _with_kernels(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Tensor:
    is_batched, activation = input.ndim == 4, fused_activation(options)
    out, _ = fused_convolution(
        input if is_batched else input[None],
        weight,
        bias,
        residual if is_batched or residual is None else residual[None],
        options.stride,
        options.padding,
        activation,
        suits_winograd(weight, options),
        options.relu and needs_gradient(input, weight, bias, residual),
    )
    out = pool(out, options) if activation == "relu" else out
    return out if is_batched else out[0]


def _with_triton(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Tensor:
    if is_autocast(input):
        dtype = autocast_dtype(input)
        input, weight = input.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    return _with_kernels(input, weight, bias, residual, options)


def _triton_obstacle(input: Tensor, residual: Tensor | None, options: Options) -> str | None:
    if residual is not None and residual.dtype != autocast_dtype(input):
        return "the residual's dtype is not the convolution's"
    images = input.shape[0] if input.ndim == 4 else 1
    for rows, columns in (input.shape[-2:], options.size):
        if images * rows * columns > _MOST_PIXELS:
            return "it has too many pixels"
    return _geometry_obstacle(options)


def _convolve_on_gpu(op: str, tensors: Tensors, options: Options) -> Tensor:
    uses_triton = runs_kernel(
        op,
        *tensors,
        wins=lambda: triton_wins(_with_triton, reference, tensors, options),
        obstacle=_triton_obstacle(tensors[0], tensors[3], options),
        gpu="triton",
        gpu_dtypes=(torch.float32, torch.float16, torch.bfloat16),
    )
    return (_with_triton if uses_triton else reference)(*tensors, options)


def convolve(
    op: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    options: Options,
    key: Hashable = None,
) -> Tensor:
    """Run a convolution whose arguments have been checked. `key` is its `signature`."""
    if options.extra_padding != (0, 0):
        input = F.pad(input, (0, options.extra_padding[1], 0, options.extra_padding[0]))
    tensors = input, weight, bias, residual
    if on_gpu(input) and not is_exporting():  # a choice by size would fix the exported sizes
        return _convolve_on_gpu(op, tensors, options)
    wins = not is_exporting() and kernel_wins(
        input, weight, options, is_training=needs_gradient(*tensors)
    )
    if not wins and options.extra_padding == (0, 0):
        remember(key, options)
    uses_kernels = runs_kernel(op, *tensors, wins=wins, obstacle=obstacle(input, options))
    return (_with_kernels if uses_kernels else reference)(*tensors, options)
