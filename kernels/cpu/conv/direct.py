"""Convolution as it is defined, as matrix products on overlapping views of a window.

This serves layers with too few channels to repay Winograd's transforms, and the tiles that Winograd
would get wrong. In a window, the inputs under one row of the kernel are one contiguous run.
"""

from mlfast.kernels.cpu.compiler.jit import subroutine
from mlfast.kernels.cpu.conv.strips import Geometry
from mlfast.kernels.cpu.matmul import multiply_sum, panels, tileable
from mlfast.kernels.cpu.view import View, strided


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
