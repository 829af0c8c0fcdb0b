"""Deals a graph's edges into rounds of matches, so that threads can move both ends of an edge.

The vertices form blocks. A match holds the edges within one block, or between two. Each block plays
once in a round, so the matches of a round touch different vertices, and any number of threads gives
the result of one. Within a match, edges of nearly the same weight share a bundle.

A bundle's edges all act at once. A vertex that is in several of them takes the mean of their steps,
because the sum would overshoot and fling it out of the picture.
"""

from typing import NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.embedding.bundles import LANES, as_lanes
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import broadcast, convert, lane_numbers, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

WHOLE_SHARE = 240  # fits in a byte, and has many divisors
_SMALLEST_BLOCK, _MOST_BLOCKS = 1024, 64
_WEIGHT_BITS, _EDGE_BITS = 15, 36  # of a sort key, below the number of the match


class Matches(NamedTuple):
    """Bundles of edges, match by match."""

    starts: View  # (matches + 1,): each one's first bundle
    ends: View  # (bundles, 2, LANES) int32: the two vertices of each edge. The last may repeat
    shares: View  # the same shape, uint8: how much of its step each end takes. 0 for a repeat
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


@jit
def _fill_match(
    match: int, matches: Matches, order: View, firsts: View, ends: View, weights: View
) -> None:
    for bundle in range(matches.starts[match], matches.starts[match + 1]):
        first = firsts[match] + (bundle - matches.starts[match]) * LANES
        count, vertices, total = min(LANES, firsts[match + 1] - first), matches.ends[bundle], 0.0
        for lane in range(LANES):
            edge = order[first + min(lane, count - 1)]
            vertices[0, lane], vertices[1, lane] = ends[0, edge], ends[1, edge]
            total += weights[edge] if lane < count else 0.0
        matches.weights[bundle] = total / count
        for side in range(2):
            own = as_lanes(vertices)[side, 0]
            appearances = broadcast(0, as_lanes(matches.weights))
            for lane in range(count):
                is_same = (own == vertices[0, lane]) | (own == vertices[1, lane])
                appearances = where(is_same, appearances + 1, appearances)
            shares = where(lane_numbers(LANES) < count, WHOLE_SHARE / appearances, 0)
            as_lanes(matches.shares[bundle])[side, 0] = convert(convert(shares, np.int32), np.uint8)


def deal(n: int, ends: np.ndarray, weights: np.ndarray) -> tuple[Matches, list[range]]:
    """ends: (2, edges) int32. weights: from 0 to 1. Vertices and edges are in a random order."""
    blocks = min(_MOST_BLOCKS, 1 << (n // _SMALLEST_BLOCK // 2).bit_length())
    numbers, rounds = _match_numbers(blocks)
    first, second = ends // round_up(ceil_div(n, blocks), LANES)  # no cache line is in two
    match = numbers.ravel()[first * blocks + second]
    levels = (weights * ((1 << _WEIGHT_BITS) - 1)).astype(np.int64)
    keys = (match << _WEIGHT_BITS | levels) << _EDGE_BITS | np.arange(len(weights))
    order = np.sort(keys) & (1 << _EDGE_BITS) - 1

    sizes = np.bincount(match, minlength=rounds[-1].stop)
    firsts, starts = (np.append(0, counts.cumsum()) for counts in (sizes, -(-sizes // LANES)))
    shape = starts[-1], 2, LANES
    parts = np.empty(shape, np.int32), np.empty(shape, np.uint8), np.empty(shape[0], np.float32)
    matches = Matches(*map(torch.from_numpy, (starts, *parts)))
    arguments = map(torch.from_numpy, (order, firsts, ends, weights))
    launch(_fill_match, matches, *arguments, tasks=len(sizes), cost=50 * int(sizes.max()))
    return matches, rounds
