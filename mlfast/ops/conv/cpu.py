"""The kernel ops on the CPU: torch's tensors and options, as the kernels' passes take them."""

from typing import Any

from torch import Tensor

from mlfast.kernels.cpu.conv import passes, staging
from mlfast.kernels.cpu.conv.passes import Weight, make_sink, taps_of
from mlfast.kernels.cpu.conv.strips import Source
from mlfast.kernels.cpu.maps import copy_images
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.epilogue import IDENTITY, RELU, Epilogue, Pool
from mlfast.ops.conv.arguments import Geometry
from mlfast.ops.conv.results import Wanted, empty_gradients, empty_outputs


def pixels(images: Tensor) -> Tensor:
    """torch's (image, channel, row, column), as the kernels index it."""
    return images.permute(0, 2, 3, 1)


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    """`_convolution`."""
    out, mask = empty_outputs(input, weight, bias, residual, *options, new=temporary)
    *fields, relu, pool, _ = options
    geometry, epilogue = Geometry(*fields), Epilogue(RELU if relu else IDENTITY, pool=Pool(pool))
    residual = None if residual is None else pixels(residual)
    convolve = passes.convolve_transposed if geometry.is_transposed else passes.convolve
    convolve(
        geometry.problem(input.dtype, input.shape, weight.shape),
        staging.bare_source(pixels(input)),
        Weight(taps_of(weight, geometry.groups)),
        make_sink(pixels(out), epilogue, None, bias, residual, mask),
    )
    return out, mask


def gradients(
    gradient: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """`_convolution_gradients`."""
    results = empty_gradients(gradient, mask, input, weight, *options, new=temporary)
    (d_input, d_weight, d_bias, d_residual), (*fields, pool, flags) = results, options
    geometry, wanted = Geometry(*fields), Wanted(*flags)
    problem = geometry.problem(input.dtype, input.shape, weight.shape)
    source, taps = Source(pixels(gradient), mask, pool), taps_of(weight, geometry.groups)
    if wanted.residual:
        source = staging.bare_source(staging.unmasked(source, problem.out_size))
        copy_images(source.pixels, pixels(d_residual))
    out = passes.Gradients(
        make_sink(pixels(d_input), Epilogue()) if wanted.input else None,
        taps_of(d_weight, geometry.groups) if wanted.weight or wanted.bias else None,
        d_bias if wanted.bias else None,
    )
    passes.gradients(problem, geometry.is_transposed, pixels(input), taps, source, out)
    return results
