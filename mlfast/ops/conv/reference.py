"""A convolution and its gradients in plain torch: the specification."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.kernels.convolution import Pair
from mlfast.kernels.epilogue import Pool
from mlfast.ops.conv.arguments import Options
from mlfast.ops.dispatch.internals import is_transformed

POOLINGS: dict[tuple[Pool, int], Callable[..., Tensor]] = {
    (Pool.MAX, 1): F.max_pool1d,
    (Pool.MAX, 2): F.max_pool2d,
    (Pool.AVERAGE, 1): F.avg_pool1d,
    (Pool.AVERAGE, 2): F.avg_pool2d,
}


def with_extra_padding(input: Tensor, options: Options) -> Tensor:
    """Write out the padding that "same" puts on one side only."""
    rows, columns = options.geometry.extra
    if options.geometry.is_transposed or rows == columns == 0:
        return input
    return F.pad(input, (0, columns, 0, rows)[: 2 * options.axes])


def pooled(activation: Tensor, options: Options) -> Tensor:
    """Apply the options' pooling."""
    if options.pool == Pool.NONE:
        return activation
    return POOLINGS[options.pool, options.axes](activation, options.pool_size[-options.axes :])


def reference(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Tensor:
    """What every convolution op computes."""
    stride, padding, dilation, is_transposed, extra, groups = options.geometry
    input = with_extra_padding(input, options)
    if is_transposed:
        sums = F.conv_transpose2d(input, weight, bias, stride, padding, extra, groups, dilation)
    elif options.axes == 2:
        sums = F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    else:
        sums = F.conv1d(input, weight, bias, stride[1], padding[1], dilation[1], groups)
    if residual is not None:
        fits = residual.dtype == sums.dtype and not is_transformed()
        sums = sums.add_(residual) if fits else sums + residual
    return pooled(sums.relu_(), options) if options.relu else sums


def gradient_of_sums(gradient: Tensor, mask: Tensor, pool: int, size: Pair) -> Tensor:
    """Pass `gradient` back through the pooling and the ReLU that a kernel's mask stands for."""
    if len(mask) == 0:
        return gradient
    codes = mask.permute(0, 3, 1, 2)
    if pool == Pool.NONE:
        return torch.where(codes != 0, gradient, 0)
    bits = 1 << torch.arange(4, dtype=torch.uint8, device=mask.device).view(2, 2)
    passes = codes[:, :, :, None, :, None] & bits[:, None] != 0
    share = gradient / 4 if pool == Pool.AVERAGE else gradient
    windows = torch.where(passes, share[:, :, :, None, :, None], 0)
    covered = windows.reshape(*gradient.shape[:2], size[0] // 2 * 2, size[1] // 2 * 2)
    return F.pad(covered, (0, size[1] % 2, 0, size[0] % 2))
