"""The public convolutions."""

from typing import Any

from torch import Tensor

from mlfast.ops.conv.arguments import IntOrPair, check_convolution, with_relu
from mlfast.ops.conv.paths import plan_convolution
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import public_op


@planned
def _plain(input: Tensor, weight: Tensor, bias: Any, _: None, axes: int, *options: Any) -> Plan:
    checked = check_convolution(axes, input, weight, bias, *options)
    return plan_convolution((input, weight, bias, None), checked)


@planned
def _fused(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    axes: int,
    pool: str | None,
    pool_size: IntOrPair,
    *options: Any,
) -> Plan:
    checked = check_convolution(axes, input, weight, bias, *options)
    checked = with_relu(checked, input, weight, residual, pool, pool_size)
    return plan_convolution((input, weight, bias, residual), checked)


def _schema(axes: int, is_fused: bool) -> str:
    size = f"int[{axes}]"
    fused = f", *, Tensor? residual=None, str? pool=None, {size} pool_size=2" if is_fused else ""
    return (
        f"(Tensor input, Tensor weight, Tensor? bias=None, {size} stride=1, {size} padding=0, "
        f"{size} dilation=1, int groups=1{fused}) -> Tensor"
    )


@public_op(_schema(2, is_fused=False))
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, on our kernels where they are faster."""
    return _plain(input, weight, bias, None, 2, stride, padding, dilation, groups)


@public_op(_schema(2, is_fused=True))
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
    >>> import torch
    >>> images, weight = torch.randn(8, 16, 28, 28), torch.randn(32, 16, 3, 3)
    >>> conv2d_relu(images, weight, padding=1, pool="max").shape
    torch.Size([8, 32, 14, 14])
    """
    options = stride, padding, dilation, groups
    return _fused(input, weight, bias, residual, 2, pool, pool_size, *options)


@public_op(_schema(1, is_fused=False))
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, on our kernels where they are faster."""
    return _plain(input, weight, bias, None, 1, stride, padding, dilation, groups)


@public_op(_schema(1, is_fused=True))
def conv1d_relu(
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
    """`conv2d_relu` in one dimension, with the arguments of `torch.nn.functional.conv1d`.

    Examples
    --------
    >>> import torch
    >>> conv1d_relu(torch.randn(8, 16, 100), torch.randn(32, 16, 5), pool="max").shape
    torch.Size([8, 32, 48])
    """
    options = stride, padding, dilation, groups
    return _fused(input, weight, bias, residual, 1, pool, pool_size, *options)


@public_op(
    "(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    "int[2] output_padding=0, int groups=1, int[2] dilation=1) -> Tensor"
)
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    output_padding: IntOrPair = 0,
    groups: int = 1,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, on our kernels where they are faster."""
    return _plain(input, weight, bias, None, 2, stride, padding, dilation, groups, output_padding)
