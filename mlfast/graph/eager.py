"""Runs a chain through our ops, which have derivatives and serve every device."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast import ops
from mlfast.graph import operations as op
from mlfast.graph.operations import Chain, Operator
from mlfast.kernels.epilogue import IDENTITY, RELU, Activation, Curve, Merge, Pool
from mlfast.ops.checks import is_dense
from mlfast.ops.conv.reference import POOLINGS
from mlfast.ops.product import linear

_OPERATORS = {
    Operator.ADD: operator.add,
    Operator.SUBTRACT: operator.sub,
    Operator.MULTIPLY: operator.mul,
    Operator.DIVIDE: operator.truediv,
}
_CURVES: dict[Curve, Callable[[Tensor], Tensor]] = {
    Curve.SIGMOID: torch.sigmoid,
    Curve.SILU: F.silu,
    Curve.GELU: F.gelu,
    Curve.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Curve.HARDSIGMOID: F.hardsigmoid,
    Curve.HARDSWISH: F.hardswish,
}
_POOLS = {Pool.MAX: "max", Pool.AVERAGE: "avg"}


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.curve == Curve.CLAMP:
        return x.relu() if activation == RELU else F.hardtanh(x, activation.low, activation.high)
    if activation.curve == Curve.LEAKY:
        return F.leaky_relu(x, activation.slope)
    return _CURVES[activation.curve](x)


def _convolve(conv: op.Convolve, **fused: Any) -> Tensor:
    (input, weight, bias, axes, _), (*options, output_padding) = conv, conv.options
    if output_padding is not None:
        stride, padding, dilation, groups = options
        transposed = ops.conv_transpose2d if axes == 2 else F.conv_transpose1d
        return transposed(input, weight, bias, stride, padding, output_padding, groups, dilation)
    if fused:
        return (ops.conv2d_relu if axes == 2 else ops.conv1d_relu)(
            input, weight, bias, *options, **fused
        )
    return (ops.conv2d if axes == 2 else ops.conv1d)(input, weight, bias, *options)


def _dense(dense: op.Dense, relu: bool) -> Tensor:
    input, weight = dense.input, dense.weight.T if dense.is_transposed else dense.weight
    if is_dense(input) and is_dense(weight) and input.shape[-1:] == weight.shape[-1:]:
        return linear(input, weight, dense.bias, relu)
    out = F.linear(input, weight, dense.bias)
    return out.relu_() if relu else out


def is_one_op(chain: Chain) -> bool:
    """Whether one of our ops does all of a chain that goes on after its product."""
    if chain.activation != RELU or chain.affines or chain.merge != Merge.ADD_BEFORE:
        return False
    if isinstance(chain.start, op.Convolve):
        return chain.start.options[-1] is None
    return isinstance(chain.start, op.Dense) and chain.residual is None


def run_chain(chain: Chain) -> Tensor:
    """The result of a chain whose fields are values. It changes none of them."""
    start, pooling, residual = chain.start, chain.pooling, chain.residual
    if isinstance(start, op.Dense):
        x = _dense(start, is_one_op(chain))
    elif isinstance(start, op.View):
        x = start.input
    elif is_one_op(chain):
        pool = {"pool": _POOLS[pooling.kind], "pool_size": pooling.window} if pooling else {}
        x = _convolve(start, residual=residual, **pool)
    else:
        x = _convolve(start)
    if is_one_op(chain):
        return x

    for affine in chain.affines:
        is_norm = isinstance(affine, op.BatchNorm)
        x = F.batch_norm(x, *affine[1:]) if is_norm else _OPERATORS[affine[2]](x, affine[1])
    if residual is not None and chain.merge == Merge.ADD_BEFORE:
        x = x + residual
    if chain.activation != IDENTITY:
        x = _activate(x, chain.activation)
    if chain.merge != Merge.ADD_BEFORE:
        x = x + residual if chain.merge == Merge.ADD_AFTER else x * residual
    return x if pooling is None else POOLINGS[pooling.kind, pooling.axes](x, pooling.window)
