"""`conv2d_relu`: its reference, and the choice between that and the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.ops.backends import runs_kernel
from mlfast.ops.conv.arguments import IntOrPair, Options, check_arguments
from mlfast.ops.conv.fused import fused_conv2d_relu
from mlfast.ops.precision import is_autocast
from mlfast.ops.registry import needs_gradient, public_op

_FEW_CHANNELS = 4  # up to here, Winograd's transforms cost more than they save


def _pool(activation: Tensor, options: Options) -> Tensor:
    if options.pool is None:
        return activation
    return (F.max_pool2d if options.pool == "max" else F.avg_pool2d)(activation, options.pool_size)


def _reference(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Tensor:
    sums = F.conv2d(
        input, weight, bias, options.stride, options.padding, options.dilation, options.groups
    )
    return _pool((sums if residual is None else sums + residual).relu_(), options)


def _suits_winograd(weight: Tensor, options: Options) -> bool:
    return (
        weight.shape[2:] == (3, 3) and options.stride == (1, 1) and weight.shape[1] > _FEW_CHANNELS
    )


def _kernel_wins(input: Tensor, weight: Tensor, options: Options) -> bool:
    return _suits_winograd(weight, options) or weight.shape[1] <= _FEW_CHANNELS


def _obstacle(input: Tensor, options: Options) -> str | None:
    if options.groups != 1 or options.dilation != (1, 1):
        return "it has groups or dilation"
    if is_autocast(input) and input.dtype != torch.float64:
        return "autocast asks for half precision"
    return None


@public_op(
    "(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    "int[2] dilation=1, int groups=1, *, Tensor? residual=None, str? pool=None, "
    "int[2] pool_size=2) -> Tensor"
)
def conv2d_relu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    pool: str | None = None,
    pool_size: IntOrPair = 2,
) -> Tensor:
    """Compute `pool(relu(conv2d(input, weight, bias, ...) + residual))`.

    Parameters
    ----------
    input, weight, bias, stride, padding, dilation, groups
        As in `torch.nn.functional.conv2d`.
    residual : Tensor, optional
        Added before the ReLU. It has the convolution's shape.
    pool : {"max", "avg"}, optional
        Pooling over windows that do not overlap. Leftover rows and columns are dropped.
    pool_size : int or pair of int

    Returns
    -------
    Tensor
        In the memory format that `conv2d` would give.

    Examples
    --------
    >>> images, weight = torch.randn(8, 16, 28, 28), torch.randn(32, 16, 3, 3)
    >>> conv2d_relu(images, weight, padding=1, pool="max").shape
    torch.Size([8, 32, 14, 14])
    """
    options = check_arguments(
        input, weight, bias, stride, padding, dilation, groups, residual, pool, pool_size
    )
    if options.extra_padding != (0, 0):
        input = F.pad(input, (0, options.extra_padding[1], 0, options.extra_padding[0]))
    tensors = input, weight, bias, residual
    wins, obstacle = _kernel_wins(input, weight, options), _obstacle(input, options)
    if not runs_kernel("conv2d_relu", *tensors, wins=wins, obstacle=obstacle):
        return _reference(*tensors, options)

    is_batched, fuses_pool = input.ndim == 4, options.pool_size == (2, 2)
    out, _ = fused_conv2d_relu(
        input if is_batched else input[None],
        weight,
        bias,
        residual if is_batched or residual is None else residual[None],
        options.stride,
        options.padding,
        options.pool if fuses_pool else None,
        _suits_winograd(weight, options),
        needs_gradient(*tensors),
    )
    out = out if fuses_pool else _pool(out, options)
    return out if is_batched else out[0]
