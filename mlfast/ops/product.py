"""A matrix product with a shift before it and a bias and ReLU after it, for other ops to use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.ops.dispatch.backends import choose_kernel, has_open_sizes, on_gpu
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp
from mlfast.ops.precision import autocast_obstacle, full_precision

_FEWEST_PRODUCTS = 1 << 22  # below, torch is done before the kernel has started
_FEWEST_SHIFTED = 1 << 17  # torch needs a step and a copy for the shift
_THINNEST = 6  # a side of a product that can fill a tile
_SHORT_ROW = 16
_NARROW = 64  # columns, with which a pass to shift the rows costs as much as the product


def _plan_product(*arguments: Any) -> Plan:
    from mlfast.kernels.cpu.product import product
    from mlfast.kernels.cpu.recording import Recording

    return Recording(product, *arguments)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, origin, _, relu = inputs
    ctx.save_for_backward(left, right, origin, output if relu else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    left, right, origin, output = ctx.saved_tensors
    for_left, for_right, for_origin, for_bias = ctx.needs_input_grad[:4]
    if output is not None:
        gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
    with full_precision(left):
        d_left, d_right = product(gradient, right.T) if for_left or for_origin else None, None
        if for_right:
            rows = left if origin is None else left - origin
            is_transposed = right.stride(0) == 1  # autograd would copy a gradient that is not
            d_right = product(gradient.T, rows).T if is_transposed else product(rows.T, gradient)
    d_origin = -d_left.sum(0) if for_origin and d_left is not None else None
    return d_left, d_right, d_origin, gradient.sum(0) if for_bias else None, None


_product = KernelOp(
    "_product",
    "(Tensor left, Tensor right, Tensor? origin, Tensor? bias, bool relu) -> Tensor",
    cpu=_plan_product,
    fake=lambda left, right, *_: left.new_empty(left.shape[0], right.shape[1]),
    setup_context=_setup_context,
    backward=_backward,
)


def _is_worth_a_launch(rows: int, depth: int, columns: int, is_shifted: bool) -> bool:
    fewest = _FEWEST_SHIFTED if is_shifted and columns <= _NARROW else _FEWEST_PRODUCTS
    return rows * depth * (columns + _THINNEST) >= fewest and min(rows, depth) >= _THINNEST


def _outruns_torch(columns: int, is_shifted: bool) -> bool:
    """Elsewhere torch's product is already near the processor's peak."""
    from mlfast.kernels.cpu.target import OUTRUNS_BLAS

    return (is_shifted and columns <= _NARROW) or (OUTRUNS_BLAS and columns >= _THINNEST)


def _runs_kernel(
    op: str, left: Tensor, right: Tensor, origin: Tensor | None, bias: Tensor | None
) -> str | None:
    """`choose_kernel` for `_product`. `left` may have batch axes, and `right` either order."""
    if on_gpu(left) or has_open_sizes(left) or left.numel() == 0:
        return None
    depth = left.shape[-1]
    sizes = left.numel() // depth, depth, right.numel() // depth, origin is not None
    wins = _is_worth_a_launch(*sizes) and (lambda: _outruns_torch(*sizes[2:]))
    obstacle = autocast_obstacle(left) if right.ndim == 2 else "the weight is a vector"
    dtypes = (torch.float64 if left.dtype == torch.float64 else torch.float32,)  # all the same
    return choose_kernel(op, left, right, origin, bias, wins=wins, obstacle=obstacle, dtypes=dtypes)


def _product_in_torch(left: Tensor, right: Tensor, origin: Tensor | None) -> Tensor:
    left = left if origin is None else left - origin
    # A result with short rows is slow in torch.
    return (right.T @ left.T).T if right.shape[1] <= _SHORT_ROW else left @ right


@planned
def _multiply(left: Tensor, right: Tensor, origin: Tensor | None) -> Plan:
    if _runs_kernel("product", left, right, origin, None):
        kernel = _product.within_plan()
        return lambda *operands: kernel(*operands, None, False, "numba")
    return _product_in_torch


def product(left: Tensor, right: Tensor, origin: Tensor | None = None) -> Tensor:
    """`(left - origin) @ right`, for matrices whose shapes fit, by whichever is faster."""
    return _multiply(left, right, origin)


def _linear_in_torch(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    out = F.linear(input, weight, bias)
    return out.relu_() if relu else out


def _linear_in_kernel(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    if input.ndim == 2:
        return _product(input, weight.T, None, bias, relu, "numba")
    out = _product(input.reshape(-1, input.shape[-1]), weight.T, None, bias, relu, "numba")
    return out.view(*input.shape[:-1], -1)


def plan_linear(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Plan:
    """The planner of `linear`, for other planners."""
    is_ours = _runs_kernel("linear", input, weight, None, bias)
    return _linear_in_kernel if is_ours else _linear_in_torch


_linear = planned(plan_linear)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.linear` of arguments whose shapes fit, and perhaps ReLU, by whichever is faster."""
    return _linear(input, weight, bias, relu)
