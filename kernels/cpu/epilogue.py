"""Applies an epilogue to a matrix of pixels and channels. Every product and map ends here."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.unroll import each, unrolled
from mlfast.kernels.cpu.functions import exp
from mlfast.kernels.cpu.gates import normal_cdf, sigmoid_divisor
from mlfast.kernels.cpu.simd import Vector, broadcast, lanes, maximum, minimum, where
from mlfast.kernels.cpu.target import VECTOR_REGISTERS
from mlfast.kernels.cpu.view import View, load_part, store_part, vectors
from mlfast.kernels.epilogue import Activation, Curve, Epilogue, Merge

CLAMP, LEAKY, SIGMOID, SILU, GELU, GELU_TANH, HARDSIGMOID, HARDSWISH = map(int, Curve)
ADD_BEFORE, ADD_AFTER, MULTIPLY_AFTER = map(int, Merge)

_SHUT = -80.0  # below, an exponential counts as 0, so that a huge input times it gives 0
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
_TORCHS_SIXTH = float(np.float32(1 / 6))  # Hardsigmoid's slope, also in float64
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
        return _hard_gate(x) if curve == HARDSIGMOID else x * _hard_gate(x)
    if curve == GELU:
        return x * normal_cdf(x)
    inner = x * (_GELU_LINEAR + _GELU_CUBIC * x * x) if curve == GELU_TANH else x
    return (broadcast(1, x) if curve == SIGMOID else x) / sigmoid_divisor(inner)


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
        return where(abs(x) < 3, gradient * _TORCHS_SIXTH, 0)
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
    gate = 1 / sigmoid_divisor(inner)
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


@jit
def is_light(finish: Finish) -> bool:
    """Whether a `light_finisher` serves it."""
    curve = finish.activation.curve
    return finish.merge == ADD_BEFORE and (curve == CLAMP or curve == HARDSWISH)  # noqa: SIM109


@jit
def split_off_light(finish: Finish) -> tuple[Finish, Finish]:
    """As much as is light, and the rest. Only a `finish` that is all light takes its residual."""
    rest = Finish(finish.scale[:0], finish.bias[:0], finish.activation, finish.merge)
    identity = Activation(CLAMP, -math.inf, math.inf, 0.0)  # type: ignore[arg-type]
    light = Finish(finish.scale, finish.bias, identity, ADD_BEFORE)
    return finish if is_light(finish) else light, rest


def light_finisher(rows: int) -> Callable[..., None]:
    """Make the function that stores a tile of so many pixels straight from its registers."""

    @jit
    def finish_tile(tile: tuple[Vector, ...], residual: View, finish: Finish, out: View) -> None:
        """`tile` has its scale and bias. `out` may have fewer pixels, and `residual` none."""
        if len(residual) > 0:
            tile = tuple(
                tile[row] + load_part(residual[min(row, len(out) - 1)], len(tile[0]))
                for row in range(rows)
            )
        if finish.activation.curve == CLAMP:
            tile = tuple(clamp(tile[row], finish.activation) for row in range(rows))
        else:
            tile = tuple(tile[row] * _hard_gate(tile[row]) for row in range(rows))
        for row in unrolled(rows):
            if row < len(out):
                store_part(out[row], tile[row])

    return finish_tile


@jit
def _clamp_pixels(sums: View, residual: View, finish: Finish, out: View) -> None:
    """In the order of memory, for pixels of whole vectors. It is too little work to hide a wait."""
    width = lanes(out, VECTOR_REGISTERS[0])
    scales, biases = vectors(finish.scale, width), vectors(finish.bias, width)
    for pixel in range(len(out)):
        values, targets = vectors(sums[pixel], width), vectors(out[pixel], width)
        others = vectors(residual[pixel:], width)
        for index in range(len(targets)):
            scale = scales[index] if len(scales) > 0 else broadcast(1, targets)
            value = values[index] * scale + (
                biases[index] if len(biases) > 0 else broadcast(0, targets)
            )
            if len(others) > 0:
                value += others[0, index]
            targets[index] = clamp(value, finish.activation)


@subroutine
def finish_pixels(sums: View, residual: View, finish: Finish, out: View) -> None:
    """Fill `out`. All are (pixels, contiguous channels). `residual` may have no pixels."""
    done, widest = 0, lanes(out, VECTOR_REGISTERS[0])
    if finish.merge == ADD_BEFORE and finish.activation.curve == CLAMP and out.shape[1] > widest:
        _clamp_pixels(sums, residual, finish, out)
        done = out.shape[1] // widest * widest
    for registers in each(VECTOR_REGISTERS):
        width = lanes(out, registers)
        while out.shape[1] - done > width - lanes(out):
            parts = sums[:, done:], residual[:, done:], from_channel(finish, done), out[:, done:]
            finish_column(parts[0], parts[1], parts[2], parts[3], broadcast(0, vectors(out, width)))
            done += width
