"""The fused op in plain torch: the specification."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.kernels.epilogue import IDENTITY, RELU, Activation, Curve

_CURVES: dict[Curve, Callable[[Tensor], Tensor]] = {
    Curve.SIGMOID: torch.sigmoid,
    Curve.SILU: F.silu,
    Curve.GELU: F.gelu,
    Curve.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Curve.HARDSIGMOID: F.hardsigmoid,
    Curve.HARDSWISH: F.hardswish,
}


class Ending(NamedTuple):
    """What follows a norm: `activation(x + before) + after`."""

    before: Tensor | None = None
    activation: Activation = IDENTITY
    after: Tensor | None = None


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == IDENTITY:
        return x
    if activation.curve == Curve.CLAMP:
        return x.relu() if activation == RELU else F.hardtanh(x, activation.low, activation.high)
    if activation.curve == Curve.LEAKY:
        return F.leaky_relu(x, activation.slope)
    return _CURVES[activation.curve](x)


def ended(x: Tensor, ending: Ending) -> Tensor:
    """Apply `ending`."""
    before, activation, after = ending
    x = _activate(x if before is None else x + before, activation)
    return x if after is None else x + after


def scaled(input: Tensor, weight: Tensor | None) -> Tensor:
    """`weight` is (channels,) or (images, channels)."""
    return input if weight is None else input * weight[(..., *[None] * (input.ndim - 2))]
