"""Sums over pixels. They are taken in shares that the shapes alone decide, so that the number of
threads cannot change their rounding.
"""

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.maps import as_long_rows
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import lanes
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part

_RUN = 512  # values in one task of the final sum
_SHARE_PIXELS = 128  # a float32 sum keeps its digits over so many
_MOST_SHARES = 256
_SHORT_SUM = 16  # pixels, whose lines stay in L1 while each vector of channels has its turn


@jit
def _add_shares(task: int, shares: View, factor: float, out: View) -> None:
    across, width = ceil_div(out.shape[1], _RUN), lanes(out)
    problem, start = task // across, task % across * _RUN
    for first in range(start, min(start + _RUN, out.shape[1]), width):
        terms = shares[problem, :, first:]
        total = load_part(terms[0], width)
        for share in range(1, len(terms)):
            total += load_part(terms[share], width)
        store_part(out[problem, first:], total * factor)


def add_shares(shares: Tensor, out: Tensor, factor: float = 1.0) -> None:
    """`out = factor * shares.sum(1)`, for (problems, shares, contiguous values)."""
    tasks, cost = len(out) * ceil_div(out.shape[1], _RUN), 4 * _RUN * shares.shape[1]
    launch(_add_shares, shares, factor, out, tasks=tasks, cost=cost)


@jit
def _sum_share(task: int, images: View, shares: View) -> None:
    image, share, width = task // shares.shape[1], task % shares.shape[1], lanes(images)
    totals, columns = shares[image, share], images.shape[2]
    start, end = share_of(images.shape[1] * columns, share, shares.shape[1])
    pixel = start
    while pixel < end:
        run = images[image, pixel // columns, pixel % columns :][: min(end - pixel, _SHORT_SUM)]
        for first in range(0, len(totals), width):
            total = load_part(run[0, first:], width)
            for index in range(1, len(run)):
                total += load_part(run[index, first:], width)
            if pixel > start:
                total += load_part(totals[first:], width)
            store_part(totals[first:], total)
        pixel += len(run)


def sum_pixels(images: Tensor, out: Tensor, factor: float = 1.0) -> None:
    """Fill `out`, (images, channels) or (1, channels), with `factor` times their pixels' sum."""
    (images,) = as_long_rows(images, joins_images=len(out) == 1)
    count, rows, columns, channels = images.shape
    wanted = min(2 * ceil_div(rows * columns, 2 * _SHARE_PIXELS), _MOST_SHARES, rows * columns)
    shares = temporary(images, count, wanted, channels)
    cost = 4 * rows * columns * channels // wanted
    launch(_sum_share, images, shares, tasks=count * wanted, cost=cost)
    add_shares(shares.view(len(out), -1, channels), out, factor)
