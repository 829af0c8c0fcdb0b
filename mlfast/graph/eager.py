"""Runs a chain through our ops, which have derivatives and serve every device."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast import ops
from mlfast.graph import operations as op
from mlfast.graph.chains import per_axis
from mlfast.graph.operations import Chain, Operator
from mlfast.kernels.epilogue import IDENTITY, RELU, Curve, Merge, Pool
from mlfast.ops.checks import is_dense
from mlfast.ops.conv.reference import POOLINGS
from mlfast.ops.dispatch.internals import suggest_memory_format
from mlfast.ops.norm.functional import normalise, scale
from mlfast.ops.norm.reference import Ending, ended
from mlfast.ops.product import linear

_OPERATORS = {
    Operator.ADD: operator.add,
    Operator.SUBTRACT: operator.sub,
    Operator.MULTIPLY: operator.mul,
    Operator.DIVIDE: operator.truediv,
}
# torch is as fast at the others, and keeps no more for their gradients.
_COSTLY_CURVES = Curve.SILU, Curve.GELU, Curve.GELU_TANH
_POOLS = {Pool.MAX: "max", Pool.AVERAGE: "avg"}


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


def takes_batch_moments(operation: op.Operation) -> bool:
    """Whether it has a BatchNorm in training mode."""
    return any(getattr(x, "is_training", False) for x in getattr(operation, "affines", ()))


def has_costly_curve(chain: Chain) -> bool:
    """Whether its activation is worth a kernel even without a norm."""
    return chain.activation.curve in _COSTLY_CURVES


def ending_of(chain: Chain) -> Ending:
    """What follows its last scale or norm, short of a residual that multiplies."""
    if chain.merge == Merge.MULTIPLY_AFTER:
        return Ending(activation=chain.activation)
    if chain.merge == Merge.ADD_BEFORE and chain.activation != IDENTITY:
        return Ending(chain.residual, chain.activation)
    return Ending(None, chain.activation, chain.residual)


def _scale(x: Tensor, axis: int, factor: Tensor | None, ending: Ending) -> Tensor:
    if axis % x.ndim == 1:
        return scale(x, factor, ending)
    before, after = (None if y is None else y.movedim(axis, 1) for y in ending[::2])
    return scale(x.movedim(axis, 1), factor, Ending(before, ending.activation, after)).movedim(
        1, axis
    )


def _affine(x: Tensor, affine: op.BatchNorm | op.PerChannel | None, ending: Ending) -> Tensor:
    """One step, or none, and then `ending`: in one pass where a kernel does both."""
    if isinstance(affine, op.BatchNorm):
        return normalise(x, *affine[1:], ending)
    if affine is None:
        if ending.activation.curve not in _COSTLY_CURVES or x.ndim < 2:
            return ended(x, ending)
        return _scale(x, 1 if x.stride(1) == 1 else -1, None, ending)
    if affine.operator != Operator.MULTIPLY or affine.axis is None or x.ndim < 2:
        return ended(_OPERATORS[affine.operator](x, affine.other), ending)
    if affine.is_per_image:
        return _scale(x, affine.axis, affine.other.flatten(1).expand(-1, x.shape[1]), ending)
    return _scale(x, affine.axis, affine.other.flatten(), ending)


def channels_last(x: Tensor) -> Tensor:
    """A batch of images, laid out so that a convolution's result is channels-last too."""
    if suggest_memory_format(x) == torch.channels_last:
        return x
    return x.clone(memory_format=torch.channels_last)


def _as_one_row(conv: op.Convolve) -> op.Convolve:
    """A convolution of signals as one of images, whose layout it then keeps."""

    def with_row(value: Any, row: int) -> Any:
        if value is None or isinstance(value, str):
            return value
        return row, *(value if isinstance(value, (tuple, list)) else [value])

    stride, padding, dilation, groups, extra = conv.options
    options = with_row(stride, 1), with_row(padding, 0), with_row(dilation, 1), groups
    operands = conv.input.unsqueeze(2), conv.weight.unsqueeze(2), conv.bias
    return op.Convolve(*operands, 2, (*options, with_row(extra, 0)))


def _start(chain: Chain, is_layout_free: bool) -> Tensor:
    """The chain's product, or all of it if that is one op."""
    start, pooling, residual = chain.start, chain.pooling, chain.residual
    if isinstance(start, op.View):
        return start.input
    if isinstance(start, op.Dense):
        return _dense(start, is_one_op(chain))
    is_moved = is_layout_free and start.input.is_cpu and start.input.ndim == start.axes + 2
    is_row, window = is_moved and start.axes == 1, pooling and pooling.window
    if is_row:
        start, residual = _as_one_row(start), None if residual is None else residual.unsqueeze(2)
        window = window and (1, *per_axis(window, 1))
    if is_moved:
        start = start._replace(input=channels_last(start.input))
    pool = {"pool": _POOLS[pooling.kind], "pool_size": window} if pooling else {}
    out = _convolve(start, residual=residual, **pool) if is_one_op(chain) else _convolve(start)
    return out.squeeze(2) if is_row else out


def run_chain(chain: Chain, is_layout_free: bool = False) -> Tensor:
    """The result of a chain whose fields are values. It changes none of them.

    If nobody will see its strides, a convolution on the CPU runs channels-last. The kernels are
    fastest so, and each step hands that layout on to the next.
    """
    x, pooling = _start(chain, is_layout_free), chain.pooling
    if is_one_op(chain):
        return x
    *affines, last = chain.affines or [None]
    for affine in affines:
        x = _affine(x, affine, Ending())
    x = _affine(x, last, ending_of(chain))
    if chain.merge == Merge.MULTIPLY_AFTER:
        x = x * chain.residual
    return x if pooling is None else POOLINGS[pooling.kind, pooling.axes](x, pooling.window)
