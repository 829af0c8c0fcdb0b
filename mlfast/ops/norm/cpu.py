"""The kernel ops on the CPU: torch's tensors and options, as the kernels take them."""

from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.cpu.norm import backward, forward
from mlfast.kernels.cpu.norm.moments import channel_moments
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.epilogue import Activation, Curve
from mlfast.ops.norm.results import empty_gradients, empty_like


def _images(tensor: Tensor | None) -> Any:
    """Rows, signals or images, as (image, row, column, channel). None if there is nothing."""
    if tensor is None or tensor.numel() == 0:
        return None
    return tensor[(..., *[None] * (4 - tensor.ndim))].permute(0, 2, 3, 1)


def _rows(lines: Tensor) -> Tensor:
    return lines if lines.ndim == 2 else lines[None]


def moments(input: Tensor) -> Tensor:
    """`_channel_moments`."""
    out = temporary(input, 2, input.shape[1], dtype=torch.float64)
    channel_moments(_images(input), out)
    return out


def normalise(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    before: Tensor | None,
    after: Tensor | None,
    moments: Tensor | None,
    *options: Any,
) -> Tensor:
    """`_normalise`."""
    (_, eps, curve, *bounds), out = options, empty_like(input, new=temporary)
    norm = forward.make_norm(input.dtype, moments, weight, bias, eps)
    terms, activation = forward.terms_of(norm, _images(input)), Activation(Curve(curve), *bounds)
    forward.normalise(
        _images(input), terms, _images(before), activation, _images(after), _images(out)
    )
    return out


def gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    before: Tensor | None,
    moments: Tensor | None,
    *options: Any,
) -> tuple[Tensor, ...]:
    """`_normalise_gradients`."""
    results = empty_gradients(gradient, input, weight, *options, new=temporary)
    (d_input, d_weight, d_bias, d_before), (is_of_batch, eps, curve, *bounds, _) = results, options
    norm = forward.make_norm(input.dtype, moments, weight, bias, eps)
    backward.gradients(
        _images(gradient),
        _images(input),
        (norm, forward.terms_of(norm, _images(input))),
        _images(before),
        Activation(Curve(curve), *bounds),
        is_of_batch,
        backward.Gradients(_images(d_input), _rows(d_weight), _rows(d_bias), _images(d_before)),
    )
    return results
