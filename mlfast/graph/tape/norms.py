"""BatchNorm, LayerNorm, scales and gates on a tape, with the residual and activation after them."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mlfast.graph import lowering
from mlfast.graph import operations as op
from mlfast.graph.layouts import as_pixels
from mlfast.graph.operations import Operator
from mlfast.graph.tape.tape import Backward, Tape, UnrecordableError, like
from mlfast.kernels.cpu.maps import with_dense_channels
from mlfast.kernels.cpu.norm import backward as norm_backward
from mlfast.kernels.cpu.norm import forward as norm_forward
from mlfast.kernels.cpu.norm import moments as norm_moments
from mlfast.kernels.cpu.norm.forward import Norm, make_norm
from mlfast.kernels.cpu.norm.layer_gradient import layer_norm_gradients
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.epilogue import CHEAP_CURVES
from mlfast.ops.norm.reference import Ending

_WORTH_A_PASS = 1 << 20  # bytes of a result that is made again, and not kept


def _key(pixels: Tensor) -> Hashable:
    return pixels.untyped_storage(), pixels.storage_offset(), pixels.shape[:3], pixels.stride()


def note_moments(tape: Tape, pixels: Tensor, moments: Tensor) -> None:
    """Spare the norms of these pixels a pass."""
    tape.known[_key(pixels)] = moments, pixels.shape[3]


def _batch_moments(tape: Tape, pixels: Tensor) -> Tensor:
    """In a dense block each input is the one before and some more channels. Only those are read."""
    channels = pixels.shape[3]
    room = max(channels, pixels.stride(2) if pixels.shape[2] > 1 else 0)
    moments, known = tape.known.get(_key(pixels), (None, 0))
    if moments is None or moments.shape[1] < channels:
        moments, known = temporary(pixels, 2, room, dtype=torch.float64), 0
    if known < channels:
        norm_moments.channel_moments(pixels[..., known:], moments[:, known:channels])
        note_moments(tape, pixels, moments)
    return moments[:, :channels]


def _batch_norm(tape: Tape, pixels: Tensor, norm: op.BatchNorm) -> Norm:
    lines = norm.mean, norm.variance, norm.weight, norm.bias
    count = pixels.numel() // pixels.shape[3]
    is_usual = (norm.mean is None) == (norm.variance is None) and not tape.tracks(*lines[:2])
    if not is_usual or any(x is not None and x.ndim != 1 for x in lines):
        raise UnrecordableError
    if not norm.is_training:
        moments = norm_moments.fixed_moments(norm.mean, norm.variance)
    else:
        moments = _batch_moments(tape, pixels)
        if norm.mean is not None:
            momentum = norm.momentum
            if not isinstance(momentum, Tensor):
                momentum = torch.tensor(momentum, dtype=pixels.dtype, device="cpu")
            norm_moments.update_estimates(moments, count, momentum, norm.mean, norm.variance)
    return make_norm(pixels.dtype, moments, norm.weight, norm.bias, norm.eps)


def _arithmetic(pixels: Tensor, step: op.PerChannel) -> tuple[Norm, Any, Any]:
    """Also returns the values that its weight and its bias are views of."""
    other, operator = step.other, step.operator
    if not isinstance(other, Tensor):
        other = torch.tensor(other, dtype=torch.float64, device="cpu")
        other = {Operator.SUBTRACT: -other, Operator.DIVIDE: 1 / other}.get(operator, other)
        other = other.to(pixels.dtype)
    elif operator in (Operator.SUBTRACT, Operator.DIVIDE):
        raise UnrecordableError
    if step.is_per_image:
        lines = other.view(other.shape[:2]).expand(len(pixels), pixels.shape[3])
    else:
        lines = other.squeeze().expand(pixels.shape[3])
    if operator in (Operator.ADD, Operator.SUBTRACT):
        return make_norm(pixels.dtype, None, None, lines, 0), None, step.other
    return make_norm(pixels.dtype, None, lines, None, 0), step.other, None


def normalise(
    tape: Tape,
    input: Tensor,
    axis: int,
    affine: op.BatchNorm | op.PerChannel | None,
    ending: Ending,
    destination: lowering.Destination,
) -> Tensor:
    """One step, or none, and then `ending`, in one pass."""
    before, activation, after = ending

    def pixels(value: Tensor | None) -> Any:
        return None if value is None else as_pixels(value, axis)

    if isinstance(affine, op.BatchNorm):
        norm, weight, bias = _batch_norm(tape, pixels(input), affine), affine.weight, affine.bias
    elif affine is not None:
        norm, weight, bias = _arithmetic(pixels(input), affine)
    else:
        norm, weight, bias = make_norm(input.dtype, None, None, None, 0), None, None
    terms = norm_forward.terms_of(norm, pixels(input))
    line_shape = len(terms), input.shape[axis]
    if any(tape.tracks(x) and x.numel() != math.prod(line_shape) for x in (weight, bias)):
        raise UnrecordableError  # one number for all channels

    def launch(out: Tensor, *operands: Tensor | None) -> Tensor:
        x, *residuals = map(pixels, operands)
        norm_forward.normalise(x, terms, residuals[0], activation, residuals[1], pixels(out))
        return out

    def pull(backward: Backward, gradient: Tensor) -> None:
        backward.add(after, gradient)
        d_before = backward.room(gradient, axis) if tape.tracks(before) else None
        d_input = backward.room(gradient, axis) if tape.tracks(input) else None
        lines = [temporary(input, *line_shape) if tape.tracks(x) else None for x in (weight, bias)]
        norm_backward.gradients(
            pixels(gradient),
            pixels(backward.recall(input)),
            (norm, terms),
            pixels(backward.recall(before)),
            activation,
            getattr(affine, "is_training", False),
            norm_backward.Gradients(pixels(d_input), lines[0], lines[1], pixels(d_before)),
            pixels(backward.take(input)),
        )
        for value, found in zip(
            (input, before, weight, bias), (d_input, d_before, *lines), strict=True
        ):
            if value is not None and found is not None:
                backward.add_new(value, found.view(value.shape))

    out = launch(destination(input.shape, axis), input, before, after)
    is_light = activation.curve in CHEAP_CURVES and before is None and after is None
    if is_light and out.nbytes >= _WORTH_A_PASS and tape.tracks(input, weight, bias):
        tape.recipes[out] = lambda backward: launch(
            like(input, axis), *map(backward.recall, (input, before, after))
        )
    return tape.record(out, (input, weight, bias, before, after), pull)


def layer_norm(tape: Tape, step: op.LayerNorm, destination: lowering.Destination) -> Tensor:
    """Its result is not kept either."""
    input, weight, bias, eps = step

    def pixels(value: Tensor) -> Tensor:
        return with_dense_channels(as_pixels(value, -1))

    def pull(backward: Backward, gradient: Tensor) -> None:
        d_input, lines = like(input, -1), [temporary(input, input.shape[-1]) for _ in range(2)]
        scale = None if weight is None else pixels(weight)[0, 0, 0]
        operands = pixels(gradient), pixels(backward.recall(input)), scale, float(eps)
        layer_norm_gradients(*operands, pixels(d_input), *lines)
        for value, found in zip((input, weight, bias), (d_input, *lines), strict=True):
            backward.add(value, found)

    return tape.record(lowering.lower(step, destination), step[:3], pull)
