"""`linear_relu`."""

import math

import torch.nn.functional as F
from torch import Tensor

from mlfast.ops.backends import runs_kernel
from mlfast.ops.checks import check_floating, check_same_dtype, check_shape, check_tensors
from mlfast.ops.precision import autocast_obstacle, is_autocast
from mlfast.ops.product import fused_product, kernel_wins
from mlfast.ops.registry import public_op


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.linear` of checked arguments, and perhaps ReLU."""
    *batch, depth = input.shape
    rows, outputs = math.prod(batch), weight.shape[:-1]
    wins = input.is_cpu and kernel_wins(rows, depth, math.prod(outputs))
    obstacle = autocast_obstacle(input) if weight.ndim == 2 else "the weight is a vector"
    if not runs_kernel("linear", input, weight, bias, wins=wins, obstacle=obstacle):
        out = F.linear(input, weight, bias)
        return out.relu_() if relu else out
    if input.ndim == 2:
        return fused_product(input, weight.T, None, bias, relu)
    return fused_product(input.reshape(rows, depth), weight.T, None, bias, relu).view(
        *batch, *outputs
    )


@public_op("(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear_relu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `relu(linear(input, weight, bias))`, with the arguments of `F.linear`.

    Examples
    --------
    >>> import torch
    >>> linear_relu(torch.tensor([1.0, -1.0]), torch.eye(2))
    tensor([1., 0.])
    """
    check_tensors(input=input, weight=weight, bias=bias, optional=("bias",))
    check_floating("input", input)
    if not is_autocast(input):
        check_same_dtype("input", input, weight=weight, bias=bias)
    if weight.ndim not in (1, 2):
        raise ValueError(f"weight must be (out_features, in_features), got {tuple(weight.shape)}")
    if input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"input must be (..., {weight.shape[-1]}) to match weight, got {tuple(input.shape)}"
        )
    check_shape("bias", bias, weight.shape[:-1])

    return linear(input, weight, bias, relu=True)
