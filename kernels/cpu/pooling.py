"""Pooling over any windows of channels-last images. Tables say where each window lies."""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.maps import count_runs, locate_run, run_length
from mlfast.kernels.cpu.simd import broadcast, lanes, where
from mlfast.kernels.cpu.target import VECTOR_BITS
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part, vectors

_REGISTERS = 2 if VECTOR_BITS == 512 else 4  # a window's loops are short, so each step does more


class Windows(NamedTuple):
    """Along one axis."""

    table: View  # (outputs, 3): the first input, how many there are, and what divides their sum
    step: int


@jit
def _pool_run(
    task: int, images: View, down: Windows, across: Windows, is_max: bool, out: View, length: int
) -> None:
    image, row, start = locate_run(task, out, length)
    top, rows, height = down.table[row, 0], down.table[row, 1], down.table[row, 2]
    for column in range(start, min(start + length, out.shape[2])):
        left, columns = across.table[column, 0], across.table[column, 1]
        area = height * across.table[column, 2]
        for first in range(0, out.shape[3], lanes(out, _REGISTERS)):
            window = images[image, top:, left:, first:]
            result = broadcast(-math.inf if is_max else 0, vectors(out, lanes(out, _REGISTERS)))
            for i in range(rows):
                for j in range(columns):
                    value = load_part(window[i * down.step, j * across.step], len(result))
                    if is_max:
                        result = where((value > result) | (value != value), value, result)
                    else:
                        result += value
            store_part(out[image, row, column, first:], result if is_max else result / area)


def pool(images: Tensor, down: Windows, across: Windows, is_max: bool, out: Tensor) -> None:
    """Fill `out` with each window's largest value, which is NaN if any is, or with its average."""
    length, area = run_length(out), max(images[0].numel() // out[0].numel(), 4)
    cost = 8 * area * min(length, out.shape[2]) * out.shape[3]
    tasks = count_runs(out, length)
    launch(_pool_run, images, down, across, is_max, out, length, tasks=tasks, cost=cost)
