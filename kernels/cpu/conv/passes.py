"""The three passes of a fused convolution, on torch's (image, channel, row, column) tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.conv import epilogue, hazards, weight_gradient, winograd
from mlfast.kernels.cpu.conv.epilogue import Sink
from mlfast.kernels.cpu.conv.forward import convolve_direct, convolve_folded
from mlfast.kernels.cpu.conv.forward_winograd import convolve_winograd, transform_filters
from mlfast.kernels.cpu.conv.layer import Filters, Layer
from mlfast.kernels.cpu.conv.strips import Geometry, Grid, Source, make_grid
from mlfast.kernels.cpu.matmul import pack_panels, panel_width
from mlfast.kernels.cpu.memory import padded, round_up, with_huge_pages
from mlfast.kernels.cpu.replay import replayed
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import Scratch

_ACTIVATIONS = {
    "none": epilogue.IDENTITY,
    "relu": epilogue.RELU,
    "max": epilogue.RELU_MAX_POOL,
    "avg": epilogue.RELU_AVERAGE_POOL,
}
_DIRECT_STRIP_ROWS = 4


class Plan(NamedTuple):
    """How a layer is computed."""

    geometry: Geometry
    size: tuple[int, int]  # of the convolution, before pooling
    activation: str  # "none", "relu", or ReLU and 2 x 2 pooling: "max" or "avg"
    is_winograd: bool

    def grid(self, images: int, size: tuple[int, int]) -> Grid:
        tile = (
            winograd.tile_size(self.geometry.kernel[0]) if self.is_winograd else _DIRECT_STRIP_ROWS
        )
        return make_grid(images, *size, tile)

    def source(self, gradient: Tensor, mask: Tensor) -> Source:
        return Source(_pixels(gradient), mask, self.activation in ("max", "avg"))

    @property
    def gradient_divisor(self) -> int:
        """Masks only route gradient, so an average's factor is applied to something smaller."""
        return 4 if self.activation == "avg" else 1


def _pixels(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1)


def _absent(dtype: torch.dtype, ndim: int) -> Tensor:
    return torch.empty((0,) * ndim, dtype=dtype, device="cpu")


def _by_tap(weight: Tensor) -> Tensor:
    """A weight as (taps, in, out). This is a view of either of torch's layouts."""
    return weight.permute(2, 3, 1, 0).flatten(0, 1)


def _pack(matrices: Tensor, plan: Plan, is_mirrored: bool) -> Filters:
    dtype, depth = matrices.dtype, 0
    if plan.is_winograd or is_mirrored:  # transforms and masks take channels as whole vectors
        depth = round_up(matrices.shape[1], lane_count(dtype))
    taps = pack_panels(matrices, panel_width(dtype), depth=depth, is_reversed=is_mirrored)
    importance = hazards.channel_importance(taps, depth) if plan.is_winograd else _absent(dtype, 1)
    return Filters(taps, _absent(dtype, 5), importance)


def prepare(weight: Tensor, plan: Plan) -> Filters:
    """Do once all that `forward` does to a weight."""
    filters = _pack(_by_tap(weight), plan, is_mirrored=False)
    if not plan.is_winograd:
        return filters
    return filters._replace(transformed=transform_filters(filters.taps, weight.shape[1]))


def _sink(
    out: Tensor, mask: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str
) -> Sink:
    zeros = Scratch(out.dtype, (round_up(out.shape[1], lane_count(out.dtype)),))
    addend = _absent(out.dtype, 4) if residual is None else _pixels(residual)
    return Sink(
        _pixels(out), mask, zeros if bias is None else bias, addend, _ACTIVATIONS[activation]
    )


@replayed
def _forward(
    input: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    plan: Plan,
    out: Tensor,
    mask: Tensor,
    *weight: Tensor,
) -> None:
    layer = Layer(
        Source(_pixels(input), _absent(torch.uint8, 4), False),
        Filters(*weight) if len(weight) > 1 else _pack(weight[0], plan, is_mirrored=False),
        _sink(out, mask, bias, residual, plan.activation),
        plan.geometry,
        plan.grid(len(out), plan.size),
    )
    if plan.is_winograd:
        convolve_winograd(layer, hazards.ACTIVATION_RANGE)
    else:
        convolve_direct(layer)


def forward(
    input: Tensor,
    weight: Tensor | Filters,
    bias: Tensor | None,
    residual: Tensor | None,
    plan: Plan,
    out: Tensor,
    mask: Tensor,
) -> None:
    """Fill `out`, and `mask` (see `Sink.mask`) unless it has no images."""
    if bias is not None:
        bias = padded(bias, lane_count(bias.dtype))
    weights = weight if isinstance(weight, Filters) else (_by_tap(weight),)
    _forward(input, bias, residual, plan, with_huge_pages(out), with_huge_pages(mask), *weights)


@replayed
def _input_gradient(
    gradient: Tensor, mask: Tensor, matrices: Tensor, plan: Plan, out: Tensor
) -> None:
    (kernel, stride, (top, left)), (images, _, rows, columns) = plan.geometry, out.shape
    layer = Layer(
        plan.source(gradient, mask),
        _pack(matrices, plan, is_mirrored=True),
        _sink(out, mask.new_empty(0, rows, columns, 0), None, None, "none"),
        Geometry(kernel, stride, (kernel[0] - 1 - top, kernel[1] - 1 - left)),
        plan.grid(images, (rows, columns)),
    )
    if plan.is_winograd:
        convolve_winograd(layer, hazards.ANY_RANGE)
    else:
        convolve_folded(layer)


def input_gradient(gradient: Tensor, mask: Tensor, weight: Tensor, plan: Plan, out: Tensor) -> None:
    """Fill `out` by convolving `gradient` with the mirrored weight. For stride 1 only."""
    if plan.gradient_divisor != 1:
        weight = weight / plan.gradient_divisor
    matrices = (
        _by_tap(weight).mT if plan.is_winograd else weight.flip(3).permute(2, 0, 3, 1).flatten(2)
    )
    _input_gradient(gradient, mask, matrices, plan, with_huge_pages(out))


@replayed
def _parameter_gradients(
    gradient: Tensor,
    mask: Tensor,
    input: Tensor,
    matrices: Tensor,
    plan: Plan,
    weight_out: Tensor,
    bias_out: Tensor,
) -> None:
    weight_gradient.parameter_gradients(
        _pixels(input),
        plan.source(gradient, mask),
        plan.geometry,
        plan.grid(len(input), plan.size),
        pack_panels(matrices, panel_width(input.dtype)) if plan.is_winograd else None,
        plan.gradient_divisor,
        weight_out.permute(2, 3, 1, 0),
        bias_out,
    )


def parameter_gradients(
    gradient: Tensor,
    mask: Tensor,
    input: Tensor,
    weight: Tensor,
    plan: Plan,
    weight_out: Tensor,
    bias_out: Tensor,
) -> None:
    """Fill `weight_out` and `bias_out`."""
    _parameter_gradients(gradient, mask, input, _by_tap(weight), plan, weight_out, bias_out)
