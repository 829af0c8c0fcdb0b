"""The one table of the calls and the stock layers that we recognise, and how each is read.

A reader takes the arguments of torch's function. It returns an operation, or None if the options
are not ones that our kernels have.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from mlfast.graph import operations as op
from mlfast.graph.operations import Operation, Operator, Value
from mlfast.kernels.epilogue import RELU, Activation, Curve, Pool
from mlfast.ops.dispatch import internals

Reader = Callable[..., Operation | None]


class Pattern(NamedTuple):
    """Spellings of one operation. A string names a method of tensors."""

    read: Reader
    calls: tuple[Any, ...]
    layer: type[nn.Module] | None = None
    attributes: tuple[str, ...] = ()  # the layer's, which follow the input in the call


def _convolve(
    axes: int,
    input: Value,
    weight: Value,
    bias: Value = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Operation:
    return op.Convolve(input, weight, bias, axes, (stride, padding, dilation, groups, None))


def _convolve_transposed(
    axes: int,
    input: Value,
    weight: Value,
    bias: Value = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Operation:
    return op.Convolve(
        input, weight, bias, axes, (stride, padding, dilation, groups, output_padding)
    )


def _batch_norm(
    input: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value = None,
    bias: Value = None,
    training: bool = False,
    momentum: Value = 0.1,
    eps: Value = 1e-5,
) -> Operation:
    return op.BatchNorm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _cumulative_norm(
    input: Value, mean: Value, variance: Value, weight: Value, bias: Value, *rest: Value
) -> Operation:
    return op.BatchNorm(input, mean, variance, weight, bias, True, *rest)


def _layer_norm(
    input: Value, normalized_shape: Any, weight: Value = None, bias: Value = None, eps: Value = 1e-5
) -> Operation | None:
    is_last_axis = isinstance(normalized_shape, (tuple, list)) and len(normalized_shape) == 1
    return op.LayerNorm(input, weight, bias, eps) if is_last_axis else None


def _activation(activation: Activation) -> Reader:
    return lambda input, inplace=False: op.Activate(input, activation)


def _clamp(input: Value, min: Any = None, max: Any = None) -> Operation | None:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if not (isinstance(low, (int, float)) and isinstance(high, (int, float)) and low <= high):
        return None
    return op.Activate(input, Activation(Curve.CLAMP, float(low), float(high)))


def _hardtanh(input: Value, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Any:
    return _clamp(input, min_val, max_val)


def _leaky_relu(input: Value, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    if not isinstance(negative_slope, (int, float)):
        return None
    return op.Activate(input, Activation(Curve.LEAKY, slope=float(negative_slope)))


def _gelu(input: Value, approximate: str = "none") -> Operation | None:
    curve = {"none": Curve.GELU, "tanh": Curve.GELU_TANH}.get(approximate)
    return curve and op.Activate(input, Activation(curve))


def _arithmetic(kind: Operator) -> Reader:
    return lambda input, other: op.Arithmetic(input, other, kind)


def _max_pool(
    axes: int,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation | None:
    options = kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    return None if return_indices else op.Pooling(input, Pool.MAX, axes, *options)


def _avg_pool(
    axes: int,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Operation | None:
    options = kernel_size, stride or kernel_size, padding, 1, ceil_mode, count_include_pad
    return None if divisor_override else op.Pooling(input, Pool.AVERAGE, axes, *options)


def _adaptive_pool(kind: Pool, axes: int) -> Reader:
    def read(input: Value, output_size: Any, return_indices: bool = False) -> Operation | None:
        return None if return_indices else op.AdaptivePooling(input, kind, axes, output_size)

    return read


def _interpolate(
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Operation | None:
    if antialias or mode not in ("nearest", "nearest-exact", "linear", "bilinear"):
        return None
    flags = bool(align_corners), bool(recompute_scale_factor)
    return op.Resample(input, size, scale_factor, mode, *flags)


def _pad(input: Value, pad: Any, mode: str = "constant", value: Any = None) -> Operation | None:
    return op.Pad(input, pad) if mode == "constant" and not value else None


def _dropout(input: Value, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return op.Same(input) if not training or p == 0 else None


def _reshape(input: Value, *sizes: Any, **options: Any) -> Operation | None:
    is_cast = "dtype" in options or any(isinstance(size, torch.dtype) for size in sizes)
    return None if is_cast else op.Reshape(input)


def _index(input: Value, index: Any) -> Operation | None:
    parts = index if isinstance(index, tuple) else (index,)
    is_basic = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    return op.View(input) if is_basic else None


def _own_convolution(input: Value, weight: Value, bias: Value, residual: Value, *rest: Any) -> Any:
    stride, padding, dilation, is_transposed, extra, groups, relu, pool, *_ = rest
    options = stride, padding, dilation, groups, extra if is_transposed else None
    chain = op.Chain(op.Convolve(input, weight, bias, 2, options), -3, residual=residual)
    pooling = None if pool == Pool.NONE else op.Pooling(None, Pool(pool), 2, 2, 2, 0)
    return chain._replace(activation=RELU, pooling=pooling) if relu else chain


def _own_product(left: Value, right: Value, origin: Value, bias: Value, relu: bool, _: str) -> Any:
    chain = op.Chain(op.Dense(left, right, bias, is_transposed=True), -1)
    return None if origin is not None else chain._replace(activation=RELU) if relu else chain


def own_convolution(*arguments: Any) -> torch.Tensor:
    """Stands in a graph for our kernel op, of whose results a graph uses only the first."""
    return torch.ops.mlfast._convolution(*arguments)[0]


_CONV = "weight", "bias", "stride", "padding", "dilation", "groups"
_TRANSPOSED = *_CONV[:4], "output_padding", "groups", "dilation"
_NORM = "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
_MAX_POOL = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"
_AVG_POOL = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"
_AXIS_VIEWS = "permute", "transpose", "movedim", "squeeze", "unsqueeze", "chunk", "split", "narrow"
_with = functools.partial

PATTERNS = (
    Pattern(_with(_convolve, 1), (F.conv1d,), nn.Conv1d, _CONV),
    Pattern(_with(_convolve, 2), (F.conv2d,), nn.Conv2d, _CONV),
    Pattern(_with(_convolve_transposed, 1), (F.conv_transpose1d,)),
    Pattern(_with(_convolve_transposed, 2), (F.conv_transpose2d,), nn.ConvTranspose2d, _TRANSPOSED),
    Pattern(
        lambda input, weight, bias=None: op.Dense(input, weight, bias),
        (F.linear,),
        nn.Linear,
        _CONV[:2],
    ),
    Pattern(_own_convolution, (own_convolution,)),
    Pattern(_own_product, (torch.ops.mlfast._product.default,)),
    Pattern(_batch_norm, (F.batch_norm,), nn.BatchNorm2d, _NORM),
    Pattern(_batch_norm, (), nn.BatchNorm1d, _NORM),
    Pattern(_cumulative_norm, (torch.ops.mlfast._cumulative_norm.default,)),
    Pattern(_layer_norm, (F.layer_norm,)),
    Pattern(_activation(RELU), (F.relu, torch.relu, torch.relu_, "relu", "relu_"), nn.ReLU),
    Pattern(_activation(Activation(low=0.0, high=6.0)), (F.relu6,), nn.ReLU6),
    Pattern(
        _activation(Activation(Curve.SIGMOID)),
        (torch.sigmoid, F.sigmoid, "sigmoid", "sigmoid_"),
        nn.Sigmoid,
    ),
    Pattern(_activation(Activation(Curve.SILU)), (F.silu,), nn.SiLU),
    Pattern(_activation(Activation(Curve.HARDSIGMOID)), (F.hardsigmoid,), nn.Hardsigmoid),
    Pattern(_activation(Activation(Curve.HARDSWISH)), (F.hardswish,), nn.Hardswish),
    Pattern(_hardtanh, (F.hardtanh,), nn.Hardtanh, ("min_val", "max_val")),
    Pattern(_clamp, (torch.clamp, "clamp", "clamp_")),
    Pattern(_leaky_relu, (F.leaky_relu, F.leaky_relu_), nn.LeakyReLU, ("negative_slope",)),
    Pattern(_gelu, (F.gelu,), nn.GELU, ("approximate",)),
    Pattern(_arithmetic(Operator.ADD), (operator.add, operator.iadd, torch.add, "add", "add_")),
    Pattern(
        _arithmetic(Operator.SUBTRACT), (operator.sub, operator.isub, torch.sub, "sub", "sub_")
    ),
    Pattern(
        _arithmetic(Operator.MULTIPLY), (operator.mul, operator.imul, torch.mul, "mul", "mul_")
    ),
    Pattern(
        _arithmetic(Operator.DIVIDE),
        (operator.truediv, operator.itruediv, torch.div, "div", "div_"),
    ),
    Pattern(_with(_max_pool, 1), (F.max_pool1d,), nn.MaxPool1d, _MAX_POOL),
    Pattern(_with(_max_pool, 2), (F.max_pool2d,), nn.MaxPool2d, _MAX_POOL),
    Pattern(_with(_avg_pool, 1), (F.avg_pool1d,), nn.AvgPool1d, _AVG_POOL),
    Pattern(_with(_avg_pool, 2), (F.avg_pool2d,), nn.AvgPool2d, (*_AVG_POOL, "divisor_override")),
    Pattern(_adaptive_pool(Pool.MAX, 1), (F.adaptive_max_pool1d,)),
    Pattern(_adaptive_pool(Pool.MAX, 2), (F.adaptive_max_pool2d,)),
    Pattern(_adaptive_pool(Pool.AVERAGE, 1), (F.adaptive_avg_pool1d,)),
    Pattern(_adaptive_pool(Pool.AVERAGE, 2), (F.adaptive_avg_pool2d,)),
    Pattern(lambda input, dim, keepdim=False: op.Mean(input, dim, keepdim), (torch.mean, "mean")),
    Pattern(_interpolate, (F.interpolate,)),
    Pattern(_pad, (F.pad, internals.pad)),
    Pattern(lambda tensors, dim=0: op.Concatenate(tensors, dim), (torch.cat, torch.concat)),
    Pattern(_dropout, (F.dropout, F.dropout1d, F.dropout2d)),
    Pattern(op.Same, (), nn.Identity),
    Pattern(_reshape, (torch.flatten, torch.reshape, "flatten", "reshape", "view", "contiguous")),
    Pattern(_index, (operator.getitem,)),
    Pattern(
        lambda input, *_, **__: op.View(input),
        (*_AXIS_VIEWS, *map(_with(getattr, torch), _AXIS_VIEWS)),
    ),
)

BY_CALL = {call: pattern for pattern in PATTERNS for call in pattern.calls}
BY_LAYER = {pattern.layer: pattern for pattern in PATTERNS if pattern.layer}
