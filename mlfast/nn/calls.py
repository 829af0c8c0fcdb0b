"""Stock layers as the calls of torch's functions that they would make."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.graph.patterns import BY_LAYER
from mlfast.nn.layers import ConvReLU1d, ConvReLU2d, LinearReLU, PixelRows, norm_settings
from mlfast.ops.dispatch.internals import has_hooks, named_layers

#: A function, the arguments after its input that differ from call to call, and then its options.
type Call = tuple[Callable[..., Tensor], tuple[Any, ...], tuple[Any, ...]]

_RELU: Call = F.relu, (), ()
_POOLS: dict[tuple[int, str], Any] = {
    (1, "max"): F.max_pool1d,
    (1, "avg"): F.avg_pool1d,
    (2, "max"): F.max_pool2d,
    (2, "avg"): F.avg_pool2d,
}


def normalise_rows(input: Tensor, *arguments: Any) -> Tensor:
    """What `nn.BatchNorm1d` does."""
    if input.ndim not in (2, 3):
        raise ValueError(f"expected 2D or 3D input (got {input.ndim}D input)")
    return F.batch_norm(input, *arguments)


def normalise_images(input: Tensor, *arguments: Any) -> Tensor:
    """What `nn.BatchNorm2d` does."""
    if input.ndim != 4:
        raise ValueError(f"expected 4D input (got {input.ndim}D input)")
    return F.batch_norm(input, *arguments)


def _with_options(function: Any, names: tuple[str, ...], layer: Any) -> list[Call]:
    return [(function, (), tuple(map(vars(layer).get, names)))]


def _convolution(function: Any, layer: Any) -> list[Call] | None:
    if layer.padding_mode != "zeros":
        return None
    options: tuple[Any, ...] = layer.stride, layer.padding, layer.dilation, layer.groups
    if layer.transposed:
        options = *options[:2], layer.output_padding, layer.groups, layer.dilation
    return [(function, (layer.weight, layer.bias), options)]


def _rectified(function: Any, axes: int, layer: Any) -> list[Call] | None:
    calls, pool = _convolution(function, layer), _POOLS.get((axes, layer.pool))
    if calls is None or (pool is None) != (layer.pool is None):
        return None
    return [*calls, _RELU, (pool, (), (layer.pool_size,))] if pool else [*calls, _RELU]


def _linear(layer: Any) -> list[Call]:
    return [(F.linear, (layer.weight, layer.bias), ())]


def _norm(function: Any, layer: Any) -> list[Call]:
    *values, momentum, eps = norm_settings(layer)
    if momentum is None:  # a number would need a new plan for each batch
        momentum = 1 / (layer.num_batches_tracked + 1).to(getattr(values[0], "dtype", None))
    return [(function, (*values, momentum), (eps,))]


def _dropout(layer: Any) -> list[Call] | None:
    return None if layer.training and layer.p > 0 else []


_with = functools.partial
_READERS: dict[type, Callable[[Any], list[Call] | None]] = {
    **{
        kind: _with(_with_options, pattern.calls[0], pattern.attributes)
        for kind, pattern in BY_LAYER.items()
        if pattern.calls and "weight" not in pattern.attributes
    },
    nn.Conv1d: _with(_convolution, F.conv1d),
    nn.Conv2d: _with(_convolution, F.conv2d),
    nn.ConvTranspose2d: _with(_convolution, F.conv_transpose2d),
    ConvReLU1d: _with(_rectified, F.conv1d, 1),
    ConvReLU2d: _with(_rectified, F.conv2d, 2),
    nn.Linear: _linear,
    LinearReLU: lambda layer: [*_linear(layer), _RELU],
    nn.BatchNorm1d: _with(_norm, normalise_rows),
    nn.BatchNorm2d: _with(_norm, normalise_images),
    nn.AdaptiveAvgPool1d: _with(_with_options, F.adaptive_avg_pool1d, ("output_size",)),
    nn.AdaptiveAvgPool2d: _with(_with_options, F.adaptive_avg_pool2d, ("output_size",)),
    nn.Flatten: _with(_with_options, torch.flatten, ("start_dim", "end_dim")),
    PixelRows: lambda _: [(torch.movedim, (), (1, -1)), (torch.flatten, (), (1,))],
    nn.Identity: lambda _: [],
    nn.Dropout: _dropout,
    nn.Dropout2d: _dropout,
}


def calls_of(layer: nn.Module) -> list[Call] | None:
    """None if it may do more than those: it is not stock, or has hooks or parametrizations."""
    kind = type(layer)
    read = _READERS.get(getattr(kind, "original_class", kind))
    if read is None or has_hooks(layer) or named_layers(layer) or "forward" in vars(layer):
        return None
    return read(layer)
