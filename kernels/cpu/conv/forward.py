"""The direct convolutions. The input gradient is one too, so it runs on the same code."""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv import direct
from mlfast.kernels.cpu.conv.epilogue import finish_strip
from mlfast.kernels.cpu.conv.layer import Layer, Work, plan_work, read_inputs
from mlfast.kernels.cpu.conv.strips import (
    Geometry,
    locate,
)
from mlfast.kernels.cpu.matmul import tileable
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import vectors


@jit
def _direct_strip(index: int, layer: Layer, work: Work) -> None:
    strip = locate(layer.grid, index)
    read_inputs(layer, strip, work)
    direct.convolve(
        work.window, layer.filters.taps, layer.geometry, strip.rows, strip.columns, work.sums
    )
    finish_strip(work.sums, strip, layer.sink, work.staging)


@jit
def _folded_strip(index: int, layer: Layer, work: Work) -> None:
    """`_direct_strip` for few output channels, which would leave most of a panel empty.

    Each column of the kernel is applied as a kernel of its own, all side by side in the panels.
    Their results are then shifted into place and added.
    """
    strip, (kernel, stride, padding) = locate(layer.grid, index), layer.geometry
    read_inputs(layer, strip, work)
    one_column, columns = Geometry((kernel[0], 1), stride, padding), strip.columns + kernel[1] - 1
    direct.convolve(work.window, layer.filters.taps, one_column, strip.rows, columns, work.sums)
    channels, sums = layer.sink.out.shape[3], vectors(work.sums)
    for row in range(strip.rows):
        for column in range(strip.columns):
            for group in range(ceil_div(channels, lanes(work.sums))):
                total = sums[row, column, group]
                for j in range(1, kernel[1]):
                    total += vectors(work.sums[row, column + j, j * channels :])[group]
                sums[row, column, group] = total
    finish_strip(work.sums, strip, layer.sink, work.staging)


def convolve_direct(layer: Layer) -> None:
    """Convolve with any kernel size and stride."""
    taps, grid = layer.filters.taps, layer.grid
    panel_count, _, channels, width = taps.shape
    work = plan_work(
        taps.dtype, layer.geometry, grid, channels, grid.strip_columns, panel_count * width
    )
    launch(
        _direct_strip,
        layer,
        work,
        tasks=grid.strips,
        cost=2 * grid.tile * grid.strip_columns * taps.numel(),
    )


def convolve_folded(layer: Layer) -> None:
    """Convolve at stride 1. The taps are (panels, kernel rows, channels, (kernel column, out))."""
    taps, grid = layer.filters.taps, layer.grid
    panel_count, _, channels, width = taps.shape
    columns = tileable(grid.strip_columns + layer.geometry.kernel[1] - 1)
    # One more panel, because the last column's vector reaches past its channels.
    work = plan_work(taps.dtype, layer.geometry, grid, channels, columns, (panel_count + 1) * width)
    launch(
        _folded_strip, layer, work, tasks=grid.strips, cost=2 * grid.tile * columns * taps.numel()
    )
