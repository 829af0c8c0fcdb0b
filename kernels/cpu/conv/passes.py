"""The passes of a convolution, each by the algorithm that suits it.

Images are indexed (image, row, column, channel), and a weight is seen as its `taps_of`.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.convolution import Problem, phases
from mlfast.kernels.cpu.conv import choice, staging
from mlfast.kernels.cpu.conv.algorithm import Algorithm
from mlfast.kernels.cpu.conv.choice import Setting
from mlfast.kernels.cpu.conv.sink import Sink
from mlfast.kernels.cpu.conv.strips import MAX_POOL, NO_POOL, Source
from mlfast.kernels.cpu.epilogue import absent, make_finish
from mlfast.kernels.cpu.maps import has_dense_channels, with_dense_channels
from mlfast.kernels.cpu.norm.moments import channel_moments, moments_of_powers
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.stages import Rows, Stage, launch_stage
from mlfast.kernels.cpu.sums import sum_pixels
from mlfast.kernels.epilogue import Epilogue

_STAGED_BYTES = 1 << 21  # of images that pass through temporaries at a time, and so stay in cache
_MOST_BATCHES = 64
_FEWEST_MEASURED = 4096  # pixels, whose places are then enough tasks for any threads


class Weight(NamedTuple):
    """A weight, and what becomes of its packed forms."""

    taps: Tensor
    #: `keep(key, pack)` gives `pack(taps)`, worked out only once. None if the weight may change.
    keep: Callable[[Hashable, Callable[[Tensor], Any]], Any] | None = None


class Gradients(NamedTuple):
    """Where the gradients go that are wanted."""

    input: Sink | None = None
    taps: Tensor | None = None
    bias: Tensor | None = None


def taps_of(weight: Tensor, groups: int) -> Tensor:
    """A weight of torch's, as (group, row, column, channel, filter)."""
    return weight.unflatten(0, (groups, -1)).permute(0, 3, 4, 2, 1)


def make_sink(
    out: Tensor,
    epilogue: Epilogue,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Sink:
    """`scale` and `bias` are contiguous."""
    return Sink(
        out,
        absent(torch.uint8, 4) if mask is None else mask,
        absent(out.dtype, 4) if residual is None else residual,
        make_finish(out.dtype, epilogue, scale, bias),
        epilogue.pool,
        absent(torch.float64, 3),
    )


def _some_images(operand: Any, images: slice) -> Any:
    """A `Source` or a `Sink`, for a part of the batch."""
    return type(operand)(*(x[images] if isinstance(x, Tensor) else x for x in operand))


def _as_stage(
    algorithm: Algorithm, problem: Problem, pixels: Tensor, packed: Any, sink: Sink
) -> Stage:
    def launch(pixels: Tensor, residual: Tensor, out: Tensor, padding: int) -> None:
        part = problem._replace(
            images=len(out),
            size=(pixels.shape[1], problem.size[1]),
            out_size=(out.shape[1], problem.out_size[1]),
            padding=(padding, problem.padding[1]),
        )
        outputs = sink._replace(out=out, residual=residual)
        algorithm.run(part, staging.bare_source(pixels), packed, outputs)

    extent = (problem.kernel[0] - 1) * problem.dilation[0] + 1
    rows = Rows(extent, problem.stride[0], problem.padding[0])
    return Stage(launch, pixels, sink.residual, sink.out, rows)


def _setting(problem: Problem, source: Source, weight: Weight, sink: Sink) -> Setting:
    is_planar = not has_dense_channels(sink.out) or (
        not has_dense_channels(source.pixels) and problem.channels * problem.groups > 4
    )
    is_masked = len(source.mask) + len(sink.mask) > 0 or sink.pool != NO_POOL
    return Setting(is_planar, is_masked, packs_weight=weight.keep is None)


def _convolve(
    problem: Problem, source: Source, weight: Weight, view: Callable[[Tensor], Tensor], sink: Sink
) -> None:
    is_planar, is_masked, _ = setting = _setting(problem, source, weight, sink)
    algorithm = choice.cheapest(choice.FORWARD, problem, setting)

    def pack(taps: Tensor) -> Any:
        return algorithm.pack(problem, view(taps))

    if weight.keep is None:
        packed = pack(weight.taps)
    else:
        viewed = view(weight.taps)
        key = algorithm.name, viewed.shape, viewed.stride(), viewed.storage_offset()
        packed = weight.keep((*key, problem.stride, problem.is_mirrored), pack)
    if (
        algorithm.is_uniform
        and not is_masked
        and not is_planar
        and staging.takes_whole_pixels(sink)
    ):
        launch_stage(_as_stage(algorithm, problem, source.pixels, packed, sink))
        return
    if algorithm.is_staged:
        algorithm.run(problem, source, packed, sink)
        return

    is_direct, at_once = staging.takes_whole_pixels(sink), problem.images
    if is_planar or is_masked:
        image_bytes = (problem.inputs + problem.outputs) // at_once * problem.dtype.itemsize
        budget = max(_STAGED_BYTES, 4 * problem.weights * problem.dtype.itemsize)
        at_once = max(budget // image_bytes, 1 + at_once // _MOST_BATCHES)
    for first in range(0, problem.images, at_once):
        inputs, outputs = (_some_images(x, slice(first, first + at_once)) for x in (source, sink))
        part = problem._replace(images=len(outputs.out))
        inputs = staging.bare_source(staging.unmasked(inputs, problem.size))
        if is_direct:
            algorithm.run(part, inputs, packed, outputs)
        else:
            sums = staging.vector_padded(sink.out, part.images, part.out_size, sink.out.shape[3])
            if problem.groups == 1:  # its packed filters fill whole vectors, which store faster
                part = part._replace(filters=sums.shape[3])
            written = sums[..., : part.groups * part.filters]
            algorithm.run(part, inputs, packed, make_sink(written, Epilogue()))
            staging.drain(sums, outputs)


def convolve(problem: Problem, source: Source, weight: Weight, sink: Sink) -> None:
    """The forward pass."""
    _convolve(problem, source, weight, lambda taps: taps, sink)


def convolve_and_measure(
    problem: Problem, source: Source, weight: Weight, sink: Sink, moments: Tensor
) -> None:
    """`convolve` into contiguous images, and fill in their `channel_moments`.

    The epilogue sums its outputs while they are in cache. It has no origin to sum around, which
    float32 sums in float64 do not miss. Few outputs stay in cache anyway.
    """
    setting = _setting(problem, source, weight, sink)
    places = choice.cheapest(choice.FORWARD, problem, setting).places
    is_worthwhile = problem.dtype == torch.float32 and problem.pixels >= _FEWEST_MEASURED
    if places is None or not is_worthwhile or setting.is_planar or setting.is_masked:
        convolve(problem, source, weight, sink)
        channel_moments(sink.out, moments)
        return
    totals = temporary(moments, places(problem), *moments.shape)
    convolve(problem, source, weight, sink._replace(totals=totals))
    moments_of_powers(totals, problem.pixels, moments)


def convolve_transposed(problem: Problem, source: Source, weight: Weight, sink: Sink) -> None:
    """From the outputs of `problem` back to its inputs: their gradient, or a transposed layer."""
    parts = phases(problem)
    if len(parts) > 1:  # each would unmask or transpose it again
        source = staging.bare_source(
            with_dense_channels(staging.unmasked(source, problem.out_size))
        )
    for phase, (rows, columns), (tap_rows, tap_columns) in parts:

        def view(taps: Tensor, i: slice = tap_rows, j: slice = tap_columns) -> Tensor:
            return taps[:, i, j].transpose(3, 4)

        out, residual = sink.out[:, rows, columns], sink.residual[:, rows, columns]
        _convolve(phase, source, weight, view, sink._replace(out=out, residual=residual))


def parameter_gradients(
    problem: Problem, inputs: Tensor, source: Source, taps: Tensor, out: Tensor, bias: Tensor | None
) -> None:
    """Fill `out`, which is indexed like `taps`, and `bias` if there is one."""
    problem = problem._replace(is_max_pooled=source.pool == MAX_POOL and len(source.mask) > 0)
    is_planar = not has_dense_channels(source.pixels)
    setting = Setting(is_planar, is_masked=len(source.mask) > 0, packs_weight=True)
    algorithm = choice.cheapest(choice.GRADIENT, problem, setting)
    if not algorithm.is_staged:
        source = staging.bare_source(staging.unmasked(source, problem.out_size))
    algorithm.run(problem, inputs, source, taps, out, bias)


def gradients(
    problem: Problem,
    is_transposed: bool,
    inputs: Tensor,
    taps: Tensor,
    source: Source,
    out: Gradients,
) -> None:
    """The backward pass of a layer. The inputs' gradient comes last, as it is needed next."""
    bias = out.bias
    if out.taps is not None and is_transposed:  # the operands are in each other's roles
        operands = source.pixels, staging.bare_source(inputs)
        parameter_gradients(problem, *operands, taps, out.taps, None)
    elif out.taps is not None:
        parameter_gradients(problem, inputs, source, taps, out.taps, bias)
        bias = None
    if bias is not None:
        sum_pixels(with_dense_channels(staging.unmasked(source, problem.out_size)), bias[None])
    if out.input is not None:
        run = convolve if is_transposed else convolve_transposed
        run(problem._replace(is_gradient=True), source, Weight(taps), out.input)
