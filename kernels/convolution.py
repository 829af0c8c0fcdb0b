"""The description of a convolution, for ops and kernels of every device alike."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mlfast.kernels.sizes import ceil_div

type Pair = tuple[int, int]  # vertical, horizontal


class Problem(NamedTuple):
    """One convolution. A signal is an image of one row."""

    dtype: torch.dtype
    images: int
    groups: int
    channels: int  # in each group
    filters: int  # in each group
    size: Pair
    out_size: Pair  # before any pooling
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # before the first pixel; whatever lies past the last is 0 too
    dilation: Pair = (1, 1)
    is_mirrored: bool = False  # the kernel is applied back to front
    is_gradient: bool = False  # its inputs are gradients, where any range of sizes is normal
    is_max_pooled: bool = False  # known for the weight's gradient: 2 x 2 max pooling follows

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def pixels(self) -> int:
        """Of all outputs."""
        return self.images * self.out_size[0] * self.out_size[1]

    @property
    def weights(self) -> int:
        return self.groups * self.taps * self.channels * self.filters

    @property
    def inputs(self) -> int:
        return self.images * self.size[0] * self.size[1] * self.groups * self.channels

    @property
    def outputs(self) -> int:
        return self.pixels * self.groups * self.filters


class Phase(NamedTuple):
    """The outputs of a transposed convolution that meet the same taps of its kernel."""

    problem: Problem  # at stride 1
    outputs: tuple[slice, slice]
    taps: tuple[slice, slice]


class _AxisPhase(NamedTuple):
    length: int
    kernel: int
    padding: int
    dilation: int
    outputs: slice
    taps: slice


def _axis_phases(problem: Problem, axis: int) -> Iterator[_AxisPhase]:
    stride, padding, dilation = problem.stride[axis], problem.padding[axis], problem.dilation[axis]
    step, kernel = stride // math.gcd(stride, dilation), problem.kernel[axis]
    for start in range(min(stride, problem.size[axis])):
        taps = [tap for tap in range(kernel) if (tap * dilation - padding - start) % stride == 0]
        yield _AxisPhase(
            length=ceil_div(problem.size[axis] - start, stride),
            kernel=len(taps),
            padding=(taps[-1] * dilation - padding - start) // stride if taps else 0,
            dilation=step * dilation // stride,
            outputs=slice(start, None, stride),
            taps=slice(taps[0] if taps else kernel, None, step),
        )


def phases(problem: Problem) -> list[Phase]:
    """The transpose of `problem`, from its outputs back to its inputs, as plain convolutions."""
    found = []
    for down, across in itertools.product(_axis_phases(problem, 0), _axis_phases(problem, 1)):
        phase = problem._replace(
            channels=problem.filters,
            filters=problem.channels,
            size=problem.out_size,
            out_size=(down.length, across.length),
            kernel=(down.kernel, across.kernel),
            stride=(1, 1),
            padding=(down.padding, across.padding),
            dilation=(down.dilation, across.dilation),
            is_mirrored=True,
        )
        found.append(Phase(phase, (down.outputs, across.outputs), (down.taps, across.taps)))
    return found
