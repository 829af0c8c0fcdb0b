"""The three passes of conv + ReLU + pool, on torch's (image, channel, row, column) tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.conv import epilogue, hazards
from mlfast.kernels.cpu.conv.epilogue import Sink
from mlfast.kernels.cpu.conv.forward import convolve_direct, convolve_winograd
from mlfast.kernels.cpu.conv.strips import Geometry, Grid, Source, make_grid
from mlfast.kernels.cpu.conv.weight_gradient import weight_gradient_direct, weight_gradient_winograd
from mlfast.kernels.cpu.matmul import pack_panels, panel_width
from mlfast.kernels.cpu.memory import round_up, with_huge_pages
from mlfast.kernels.cpu.target import lane_count

_ACTIVATIONS = {
    None: epilogue.RELU,
    "max": epilogue.RELU_MAX_POOL,
    "avg": epilogue.RELU_AVERAGE_POOL,
}


class Plan(NamedTuple):
    """How a layer is computed."""

    geometry: Geometry
    size: tuple[int, int]  # of the convolution, before pooling
    pool: str | None  # over 2 x 2 windows
    winograd: bool

    def grid(self, images: int) -> Grid:
        return make_grid(images, *self.size)

    def scaled_for_pooling(self, gradient: Tensor) -> Tensor:
        """Masks only route gradient, so an average's factor is applied here, to a small tensor."""
        return gradient / 4 if self.pool == "avg" else gradient


def _pixels(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1)


def _absent(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, 0, 0, 0, dtype=dtype, device="cpu")


def _pack_taps(weight: Tensor) -> Tensor:
    return pack_panels(weight.permute(2, 3, 1, 0).flatten(0, 1), panel_width(weight.dtype))


def _sink(
    out: Tensor, mask: Tensor, bias: Tensor | None, residual: Tensor | None, activation: int
) -> Sink:
    channels = out.shape[1]
    padded_bias = out.new_zeros(round_up(channels, lane_count(out.dtype)))
    if bias is not None:
        padded_bias[:channels] = bias
    addend = _absent(out.dtype) if residual is None else _pixels(residual)
    return Sink(
        _pixels(with_huge_pages(out)), with_huge_pages(mask), padded_bias, addend, activation
    )


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    plan: Plan,
    out: Tensor,
    mask: Tensor,
) -> None:
    """Fill `out`, and `mask` (see `Sink.mask`) unless it has no images."""
    source = Source(_pixels(input), _absent(torch.uint8), False)
    sink = _sink(out, mask, bias, residual, _ACTIVATIONS[plan.pool])
    arguments = source, _pack_taps(weight), plan.geometry, plan.grid(len(input)), sink
    if plan.winograd:
        convolve_winograd(*arguments, hazards.ACTIVATION_RANGE)
    else:
        convolve_direct(*arguments)


def input_gradient(gradient: Tensor, mask: Tensor, weight: Tensor, plan: Plan, out: Tensor) -> None:
    """Fill `out` by convolving `gradient` with the mirrored weight. For Winograd plans only."""
    kernel, stride, (top, left) = plan.geometry
    geometry = Geometry(kernel, stride, (kernel[0] - 1 - top, kernel[1] - 1 - left))
    convolve_winograd(
        Source(_pixels(gradient), mask, plan.pool is not None),
        plan.scaled_for_pooling(_pack_taps(weight.transpose(0, 1)).flip(1)),
        geometry,
        make_grid(len(out), *out.shape[2:]),
        _sink(out, mask.new_empty(0, *out.shape[2:], 0), None, None, epilogue.IDENTITY),
        hazards.ANY_RANGE,
    )


def parameter_gradients(
    gradient: Tensor, mask: Tensor, input: Tensor, plan: Plan, weight_out: Tensor, bias_out: Tensor
) -> None:
    """Fill `weight_out` and `bias_out`."""
    method = weight_gradient_winograd if plan.winograd else weight_gradient_direct
    source = Source(_pixels(gradient), mask, plan.pool is not None)
    taps, bias = method(_pixels(input), source, plan.geometry, plan.grid(len(input)))
    weight_out.copy_(
        plan.scaled_for_pooling(taps).unflatten(0, plan.geometry.kernel).permute(3, 2, 0, 1)
    )
    bias_out.copy_(plan.scaled_for_pooling(bias))
