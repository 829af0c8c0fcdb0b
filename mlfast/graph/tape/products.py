"""Convolutions and dense layers on a tape, with a residual, ReLU and 2 x 2 pooling."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.graph import layouts, lowering, windows
from mlfast.graph import operations as op
from mlfast.graph.layouts import as_pixels
from mlfast.graph.tape.norms import note_moments
from mlfast.graph.tape.tape import Backward, Tape, like
from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.conv import passes, staging
from mlfast.kernels.cpu.conv.strips import Source
from mlfast.kernels.cpu.maps import with_dense_channels
from mlfast.kernels.cpu.norm.backward import rectify
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.epilogue import IDENTITY, RELU, Epilogue, Merge, Pool
from mlfast.ops.conv.arguments import image_shape, read_geometry

_THIN = 4  # channels, up to which the kernels read planes as fast as pixels


class _Product(NamedTuple):
    problem: Problem
    is_transposed: bool
    axis: int  # of the channels, from the end
    shape: Sequence[int]  # of the sums
    as_taps: Callable[[Tensor], Tensor]


def _convolution(conv: op.Convolve) -> _Product:
    input, axes, axis = conv.input, conv.axes, -1 - conv.axes
    weight_shape = image_shape(conv.weight, axes)
    geometry = read_geometry(axes, weight_shape[2:], *conv.options)
    problem = geometry.problem(input.dtype, image_shape(input, axes), weight_shape)
    size = (problem.size if geometry.is_transposed else problem.out_size)[-axes:]

    def as_taps(weight: Tensor) -> Tensor:
        return passes.taps_of(weight if axes == 2 else weight.unsqueeze(2), geometry.groups)

    shape = *input.shape[:axis], geometry.filters(weight_shape), *size
    return _Product(problem, geometry.is_transposed, axis, shape, as_taps)


def _dense(dense: op.Dense) -> _Product:
    input, filters = dense.input, dense.weight.shape[dense.is_transposed]
    images, rows, columns, channels = as_pixels(input, -1).shape
    size = rows, columns
    problem = Problem(input.dtype, images, 1, channels, filters, size, size, (1, 1))

    def as_taps(weight: Tensor) -> Tensor:
        return (weight if dense.is_transposed else weight.T)[None, None, None]

    return _Product(problem, False, -1, (*input.shape[:-1], filters), as_taps)


def is_one_product(chain: op.Chain) -> bool:
    """Whether `multiply` can do all of it."""
    pooling = chain.pooling
    if (
        pooling
        and [pooling.axes, *(windows.on_axis(pooling.window, x) for x in (-2, -1))] != [2] * 3
    ):
        return False
    is_simple = chain.activation in (IDENTITY, RELU) and chain.merge == Merge.ADD_BEFORE
    return is_simple and not chain.affines and not isinstance(chain.start, op.View)


def _operands(
    start: op.Convolve | op.Dense, product: _Product
) -> tuple[Problem, Source, passes.Weight]:
    source = staging.bare_source(as_pixels(start.input, product.axis))
    return product.problem, source, passes.Weight(product.as_taps(start.weight))


def _line(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else with_dense_channels(as_pixels(bias, -1))[0, 0, 0]


def _pooled(
    start: op.Convolve | op.Dense, product: _Product, residual: Any, kind: Pool, out: Tensor
) -> Tensor:
    """Fill `out`. Returns the mask that stands for the sums, which are never stored."""
    pixels, epilogue = as_pixels(out, product.axis), Epilogue(RELU, pool=kind)
    mask = temporary(out, *pixels.shape, dtype=torch.uint8)
    residual = None if residual is None else as_pixels(residual, product.axis)
    sink = passes.make_sink(pixels, epilogue, None, _line(start.bias), residual, mask)
    passes.convolve(*_operands(start, product), sink)
    return mask


def _measured(tape: Tape, start: op.Convolve | op.Dense, product: _Product) -> Tensor:
    """The sums, whose moments the norm after them will find on the tape."""
    out = layouts.dense_temporary(product.problem.dtype, product.shape, product.axis)
    pixels = as_pixels(out, product.axis)
    moments = temporary(out, 2, pixels.shape[3], dtype=torch.float64)
    sink = passes.make_sink(pixels, Epilogue(), None, _line(start.bias))
    passes.convolve_and_measure(*_operands(start, product), sink, moments)
    note_moments(tape, pixels, moments)
    return out


def multiply(
    tape: Tape, chain: op.Chain, destination: lowering.Destination, is_measured: bool = False
) -> Tensor:
    """Launch a chain that `is_one_product`. It `is_measured` if a training norm follows."""
    start, residual, pooling = chain.start, chain.residual, chain.pooling
    assert not isinstance(start, op.View)
    input, weight, bias = start[:3]
    product = _convolution(start) if isinstance(start, op.Convolve) else _dense(start)
    axis, read = product.axis, input
    if input.stride(axis) != 1 and input.shape[axis] > _THIN:  # once, for both passes
        layouts.copy(input, read := like(input, axis))
    start = start._replace(input=read)
    if pooling is not None:
        *batch, rows, columns = product.shape
        out = destination((*batch, rows // 2, columns // 2), axis)
        mask = _pooled(start, product, residual, pooling.kind, out)
    elif is_measured and not product.is_transposed:
        out = _measured(tape, start, product)
    else:
        out = lowering.lower(chain._replace(start=start), destination)

    def gradient_of_sums(backward: Backward, gradient: Tensor, d_bias: Tensor | None) -> Source:
        pixels = with_dense_channels(as_pixels(gradient, axis))
        if pooling is not None:
            return Source(pixels, mask, pooling.kind)
        if chain.activation == RELU:
            d_sums = as_pixels(backward.room(gradient, axis), axis)
            rectify(pixels, as_pixels(out, axis), d_sums, d_bias)
            pixels = d_sums
        return staging.bare_source(pixels)

    def pull(backward: Backward, gradient: Tensor) -> None:
        d_bias = temporary(bias, len(bias)) if tape.tracks(bias) else None
        source = gradient_of_sums(backward, gradient, d_bias)
        if tape.tracks(residual):
            source = staging.bare_source(staging.unmasked(source, product.problem.out_size))
            backward.add(residual, layouts.from_pixels(source.pixels, residual.shape, axis))
        wanted = passes.Gradients()
        if tape.tracks(input):
            d_input, earlier = like(input, axis), backward.take(input)
            added = None if earlier is None else with_dense_channels(as_pixels(earlier, axis))
            sink = passes.make_sink(as_pixels(d_input, axis), Epilogue(), residual=added)
            wanted = wanted._replace(input=sink)
            backward.add_new(input, d_input)
        if tape.tracks(weight):
            backward.add(weight, d_weight := layouts.temporary_like(weight))
            wanted = wanted._replace(taps=product.as_taps(d_weight))
        if d_bias is not None:
            backward.add(bias, d_bias)
            is_summed = pooling is None and chain.activation == RELU
            wanted = wanted._replace(bias=None if is_summed else d_bias)
        inputs = as_pixels(backward.recall(read) if tape.tracks(weight) else read, axis)
        operands = inputs, product.as_taps(weight), source
        passes.gradients(product.problem, product.is_transposed, *operands, wanted)

    return tape.record(out, (input, weight, bias, residual), pull)
