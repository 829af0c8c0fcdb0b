"""Deals a graph's edges into rounds of matches, so that threads can move both ends of an edge.

The vertices form blocks. A match holds the edges within one block, or between two. Each block plays
once in a round, so the matches of a round touch different vertices, and any number of threads gives
the result of one. Within a match, edges of nearly the same weight share a bundle.
"""

from typing import NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.embedding.bundles import LANES
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.view import View

_SMALLEST_BLOCK, _MOST_BLOCKS = 1024, 64
_WEIGHT_BITS, _EDGE_BITS = 15, 36  # of a sort key, below the number of the match


class Matches(NamedTuple):
    """Bundles of edges, match by match."""

    starts: View  # (matches + 1,): each one's first bundle
    ends: View  # (bundles, 2, LANES) int32: the two vertices of each edge
    counts: View  # (bundles,) int32: the lanes in use. The others repeat the last edge
    weights: View  # (bundles,) float32: the mean


def _match_numbers(blocks: int) -> tuple[np.ndarray, list[range]]:
    """Each pair of blocks' match, and the matches of each round.

    By the circle method, a block moves on by one match in each round, and so rarely changes core.
    """
    numbers, rounds, seats = np.diag(np.arange(blocks)), [range(blocks)], np.arange(blocks)
    for _ in range(blocks - 1):
        rounds.append(range(rounds[-1].stop, rounds[-1].stop + blocks // 2))
        home, away = seats[: blocks // 2], seats[::-1][: blocks // 2]
        numbers[home, away] = numbers[away, home] = rounds[-1]
        seats[1:] = np.roll(seats[1:], 1)
    return numbers, rounds


def deal(n: int, ends: np.ndarray, weights: np.ndarray) -> tuple[Matches, list[range]]:
    """ends: (2, edges) int32, of vertices in a random order. weights: from 0 to 1."""
    blocks = min(_MOST_BLOCKS, 1 << (n // _SMALLEST_BLOCK // 2).bit_length())
    numbers, rounds = _match_numbers(blocks)
    first, second = ends // round_up(ceil_div(n, blocks), LANES)  # no cache line is in two
    match = numbers.ravel()[first * blocks + second]
    levels = (weights * ((1 << _WEIGHT_BITS) - 1)).astype(np.int64)
    keys = (match << _WEIGHT_BITS | levels) << _EDGE_BITS | np.arange(len(weights))
    order = np.sort(keys) & (1 << _EDGE_BITS) - 1

    sizes = np.bincount(match, minlength=rounds[-1].stop)
    starts = np.append(0, (-(-sizes // LANES)).cumsum())
    owner = np.repeat(np.arange(len(sizes)), np.diff(starts))
    skipped = (np.arange(len(owner)) - starts[owner]) * LANES
    counts = np.minimum(sizes[owner] - skipped, LANES)
    offsets = (sizes.cumsum() - sizes)[owner] + skipped
    edges = order[offsets[:, None] + np.minimum(np.arange(LANES), counts[:, None] - 1)]
    means = np.add.reduceat(weights[order], offsets) / counts
    bundled = np.stack([vertices[edges] for vertices in ends], 1)
    parts = starts, bundled, counts.astype(np.int32), means.astype(np.float32)
    return Matches(*map(torch.from_numpy, parts)), rounds
