"""Direct convolution for so few filters that most of a panel would be empty.

Each column of the kernel is applied as a kernel of its own, all side by side in the panels. Their
results are then shifted into place and added. This serves the input gradient of a first layer.
"""

from torch import Tensor

from mlfast.kernels.convolution import Pair, Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv import direct
from mlfast.kernels.cpu.conv.algorithm import Algorithm, Work
from mlfast.kernels.cpu.conv.layer import Buffers, Layer, make_layer, plan_buffers, read_inputs
from mlfast.kernels.cpu.conv.sink import Sink, finish_strip
from mlfast.kernels.cpu.conv.strips import (
    STRIP_ROWS,
    Geometry,
    Source,
    fits_strips,
    locate,
    window_corner,
)
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.gemm.tiles import SHORT_TILE, panel_width
from mlfast.kernels.cpu.maps import copy_images
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import vectors

_LONGEST_SUM = 1024  # products in one register, beyond which float32 loses digits
_FAR = 1 << 40


@jit
def _within(start: int, count: int, span: Pair) -> tuple[int, int]:
    """Which of `count` inputs from `start` on lie in the span."""
    first = min(max(span[0] - start, 0), count)
    return first, max(min(span[1] - start, count), first)


def _spans(problem: Problem) -> tuple[Pair, Pair]:
    """The rows and columns to multiply. A transposed layer's sums have no terms for padding."""
    if problem.is_mirrored:
        return (0, problem.size[0]), (0, problem.size[1])
    return (-_FAR, _FAR), (-_FAR, _FAR)


@jit
def _folded_strip(index: int, layer: Layer, spans: tuple[Pair, Pair], buffers: Buffers) -> None:
    strip, (kernel, stride, padding) = locate(layer.grid, index), layer.geometry
    read_inputs(layer, strip, buffers)
    (top, left), channels = window_corner(layer.geometry, strip), layer.sink.out.shape[3]
    for row in range(strip.rows):
        highest, lowest = _within(top + row * stride[0], kernel[0], spans[0])
        reach = strip.columns + kernel[1] - 1 if highest < lowest else 0
        first, end = _within(left, reach, spans[1])
        window, sums = buffers.window[row * stride[0] + highest :, first:], buffers.sums[row]
        if first < end:
            one_column, taps = Geometry((lowest - highest, 1), stride, padding), layer.taps
            direct.convolve(
                window, taps[:, highest:], one_column, 1, end - first, buffers.sums[row:, first:]
            )
        for column in range(strip.columns):
            total = broadcast(0, vectors(sums))
            for j in range(max(first - column, 0), min(end - column, kernel[1])):
                total += vectors(sums[column + j, j * channels :])[0]
            vectors(sums)[column, 0] = total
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
    (top, bottom), (left, right) = _spans(problem)
    folded = problem._replace(
        filters=width * problem.filters,
        channels=round_up(problem.channels, lane_count(problem.dtype)),
        out_size=(min(rows, bottom - top), min(columns + width - 1, right - left)),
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
    columns = grid.strip_columns + problem.kernel[1] - 1 + SHORT_TILE  # tiles start anywhere
    filters = (panel_count + 1) * width  # the last column's vector reaches past its filters
    buffers = plan_buffers(taps.dtype, layer.geometry, grid, channels, columns, filters)
    cost = 2 * grid.tile * columns * taps.numel()
    launch(_folded_strip, layer, _spans(problem), buffers, tasks=grid.strips, cost=cost)


FORWARD = Algorithm("folded", _supports, _work, _pack, _run, is_staged=True)
