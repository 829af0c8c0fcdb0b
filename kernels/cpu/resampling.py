"""Bilinear interpolation of channels-last images. Tables say what each output lies between."""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.maps import count_runs, locate_run, run_length
from mlfast.kernels.cpu.simd import Vector, lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part


class Neighbours(NamedTuple):
    """Along one axis. Both are (outputs, 2)."""

    inputs: View
    weights: View


@jit
def _between(line: View, across: Neighbours, column: int) -> Vector:
    left, right = (
        load_part(line[across.inputs[column, 0]], lanes(line)),
        load_part(line[across.inputs[column, 1]], lanes(line)),
    )
    return left * across.weights[column, 0] + right * across.weights[column, 1]


@jit
def _interpolate_run(
    task: int, images: View, down: Neighbours, across: Neighbours, out: View, length: int
) -> None:
    image, row, start = locate_run(task, out, length)
    upper, lower = images[image, down.inputs[row, 0]], images[image, down.inputs[row, 1]]
    for column in range(start, min(start + length, out.shape[2])):
        for first in range(0, out.shape[3], lanes(out)):
            value = _between(upper[:, first:], across, column) * down.weights[row, 0]
            value += _between(lower[:, first:], across, column) * down.weights[row, 1]
            store_part(out[image, row, column, first:], value)


def interpolate(images: Tensor, down: Neighbours, across: Neighbours, out: Tensor) -> None:
    """Fill `out`."""
    length = run_length(out)
    tasks, cost = count_runs(out, length), 16 * min(length, out.shape[2]) * out.shape[3]
    launch(_interpolate_run, images, down, across, out, length, tasks=tasks, cost=cost)
