"""Launches the kernels of each operation. Its fields are values: tensors without data, or pins."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlfast.graph import layouts, windows
from mlfast.graph import operations as op
from mlfast.graph.layouts import as_pixels
from mlfast.graph.operations import Operator
from mlfast.graph.weights import Pin
from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu import maps, normalisation, pooling, resampling
from mlfast.kernels.cpu.conv import passes, staging
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.maps import with_dense_channels
from mlfast.kernels.cpu.recording import recording_into
from mlfast.kernels.cpu.sums import sum_pixels
from mlfast.kernels.epilogue import Epilogue, Pool
from mlfast.ops.checks import check_fits
from mlfast.ops.conv.arguments import image_shape, read_geometry

#: Given a result's shape and the axis of its channels, from the end, returns the tensor to fill.
type Destination = Callable[[Sequence[int], int], Tensor]

_ROLES = {
    Operator.ADD: "shift",
    Operator.SUBTRACT: "centre",
    Operator.MULTIPLY: "factor",
    Operator.DIVIDE: "divisor",
}


def as_tensor(value: Any) -> Any:
    """A pinned weight that is read as it is becomes a constant of the recording."""
    return value.copy() if isinstance(value, Pin) else value


def _dense_pixels(value: Any, axis: int) -> Tensor:
    return with_dense_channels(as_pixels(as_tensor(value), axis))


def _line(value: Any, channels: int, dtype: torch.dtype) -> Tensor:
    """A number or a tensor that is broadcast along the channels, as one value for each."""
    if value is None:
        return absent(dtype, 1)
    value = as_tensor(value)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=dtype, device="cpu")
    return value.squeeze().expand(channels)


def _parts(affine: op.BatchNorm | op.PerChannel) -> dict[str, Any]:
    """By the fields of `normalisation.Affine`."""
    if isinstance(affine, op.PerChannel):
        return {_ROLES[affine.operator]: affine.other}
    statistics = {"centre": affine.mean, "variance": affine.variance, "eps": affine.eps}
    return statistics | {"factor": affine.weight, "shift": affine.bias}


def _scale_and_bias(
    bias: Any, affines: Sequence[Any], channels: int, dtype: torch.dtype
) -> tuple[Any, Any]:
    """Contiguous, or None. They are worked out now if all that they depend on is pinned."""
    scale, bias = None, None if bias is None else _line(bias, channels, dtype)
    is_ready = affines or bias is None or bias.is_contiguous()
    for parts in map(_parts, affines) if is_ready else [{}]:
        roles = normalisation.Affine._fields[:-1]
        lines = {role: _line(parts.get(role), channels, dtype) for role in roles}
        is_known = not any(x is not None and x.is_meta for x in (scale, bias, *lines.values()))
        with recording_into(None) if is_known else contextlib.nullcontext():
            then = normalisation.Affine(**lines, eps=float(parts.get("eps", 0)))
            scale, bias = normalisation.compose(scale, bias, then, channels)
    return scale, bias


def _weight(value: Any, as_taps: Callable[[Tensor], Tensor], key: Hashable) -> passes.Weight:
    if not isinstance(value, Pin):
        return passes.Weight(as_taps(value))

    def keep(form: Hashable, pack: Callable[[Tensor], Any]) -> Any:
        with recording_into(None):
            return value.form((key, form), lambda weight: pack(as_taps(weight)))

    return passes.Weight(as_taps(torch.empty(value.shape, device="meta")), keep)


def _sink(chain: op.Chain, bias: Any, out: Tensor, shape: Sequence[int], pool: Pool) -> Any:
    axis = chain.axis or -1
    scale, bias = _scale_and_bias(bias, chain.affines, shape[axis], out.dtype)
    residual = (
        None
        if chain.residual is None
        else _dense_pixels(as_tensor(chain.residual).expand(shape), axis)
    )
    epilogue = Epilogue(chain.activation, chain.merge, pool)
    return passes.make_sink(as_pixels(out, axis), epilogue, scale, bias, residual)


def _convolve(chain: op.Chain, conv: op.Convolve, destination: Destination) -> Tensor:
    input, axes, axis = as_tensor(conv.input), conv.axes, -1 - conv.axes
    weight_shape = *conv.weight.shape[:2], *(1, *conv.weight.shape[2:])[-2:]
    geometry = read_geometry(axes, weight_shape[2:], *conv.options)
    problem = geometry.problem(input.dtype, image_shape(input, axes), weight_shape)
    size = (problem.size if geometry.is_transposed else problem.out_size)[-axes:]
    shape = *input.shape[:axis], geometry.filters(weight_shape), *size
    check_fits("the convolution", problem.outputs, absent(input.dtype, 1))

    pooled = chain.pooling
    if pooled is None:
        out, pool = destination(shape, axis), Pool.NONE
    elif axes == 2 and all(windows.on_axis(pooled.window, side) == 2 for side in (-2, -1)):
        out, pool = destination((*shape[:-2], size[0] // 2, size[1] // 2), axis), pooled.kind
    else:
        unpooled = _convolve(
            chain._replace(pooling=None),
            conv,
            functools.partial(layouts.dense_temporary, input.dtype),
        )
        return lower(pooled._replace(input=unpooled), destination)

    def as_taps(weight: Tensor) -> Tensor:
        return passes.taps_of(weight if axes == 2 else weight.unsqueeze(2), geometry.groups)

    convolve = passes.convolve_transposed if geometry.is_transposed else passes.convolve
    source, weight = (
        staging.bare_source(as_pixels(input, axis)),
        _weight(conv.weight, as_taps, geometry[3::2]),
    )
    convolve(problem, source, weight, _sink(chain, conv.bias, out, shape, pool))
    return out


def _dense(chain: op.Chain, dense: op.Dense, destination: Destination) -> Tensor:
    """A 1 x 1 convolution."""
    input, filters = as_tensor(dense.input), dense.weight.shape[dense.is_transposed]
    out, pixels = destination((*input.shape[:-1], filters), -1), as_pixels(input, -1)
    images, rows, columns, channels = pixels.shape
    problem = Problem(
        input.dtype, images, 1, channels, filters, (rows, columns), (rows, columns), (1, 1)
    )

    def as_taps(weight: Tensor) -> Tensor:
        return (weight if dense.is_transposed else weight.T)[None, None, None]

    weight, sink = (
        _weight(dense.weight, as_taps, dense.is_transposed),
        _sink(chain, dense.bias, out, out.shape, Pool.NONE),
    )
    passes.convolve(problem, staging.bare_source(pixels), weight, sink)
    return out


def _map(chain: op.Chain, input: Tensor, destination: Destination) -> Tensor:
    axis = chain.axis or layouts.dense_axis(input)
    out, gates = destination(input.shape, axis), None
    match chain.affines:
        case [op.PerChannel(_, Tensor() | Pin() as factor, Operator.MULTIPLY, int())] if (
            len(factor.shape) == input.ndim and axis == 1 - input.ndim
        ):
            factor = as_tensor(factor).expand(-1, input.shape[1], *factor.shape[2:])
            gates = _dense_pixels(factor, axis)[:, 0, 0].expand(len(input), -1)
            chain = chain._replace(affines=())
    sink = _sink(chain._replace(axis=axis), None, out, input.shape, Pool.NONE)
    maps.map_pixels(_dense_pixels(input, axis), sink.residual, sink.finish, sink.out, gates)
    return out


@functools.singledispatch
def lower(operation: Any, destination: Destination) -> Tensor:
    """Launch `operation`, and return its result."""
    raise NotImplementedError(type(operation).__name__)


@lower.register
def _chain(chain: op.Chain, destination: Destination) -> Tensor:
    if isinstance(chain.start, op.Convolve):
        return _convolve(chain, chain.start, destination)
    if isinstance(chain.start, op.Dense):
        return _dense(chain, chain.start, destination)
    return _map(chain, as_tensor(chain.start.input), destination)


def _pool(
    input: Tensor, axes: int, find: Callable[[int, int], Any], kind: Pool, destination: Destination
) -> Tensor:
    """`find(length, axis)` gives the windows along one axis."""
    tables, axis = [find(input.shape[side], side) for side in range(-axes, 0)], -1 - axes
    out = destination((*input.shape[:-axes], *(len(each.table) for each in tables)), axis)
    down, across = [windows.single_row(), *tables][-2:]
    pooling.pool(_dense_pixels(input, axis), down, across, kind == Pool.MAX, as_pixels(out, axis))
    return out


@lower.register
def _pooling(step: op.Pooling, destination: Destination) -> Tensor:
    find = functools.partial(windows.pooling_windows, step)
    return _pool(as_tensor(step.input), step.axes, find, step.kind, destination)


@lower.register
def _adaptive_pooling(step: op.AdaptivePooling, destination: Destination) -> Tensor:
    if step.kind == Pool.AVERAGE and all(
        windows.on_axis(step.size, side) == 1 for side in (-2, -1)
    ):
        return lower(op.Mean(step.input, None, keeps_axes=True), destination)
    find = functools.partial(windows.adaptive_windows, step)
    return _pool(as_tensor(step.input), step.axes, find, step.kind, destination)


@lower.register
def _mean(step: op.Mean, destination: Destination) -> Tensor:
    input = as_tensor(step.input)
    shape = *input.shape[:2], *[1] * (input.ndim - 2) * step.keeps_axes
    out = destination(shape, 1 - len(shape))
    share = input.shape[0] * input.shape[1] / input.numel()
    sum_pixels(_dense_pixels(input, 1 - input.ndim), as_pixels(out, 1 - out.ndim)[:, 0, 0], share)
    return out


@lower.register
def _resample(step: op.Resample, destination: Destination) -> Tensor:
    input = as_tensor(step.input)
    axes, axis = input.ndim - 2, 1 - input.ndim
    if step.mode.startswith("nearest"):
        return _pool(
            input, axes, functools.partial(windows.nearest_windows, step), Pool.MAX, destination
        )
    tables = [
        windows.neighbours(step, input.shape[side], side, input.dtype) for side in range(-axes, 0)
    ]
    out = destination((*input.shape[:2], *(len(each.inputs) for each in tables)), axis)
    single_row = windows.neighbours(step._replace(size=1, factor=None), 1, -1, input.dtype)
    down, across = [single_row, *tables][-2:]
    resampling.interpolate(_dense_pixels(input, axis), down, across, as_pixels(out, axis))
    return out


@lower.register
def _layer_norm(step: op.LayerNorm, destination: Destination) -> Tensor:
    input = as_tensor(step.input)
    out = destination(input.shape, -1)
    scale, bias = (
        x if x is None else _dense_pixels(x, -1)[0, 0, 0] for x in (step.weight, step.bias)
    )
    normalisation.layer_norm(
        _dense_pixels(input, -1), scale, bias, float(step.eps), as_pixels(out, -1)
    )
    return out


@lower.register
def _pad(step: op.Pad, destination: Destination) -> Tensor:
    input, (left, right, top, bottom) = as_tensor(step.input), [*step.widths, 0, 0, 0, 0][:4]
    shape, axis = list(input.shape), 1 - input.ndim
    shape[-1], shape[-2] = shape[-1] + left + right, shape[-2] + top + bottom
    out = destination(shape, axis)
    staging.copy_window(as_pixels(input, axis), (top, left), as_pixels(out, axis))
    return out
