"""`linear_relu`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.ops.backends import runs_kernel
from mlfast.ops.checks import check_floating, check_same_dtype, check_shape, check_tensors
from mlfast.ops.precision import autocast_obstacle, is_autocast
from mlfast.ops.registry import kernel_op, public_op


def _linear_cpu(left: Tensor, right: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    from mlfast.kernels.cpu.linear import linear

    return linear(left, right, bias, relu)


def _linear_fake(left: Tensor, right: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, _, relu = inputs
    ctx.save_for_backward(left, right, output if relu else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    left, right, activation = ctx.saved_tensors
    if activation is not None:
        gradient = torch.ops.aten.threshold_backward(gradient, activation, 0)
    for_left, for_right, for_bias, _ = ctx.needs_input_grad
    return (
        _linear(gradient, right.T, None, False) if for_left else None,
        _linear(gradient.T, left, None, False).T if for_right else None,  # in the weight's layout
        gradient.sum(0) if for_bias else None,
        None,
    )


_linear = kernel_op(
    "_linear",
    "(Tensor left, Tensor right, Tensor? bias, bool relu) -> Tensor",
    cpu=_linear_cpu,
    fake=_linear_fake,
    setup_context=_setup_context,
    backward=_backward,
)


@functools.cache
def _has_slow_blas() -> bool:
    """MKL runs at the machine's peak on Intel's processors, and at half of it on AMD's."""
    from mlfast.kernels.cpu.target import CPU_NAME

    return torch.backends.mkl.is_available() and CPU_NAME.startswith("znver")


def _kernel_wins(input: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():  # Inductor fuses the ReLU and chooses among its own products
        return False
    rows = input.numel() // weight.shape[1]
    return min(rows, *weight.shape) >= 32 and rows * weight.numel() >= 1 << 23 and _has_slow_blas()


@public_op("(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear_relu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `relu(linear(input, weight, bias))`, with the arguments of `F.linear`.

    Examples
    --------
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

    is_matrix = weight.ndim == 2 and weight.numel() > 0
    obstacle = autocast_obstacle(input) if is_matrix else "the weight is not a matrix"
    wins = is_matrix and _kernel_wins(input, weight)
    if not runs_kernel("linear_relu", input, weight, bias, wins=wins, obstacle=obstacle):
        return F.linear(input, weight, bias).relu_()
    out = _linear(input.reshape(-1, weight.shape[1]), weight.T, bias, True)
    return out.view(*input.shape[:-1], weight.shape[0])
