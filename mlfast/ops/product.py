"""A matrix product with a shift before it and a bias and ReLU after it, for other ops to use."""

from typing import Any

import torch
from torch import Tensor

from mlfast.ops.backends import runs_kernel
from mlfast.ops.precision import autocast_obstacle
from mlfast.ops.registry import kernel_op

_FEWEST_PRODUCTS = 1 << 22  # below, torch is done before the kernel has started
_THINNEST = 6  # a side of a product that can fill a tile
_SHORT_ROW = 16
_NARROW = 64  # columns, with which a pass to shift the rows costs as much as the product


def _product_cpu(*arguments: Any) -> Tensor:
    from mlfast.kernels.cpu.product import product

    return product(*arguments)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, origin, _, relu = inputs
    ctx.save_for_backward(left, right, origin, output if relu else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    left, right, origin, output = ctx.saved_tensors
    for_left, for_right, for_origin, for_bias, _ = ctx.needs_input_grad
    if output is not None:
        gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
    d_left = product(gradient, right.T) if for_left or for_origin else None
    d_right = None
    if for_right:
        rows = left if origin is None else left - origin
        # In the layout of `right`, or autograd would copy it.
        d_right = product(gradient.T, rows).T if right.stride(0) == 1 else product(rows.T, gradient)
    d_origin = -d_left.sum(0) if for_origin and d_left is not None else None
    return d_left, d_right, d_origin, gradient.sum(0) if for_bias else None, None


fused_product = kernel_op(
    "_product",
    "(Tensor left, Tensor right, Tensor? origin, Tensor? bias, bool relu) -> Tensor",
    cpu=_product_cpu,
    fake=lambda left, right, *_: left.new_empty(left.shape[0], right.shape[1]),
    setup_context=_setup_context,
    backward=_backward,
)


def kernel_wins(rows: int, depth: int, columns: int, is_shifted: bool = False) -> bool:
    """Elsewhere torch's product is already near the processor's peak."""
    if rows * depth * (columns + _THINNEST) < _FEWEST_PRODUCTS or min(rows, depth) < _THINNEST:
        return False
    from mlfast.kernels.cpu.target import OUTRUNS_BLAS

    return (is_shifted and columns <= _NARROW) or (OUTRUNS_BLAS and columns >= _THINNEST)


def product(left: Tensor, right: Tensor, origin: Tensor | None = None) -> Tensor:
    """`(left - origin) @ right`, for matrices of one dtype, by whichever is faster."""
    (rows, depth), columns = left.shape, right.shape[1]
    wins = left.is_cpu and kernel_wins(rows, depth, columns, is_shifted=origin is not None)
    if runs_kernel("product", left, right, origin, wins=wins, obstacle=autocast_obstacle(left)):
        return fused_product(left, right, origin, None, False)
    left = left if origin is None else left - origin
    # A result with short rows is slow in torch.
    return (right.T @ left.T).T if columns <= _SHORT_ROW else left @ right
