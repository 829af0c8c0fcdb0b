"""The gradients of pooling and interpolation. Each input gathers from the outputs that read it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.maps import count_runs, locate_run, run_length
from mlfast.kernels.cpu.pooling import Windows
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.resampling import Neighbours
from mlfast.kernels.cpu.simd import broadcast, convert, lanes, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part, vectors

_REGISTERS = 2
_OUTPUT, _MEMBER = range(2)


class Readers(NamedTuple):
    """Along one axis, the outputs that read each input."""

    starts: View  # (inputs + 1,): where each input's entries start
    entries: View  # (entries, 2): the output, and which member of its window the input is
    weights: View  # (entries,)
    widest: int  # members in a window


def _readers(length: int, reads: list[tuple[int, int, int, float]], dtype: torch.dtype) -> Readers:
    """From (input, output, member, weight)."""
    inputs, outputs, members, weights = zip(*sorted(reads), strict=True)
    starts = torch.from_numpy(np.searchsorted(inputs, range(length + 1)))
    entries = torch.from_numpy(np.stack((outputs, members), 1))
    return Readers(
        starts, entries, torch.tensor(weights, dtype=dtype, device="cpu"), max(members) + 1
    )


def window_readers(
    windows: Windows, length: int, dtype: torch.dtype, is_max: bool = False
) -> Readers:
    """For an axis of this length."""
    reads = [
        (first + member * windows.step, output, member, 1 if is_max else 1 / divisor)
        for output, (first, count, divisor) in enumerate(windows.table.tolist())
        for member in range(count)
    ]
    return _readers(length, reads, dtype)


def neighbour_readers(neighbours: Neighbours, length: int) -> Readers:
    """For an axis of this length."""
    rows = zip(neighbours.inputs.tolist(), neighbours.weights.tolist(), strict=True)
    reads = [
        (inputs[side], output, side, weights[side])
        for output, (inputs, weights) in enumerate(rows)
        for side in range(2)
    ]
    return _readers(length, reads, neighbours.weights.dtype)


@jit
def _pool_winners_run(
    task: int,
    images: View,
    down: Windows,
    across: Windows,
    widest: int,
    out: View,
    winners: View,
    length: int,
) -> None:
    image, row, start = locate_run(task, out, length)
    top, rows, width = down.table[row, 0], down.table[row, 1], lanes(out, _REGISTERS)
    for column in range(start, min(start + length, out.shape[2])):
        left, columns = across.table[column, 0], across.table[column, 1]
        for first in range(0, out.shape[3], width):
            window = images[image, top:, left:, first:]
            best = broadcast(-math.inf, vectors(out, width))
            winner = convert(broadcast(0, best), np.int32)
            for i in range(rows):
                for j in range(columns):
                    value = load_part(window[i * down.step, j * across.step], width)
                    wins = (value > best) | (value != value)
                    best, winner = where(wins, value, best), where(wins, i * widest + j, winner)
            store_part(out[image, row, column, first:], best)
            store_part(winners[image, row, column, first:], convert(winner, winners))


def pool_with_winners(images: Tensor, down: Windows, across: Windows, out: Tensor) -> Tensor:
    """Fill `out` with each window's largest value. Returns which member that is, as torch picks."""
    tallest, widest = (int(windows.table[:, 1].max()) for windows in (down, across))
    dtype = torch.uint8 if tallest * widest <= 256 else torch.int32
    winners, length = temporary(out, *out.shape, dtype=dtype), run_length(out)
    cost = 8 * tallest * widest * min(length, out.shape[2]) * out.shape[3]
    arguments = images, down, across, widest, out, winners, length
    launch(_pool_winners_run, *arguments, tasks=count_runs(out, length), cost=cost)
    return winners


@jit
def _spread_run(
    task: int,
    gradient: View,
    winners: View,
    down: Readers,
    across: Readers,
    added: View,
    out: View,
    length: int,
) -> None:
    image, row, start = locate_run(task, out, length)
    width = lanes(out, _REGISTERS)
    for column in range(start, min(start + length, out.shape[2])):
        for first in range(0, out.shape[3], width):
            total = broadcast(0, vectors(out, width))
            if len(added) > 0:
                total = load_part(added[image, row, column, first:], width)
            for i in range(down.starts[row], down.starts[row + 1]):
                y, above = down.entries[i, _OUTPUT], down.entries[i, _MEMBER] * across.widest
                for j in range(across.starts[column], across.starts[column + 1]):
                    x = across.entries[j, _OUTPUT]
                    value = load_part(gradient[image, y, x, first:], width)
                    if len(winners) > 0:
                        winner = load_part(winners[image, y, x, first:], width)
                        total += where(winner == above + across.entries[j, _MEMBER], value, 0)
                    else:
                        total += value * (down.weights[i] * across.weights[j])
            store_part(out[image, row, column, first:], total)


def spread(
    gradient: Tensor,
    winners: Tensor | None,
    down: Readers,
    across: Readers,
    added: Tensor | None,
    out: Tensor,
) -> None:
    """Fill `out` with the inputs' gradient, plus `added`. All have dense channels."""
    winners = absent(torch.uint8, 4) if winners is None else winners
    added, length = absent(out.dtype, 4) if added is None else added, run_length(out)
    reads = len(down.entries) * len(across.entries) // (out.shape[1] * out.shape[2])
    cost = 8 * (1 + reads) * min(length, out.shape[2]) * out.shape[3]
    arguments = gradient, winners, down, across, added, out, length
    launch(_spread_run, *arguments, tasks=count_runs(out, length), cost=cost)
