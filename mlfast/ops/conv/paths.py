"""A checked convolution's reference, and the choice between that and the kernels."""

import torch.nn.functional as F
from torch import Tensor

from mlfast.ops.backends import is_transformed, runs_kernel
from mlfast.ops.conv.arguments import Options
from mlfast.ops.conv.cost import kernel_wins, suits_winograd
from mlfast.ops.conv.fused import fused_convolution
from mlfast.ops.precision import autocast_obstacle
from mlfast.ops.registry import needs_gradient


def obstacle(input: Tensor, options: Options) -> str | None:
    """Why our kernels cannot serve this call, if they cannot."""
    if options.groups != 1 or options.dilation != (1, 1):
        return "it has groups or dilation"
    return autocast_obstacle(input)


def pool(activation: Tensor, options: Options) -> Tensor:
    """Apply the options' pooling, in plain torch."""
    if options.pool is None:
        return activation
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


def convolve(
    op: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    options: Options,
) -> Tensor:
    """Run a convolution whose arguments have been checked."""
    if options.extra_padding != (0, 0):
        input = F.pad(input, (0, options.extra_padding[1], 0, options.extra_padding[0]))
    tensors = input, weight, bias, residual
    is_training = needs_gradient(*tensors)
    wins = kernel_wins(input, weight, options, is_training=is_training)
    if not runs_kernel(op, *tensors, wins=wins, obstacle=obstacle(input, options)):
        return reference(*tensors, options)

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
        is_training and options.relu,
    )
    out = pool(out, options) if activation == "relu" else out
    return out if is_batched else out[0]
