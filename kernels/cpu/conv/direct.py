"""Convolution as it is defined, as matrix products on overlapping views of a window.

This serves layers with too few channels to repay Winograd's transforms, and the tiles that Winograd
would get wrong. In a window, the inputs under one row of the kernel are one contiguous run.
"""

from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.conv import shares
from mlfast.kernels.cpu.conv.algorithm import Algorithm, GradientAlgorithm, Work
from mlfast.kernels.cpu.conv.layer import Buffers, Layer, make_layer, plan_buffers, read_inputs
from mlfast.kernels.cpu.conv.sink import Sink, finish_strip
from mlfast.kernels.cpu.conv.strips import (
    STRIP_ROWS,
    Geometry,
    Source,
    fits_strips,
    locate,
    make_grid,
)
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.gemm.tiles import multiply_sum, panel_width, panels, tileable
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided

_MOST_CHANNELS = 32  # with more, a window outgrows L1, and one sum in registers loses digits


@subroutine
def convolve(
    window: View, taps: View, geometry: Geometry, rows: int, columns: int, sums: View
) -> None:
    """Fill `sums[:rows, : tileable(columns)]`. taps: (panels, taps, channels, panel width)."""
    (kernel_rows, kernel_columns), (down, across), _ = geometry
    _, _, channels, width = taps.shape
    run, outputs = kernel_columns * channels, tileable(columns)
    for panel in range(len(taps)):
        weights = strided(panels(taps[panel]), (kernel_rows, run), (run * width, width))
        for row in range(rows):
            inputs = strided(
                window[row * down],
                (kernel_rows, outputs, run),
                (window.strides[0], across * channels, 1),
            )
            multiply_sum(inputs, weights, panels(sums)[row, :outputs, panel], False)


@subroutine
def correlate(
    window: View, gradient: View, geometry: Geometry, rows: int, columns: int, sums: View
) -> None:
    """Add the weight gradient from `gradient[:rows, :columns]` to `sums`.

    sums: (kernel rows, tileable(kernel columns * channels), output channels).
    """
    _, (down, across), _ = geometry
    strides = (down * window.strides[0], 1, across * window.shape[2])
    for panel in range(panels(gradient).shape[2]):
        for i in range(len(sums)):
            inputs = strided(window[i], (rows, sums.shape[1], columns), strides)
            multiply_sum(
                inputs, panels(gradient)[:rows, :columns, panel], panels(sums)[i, :, panel], True
            )


@jit
def _direct_strip(index: int, layer: Layer, buffers: Buffers) -> None:
    strip = locate(layer.grid, index)
    read_inputs(layer, strip, buffers)
    convolve(buffers.window, layer.taps, layer.geometry, strip.rows, strip.columns, buffers.sums)
    finish_strip(buffers.sums, strip, layer.sink, buffers.staging)


def _supports(problem: Problem) -> bool:
    return fits_strips(problem) and problem.channels <= _MOST_CHANNELS


def _work(problem: Problem) -> Work:
    (rows, columns), lanes = problem.out_size, lane_count(problem.dtype)
    vectors = round_up(problem.filters, panel_width(problem.dtype)) // lanes
    sums = problem.images * rows * tileable(columns) * vectors
    return {
        "products": sums * problem.taps * problem.channels,
        "sums": sums,
        "rows": problem.images * rows * problem.stride[0] * ceil_div(columns, 32),
        "inputs": problem.inputs // problem.channels * ceil_div(problem.channels, lanes),
    }


def _places(problem: Problem) -> int:
    return make_grid(problem.images, *problem.out_size, STRIP_ROWS).strips


def _pack(problem: Problem, taps: Tensor) -> Tensor:
    # A gradient passes through its mask in whole vectors.
    depth = round_up(problem.channels, lane_count(taps.dtype) if problem.is_gradient else 1)
    width = panel_width(taps.dtype)
    return pack_panels(taps, width, depth=depth, is_reversed=problem.is_mirrored)


def _run(problem: Problem, source: Source, taps: Tensor, sink: Sink) -> None:
    layer = make_layer(problem, source, taps, sink, STRIP_ROWS)
    (panel_count, _, channels, width), grid = taps.shape, layer.grid
    buffers = plan_buffers(
        taps.dtype, layer.geometry, grid, channels, grid.strip_columns, panel_count * width
    )
    cost = 2 * grid.tile * grid.strip_columns * taps.numel()
    launch(_direct_strip, layer, buffers, tasks=grid.strips, cost=cost)


@jit
def direct_share(task: int, job: shares.Shares, buffers: shares.StripPair) -> None:
    """Fill a task's sums of the weight's and the bias's gradients."""
    first, end, group, weight, bias = shares.start_task(task, job)
    for i in range(len(weight)):
        clear(weight[i])
    for index in range(first, end):
        strip = locate(job.grid, index)
        shares.read_strip(job, strip, group, buffers, bias)
        correlate(buffers.window, buffers.gradient, job.geometry, strip.rows, strip.columns, weight)


def _run_gradient(
    problem: Problem, inputs: Tensor, gradient: Source, _: Tensor, out: Tensor, bias: Tensor | None
) -> None:
    job, buffers = shares.divide(problem, inputs, gradient, STRIP_ROWS, 1)
    launch(direct_share, job, buffers, tasks=shares.task_count(job), cost=shares.task_cost(job))
    shares.store(job, buffers, out, bias)


FORWARD = Algorithm(
    "direct", _supports, _work, _pack, _run, is_staged=True, places=_places, is_uniform=True
)
GRADIENT = GradientAlgorithm("direct gradient", _supports, _work, _run_gradient, is_staged=True)
