"""Sums of outer products, of which only the lower triangle is multiplied out.

A task owns one segment of one problem's rows, and every `parts`-th panel of the columns.
"""

import sys
from typing import NamedTuple

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy, prefetch_share
from mlfast.kernels.cpu.gemm.tiles import multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.view import View, item_bytes

CHUNK = 128  # rows at a time: two panels of a chunk then fit in half of L1
_CACHED_BYTES, _BAND = 1 << 19, 8
# A long input is cut into segments, for threads to share and to keep float32 sums short.
_MOST_TASKS = 64
_LONGEST_TASK = 1 << 36  # operations, or about a second: Ctrl-C has to wait for a task
_SHORTEST_SEGMENT = 2048  # rows
_MOST_PARTIAL_ENTRIES = 1 << 21  # in all the segments' matrices together


class Split(NamedTuple):
    """How a batch of problems is cut into tasks."""

    batch: int
    segments: int
    segment_rows: int
    parts: int

    @property
    def tasks(self) -> int:
        return self.batch * self.segments * self.parts


class Triangle(NamedTuple):
    """A task's working memory."""

    chunk: View  # (panels, rows, panel width)
    sums: View  # (the task's panels, padded d, panel width)


def split_tasks(
    batch: int, n: int, d: int, dtype: torch.dtype, *, longest: int = sys.maxsize
) -> Split:
    """Segments follow from the shape alone. Parts follow the threads, and change no result."""
    most = min(
        _MOST_TASKS // batch, n // _SHORTEST_SEGMENT, _MOST_PARTIAL_ENTRIES // (batch * d * d)
    )
    segment_rows = round_up(ceil_div(n, 1 << (max(most, 1).bit_length() - 1)), 2 * CHUNK)
    segment_rows = min(segment_rows, longest)
    segments, threads = ceil_div(n, segment_rows), torch.get_num_threads()
    # Each part prepares all columns again, so there are parts only for idle threads or long tasks.
    is_busy = segments * batch >= 4 * threads or segments * batch % threads == 0
    pairs = ceil_div(d, 2 * panel_width(dtype))
    is_half_idle = 2 * segments * batch * pairs <= threads and pairs > 1
    parts = 1 if is_busy else min(threads, 2 * pairs - 1 if is_half_idle else pairs)
    if (cost := min(n, segment_rows) * d * d) > parts * _LONGEST_TASK:
        parts = min(
            round_up(ceil_div(cost, _LONGEST_TASK), threads), ceil_div(d, panel_width(dtype))
        )
    return Split(batch, segments, segment_rows, parts)


def triangle_scratch(dtype: torch.dtype, rows: int, d: int, split: Split) -> Triangle:
    """Room for chunks of `rows` rows."""
    width = panel_width(dtype)
    count = ceil_div(d, width)
    return Triangle(
        Scratch(dtype, (count, rows, width), skew=0),
        Scratch(dtype, (ceil_div(count, split.parts), count * width, width), is_zeroed=False),
    )


def task_cost(n: int, d: int, split: Split) -> int:
    """For `launch`."""
    return min(n, split.segment_rows) * (d + 16) ** 2 // split.parts


@jit
def locate(task: int, split: Split) -> tuple[int, int, int]:
    """A task's (segment, problem, part)."""
    return task // split.parts // split.batch, task // split.parts % split.batch, task % split.parts


@jit
def add_chunk(
    triangle: Triangle, rows: int, d: int, part: int, parts: int, accumulate: bool, upcoming: View
) -> None:
    """Add the outer products of the chunk's first `rows` rows to the sums, or start them.

    `upcoming` is the input for the next chunk, which is fetched meanwhile.
    """
    chunk, width = triangle.chunk[:, :rows], triangle.chunk.shape[2]
    # A chunk that outgrows L2 is read once for a band of panels, and in slices that fit L1.
    band = parts * (_BAND if rows * d * item_bytes(chunk) > _CACHED_BYTES else 1)
    depth = ceil_div(rows, max(rows // CHUNK, 1))
    for first in range(part, len(chunk), band):
        prefetch_share(upcoming, first // band, ceil_div(len(chunk), band))
        for other in range(first, len(chunk)):
            height = tileable(min(width, d - other * width))
            for panel in range(first, min(first + band, other + 1), parts):
                block = panels(triangle.sums)[panel // parts, other * width :, 0][:height]
                for top in range(0, rows, depth):
                    left, right = chunk[other, top:][:depth], panels(chunk)[panel, top:, 0][:depth]
                    multiply(left.T, right, block, accumulate or top > 0)


@jit
def store_sums(triangle: Triangle, part: int, parts: int, out: View) -> None:
    """Write the task's panels, and their mirror images, to the square `out`."""
    d, width = len(out), triangle.chunk.shape[2]
    for panel in range(part, len(triangle.chunk), parts):
        left = panel * width
        sums = triangle.sums[panel // parts, left:d, : d - left]
        copy(sums, out[left:, left:])
        copy(sums[width:].T, out[left:, left + width :])
