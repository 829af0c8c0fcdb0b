"""Direct convolution for so few filters that most of a panel would be empty.

Each column of the kernel is applied as a kernel of its own, all side by side in the panels. Their
results are then shifted into place and added. This serves the input gradient of a first layer.
"""

from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv import direct
from mlfast.kernels.cpu.conv.algorithm import Algorithm, Work
from mlfast.kernels.cpu.conv.layer import Buffers, Layer, make_layer, plan_buffers, read_inputs
from mlfast.kernels.cpu.conv.sink import Sink, finish_strip
from mlfast.kernels.cpu.conv.strips import STRIP_ROWS, Geometry, Source, fits_strips, locate
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.gemm.tiles import panel_width, tileable
from mlfast.kernels.cpu.maps import copy_images
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import lanes
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import vectors

_LONGEST_SUM = 1024  # products in one register, beyond which float32 loses digits


@jit
def _folded_strip(index: int, layer: Layer, buffers: Buffers) -> None:
    strip, (kernel, stride, padding) = locate(layer.grid, index), layer.geometry
    read_inputs(layer, strip, buffers)
    one_column, columns = Geometry((kernel[0], 1), stride, padding), strip.columns + kernel[1] - 1
    direct.convolve(buffers.window, layer.taps, one_column, strip.rows, columns, buffers.sums)
    channels, sums = layer.sink.out.shape[3], vectors(buffers.sums)
    for row in range(strip.rows):
        for column in range(strip.columns):
            for group in range(ceil_div(channels, lanes(buffers.sums))):
                total = sums[row, column, group]
                for j in range(1, kernel[1]):
                    total += vectors(buffers.sums[row, column + j, j * channels :])[group]
                sums[row, column, group] = total
    finish_strip(buffers.sums, strip, layer.sink, buffers.staging)


def _supports(problem: Problem) -> bool:
    return (
        fits_strips(problem)
        and problem.stride[1] == 1 < problem.kernel[1]
        and problem.filters < lane_count(problem.dtype)
        and problem.kernel[0] * problem.channels <= _LONGEST_SUM
    )


def _work(problem: Problem) -> Work:
    (rows, columns), (height, width) = problem.out_size, problem.kernel
    folded = problem._replace(
        filters=width * problem.filters,
        channels=round_up(problem.channels, lane_count(problem.dtype)),
        out_size=(rows, columns + width - 1),
        kernel=(height, 1),
    )
    return direct.FORWARD.work(folded) | {"shifts": problem.pixels * width}


def _pack(problem: Problem, taps: Tensor) -> Tensor:
    """(panels, kernel rows, channels, (kernel column, filter))."""
    (height, width), channels, filters = problem.kernel, problem.channels, problem.filters
    ordered = pack_panels(taps, filters, is_reversed=problem.is_mirrored)
    rows = ordered.view(height, width, channels, filters).transpose(1, 2)
    side_by_side = temporary(taps, *rows.shape)
    copy_images(rows, side_by_side)
    depth = round_up(channels, lane_count(taps.dtype))
    return pack_panels(side_by_side.flatten(2), panel_width(taps.dtype), depth=depth)


def _run(problem: Problem, source: Source, taps: Tensor, sink: Sink) -> None:
    layer = make_layer(problem, source, taps, sink, STRIP_ROWS)
    (panel_count, _, channels, width), grid = taps.shape, layer.grid
    columns = tileable(grid.strip_columns + problem.kernel[1] - 1)
    filters = (panel_count + 1) * width  # the last column's vector reaches past its filters
    buffers = plan_buffers(taps.dtype, layer.geometry, grid, channels, columns, filters)
    cost = 2 * grid.tile * columns * taps.numel()
    launch(_folded_strip, layer, buffers, tasks=grid.strips, cost=cost)


FORWARD = Algorithm("folded", _supports, _work, _pack, _run, is_staged=True)
