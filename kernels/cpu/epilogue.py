"""Applies an epilogue to a matrix of pixels and channels. Every product and map ends here."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.unroll import each
from mlfast.kernels.cpu.functions import exp, normal_cdf, sigmoid
from mlfast.kernels.cpu.simd import Vector, broadcast, lanes, maximum, minimum, where
from mlfast.kernels.cpu.target import VECTOR_REGISTERS
from mlfast.kernels.cpu.view import View, load_part, store_part, vectors
from mlfast.kernels.epilogue import Activation, Curve, Epilogue, Merge

CLAMP, LEAKY, SIGMOID, SILU, GELU, GELU_TANH, HARDSIGMOID, HARDSWISH = map(int, Curve)
ADD_BEFORE, ADD_AFTER, MULTIPLY_AFTER = map(int, Merge)

_SHUT = -80.0  # below, a sigmoid counts as 0, so that a huge input times it gives 0
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


class Finish(NamedTuple):
    """An `Epilogue` with its numbers for each channel. Either line may be empty."""

    scale: View
    bias: View
    activation: Activation
    merge: int


def absent(dtype: torch.dtype, ndim: int) -> Tensor:
    """Stands for an operand that there is none of."""
    return torch.empty((0,) * ndim, dtype=dtype, device="cpu")


def make_finish(
    dtype: torch.dtype, epilogue: Epilogue, scale: Tensor | None, bias: Tensor | None
) -> Finish:
    """`scale` and `bias` are contiguous."""
    none = absent(dtype, 1)
    scale, bias = none if scale is None else scale, none if bias is None else bias
    return Finish(scale, bias, epilogue.activation, epilogue.merge)


@jit
def from_channel(finish: Finish, first: int) -> Finish:
    """`finish` for the channels from `first` on."""
    return Finish(finish.scale[first:], finish.bias[first:], finish.activation, finish.merge)


@jit
def clamp(x: Vector, activation: Activation) -> Vector:
    """Keeps NaN."""
    return minimum(activation.high, maximum(activation.low, x))


@jit
def _gate(x: Vector) -> Vector:
    return where(x < _SHUT, 0, sigmoid(x))


@jit
def _hard_gate(x: Vector) -> Vector:
    return minimum(6, maximum(0, x + 3)) * (1 / 6)


@jit
def activate(x: Vector, activation: Activation) -> Vector:
    """Any activation."""
    curve = activation.curve
    if curve == CLAMP:
        return clamp(x, activation)
    if curve == LEAKY:
        return where(x > 0, x, x * activation.slope)
    if curve >= HARDSIGMOID:
        gate = _hard_gate(x)
    elif curve == GELU:
        gate = normal_cdf(x)
    else:
        gate = _gate(x * (_GELU_LINEAR + _GELU_CUBIC * x * x) if curve == GELU_TANH else x)
    return gate if curve == SIGMOID or curve == HARDSIGMOID else x * gate  # noqa: SIM109


@jit
def before_activation(gradient: Vector, x: Vector, activation: Activation) -> Vector:
    """Pass a gradient back through `activate(x)`. At a kink, it takes the side that torch does."""
    curve = activation.curve
    if curve == CLAMP:  # nothing compares with NaN, so an infinite bound stops no infinite value
        low = activation.low if activation.low > -math.inf else math.nan
        high = activation.high if activation.high < math.inf else math.nan
        return where((x <= low) | (x >= high), 0, gradient)
    if curve == LEAKY:
        return where(x > 0, gradient, gradient * activation.slope)
    if curve == HARDSIGMOID:
        return where(abs(x) < 3, gradient * (1 / 6), 0)
    if curve == HARDSWISH:
        return where(x <= -3, 0, where(x < 3, gradient * (x * (1 / 3) + 0.5), gradient))
    if curve == GELU:
        exponent = -0.5 * x * x
        density = where(exponent < _SHUT, 0, exp(exponent) * _NORMAL_PEAK)
        return gradient * (normal_cdf(x) + x * density)
    inner, steepness = x, broadcast(1, x)
    if curve == GELU_TANH:
        inner = x * (_GELU_LINEAR + _GELU_CUBIC * x * x)
        steepness = _GELU_LINEAR + 3 * _GELU_CUBIC * x * x
    gate = _gate(inner)
    slope = gate * (1 - gate) * steepness
    return gradient * (slope if curve == SIGMOID else gate + x * slope)


@jit
def scale_and_bias(finish: Finish, first: int, like: Vector) -> tuple[Vector, Vector]:
    """The numbers of as many channels from `first` on as `like` has lanes."""
    scale, bias = broadcast(1, like), broadcast(0, like)
    if len(finish.scale) > 0:  # a masked load from an absent line's address is very slow
        scale = load_part(finish.scale[first:], len(like))
    if len(finish.bias) > 0:
        bias = load_part(finish.bias[first:], len(like))
    return scale, bias


@jit
def finish_column(sums: View, residual: View, finish: Finish, out: View, like: Vector) -> None:
    """`finish_pixels` for as many channels as `like` has lanes, or fewer."""
    (scale, bias), activation, merge = (
        scale_and_bias(finish, 0, like),
        finish.activation,
        finish.merge,
    )
    sums, residual = sums[:, : out.shape[1]], residual[:, : out.shape[1]]
    for pixel in range(len(out)):
        value = other = load_part(sums[pixel], len(like)) * scale + bias
        if len(residual) > 0:
            other = load_part(residual[pixel], len(like))
            value = value + other if merge == ADD_BEFORE else value
        value = activate(value, activation)
        if merge != ADD_BEFORE:
            value = value + other if merge == ADD_AFTER else value * other
        store_part(out[pixel], value)


@subroutine
def finish_pixels(sums: View, residual: View, finish: Finish, out: View) -> None:
    """Fill `out`. All are (pixels, contiguous channels). `residual` may have no pixels."""
    done = 0
    for registers in each(VECTOR_REGISTERS):
        width = lanes(out, registers)
        while out.shape[1] - done > width - lanes(out):
            parts = sums[:, done:], residual[:, done:], from_channel(finish, done), out[:, done:]
            finish_column(parts[0], parts[1], parts[2], parts[3], broadcast(0, vectors(out, width)))
            done += width
