"""Layers with a fused ReLU. Each has its stock counterpart's arguments and state_dict."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mlfast import ops
from mlfast.ops.dispatch.internals import padding_widths


def conv_arguments(
    conv: Any, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Any, ...]:
    """What a stock convolution module would pass to its functional form."""
    padding = conv.padding
    if conv.padding_mode != "zeros":
        input, padding = F.pad(input, padding_widths(conv), conv.padding_mode), 0
    return input, weight, bias, conv.stride, padding, conv.dilation, conv.groups


def counts_batches(norm: Any) -> bool:
    """Whether a call of this stock BatchNorm adds to its `num_batches_tracked`."""
    return norm.training and norm.track_running_stats and norm.num_batches_tracked is not None


def norm_settings(norm: Any) -> tuple[Any, ...]:
    """What a stock BatchNorm passes after its input. The momentum is None if the count decides."""
    mean, variance, momentum = norm.running_mean, norm.running_var, norm.momentum
    if norm.training and not norm.track_running_stats:
        mean = variance = None
    if momentum is None and not counts_batches(norm):
        momentum = 0.0
    is_of_batch = norm.training or (mean is None and variance is None)
    return mean, variance, norm.weight, norm.bias, is_of_batch, momentum, norm.eps


def norm_arguments(norm: Any) -> tuple[Any, ...]:
    """`norm_settings` with a number for the momentum. Like the layer's call, it counts a batch."""
    *settings, momentum, eps = norm_settings(norm)
    if counts_batches(norm):
        norm.num_batches_tracked.add_(1)
    return *settings, 1 / float(norm.num_batches_tracked) if momentum is None else momentum, eps


class PixelRows(nn.Module):
    """Flattens each image with its channels last, as they are in memory, and so copies nothing."""

    def forward(self, input: Tensor) -> Tensor:
        return input.movedim(1, -1).flatten(1)


class _ConvReLU(nn.Module):
    _op: Any

    def __init__(
        self, *args: Any, pool: str | None = None, pool_size: Any = 2, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.pool, self.pool_size = pool, pool_size

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = conv_arguments(self, input, self.weight, self.bias)  # type: ignore[arg-type]
        return self._op(*arguments, residual=residual, pool=self.pool, pool_size=self.pool_size)

    def extra_repr(self) -> str:
        pooling = f", pool={self.pool!r}, pool_size={self.pool_size}" if self.pool else ""
        return super().extra_repr() + pooling


class ConvReLU1d(_ConvReLU, nn.Conv1d):
    """`nn.Conv1d`, ReLU and optionally pooling, as one op.

    Takes the arguments of `nn.Conv1d`, and `pool` and `pool_size` as in `ops.conv1d_relu`.
    """

    _op = staticmethod(ops.conv1d_relu)


class ConvReLU2d(_ConvReLU, nn.Conv2d):
    """`nn.Conv2d`, ReLU and optionally pooling, as one op.

    Takes the arguments of `nn.Conv2d`, and `pool` and `pool_size` as in `ops.conv2d_relu`.
    """

    _op = staticmethod(ops.conv2d_relu)


class LinearReLU(nn.Linear):
    """`nn.Linear` and ReLU, as one op."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear_relu(input, self.weight, self.bias)
