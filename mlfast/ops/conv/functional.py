"""The public convolutions."""

from torch import Tensor

from mlfast.ops.checks import check_shape, check_tensors
from mlfast.ops.conv.arguments import IntOrPair, check_convolution, one_integer, with_activation
from mlfast.ops.conv.paths import convolve, reference
from mlfast.ops.conv.shortcut import recall, signature
from mlfast.ops.registry import public_op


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
    key = signature(input, weight, bias, stride, padding, dilation, groups)
    if options := recall(key):
        return reference(input, weight, bias, None, options)
    options = check_convolution(input, weight, bias, stride, padding, dilation, groups)
    return convolve("conv2d", input, weight, bias, None, options, key)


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
    arguments = input, weight, bias, stride, padding, dilation, groups
    key = signature(*arguments, pool, pool_size) if residual is None else None
    if options := recall(key):
        return reference(input, weight, bias, None, options)
    options = check_convolution(*arguments)
    options = with_activation(options, input, weight, residual, pool, pool_size)
    return convolve("conv2d_relu", input, weight, bias, residual, options, key)


def _as_image(signal: Tensor) -> Tensor:
    """As in torch, a signal is an image of one row, and comes out contiguous."""
    return signal.contiguous().unsqueeze(-2)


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
    arguments = stride, padding, dilation, groups, pool, pool_size
    key = signature(input, weight, bias, *arguments, "1d") if residual is None else None
    if options := recall(key):
        return reference(_as_image(input), _as_image(weight), bias, None, options).squeeze(-2)
    check_tensors(input=input, weight=weight, residual=residual, optional=("residual",))
    if input.ndim not in (2, 3):
        raise ValueError(f"input must be ([batch,] channels, length), got {tuple(input.shape)}")
    if weight.ndim != 3:
        raise ValueError(f"weight must be (out, in / groups, length), got {tuple(weight.shape)}")
    input, weight = _as_image(input), _as_image(weight)
    options = check_convolution(
        input,
        weight,
        bias,
        (1, one_integer("stride", stride)),
        padding if isinstance(padding, str) else (0, one_integer("padding", padding)),
        (1, one_integer("dilation", dilation)),
        groups,
    )
    if residual is not None:
        check_shape("residual", residual, (*input.shape[:-3], weight.shape[0], options.size[1]))
        residual = residual.unsqueeze(-2)
    window = (1, one_integer("pool_size", pool_size))
    options = with_activation(options, input, weight, residual, pool, window)
    return convolve("conv1d_relu", input, weight, bias, residual, options, key).squeeze(-2)
