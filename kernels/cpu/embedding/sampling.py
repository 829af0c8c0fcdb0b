"""UMAP's stochastic layout (McInnes, Healy and Melville, 2018), in an order that no thread changes.

Two points at distance r are alike by 1 / (1 + a r^2b). In an epoch, each direction of an edge of
weight w comes up w times on average. It pulls its two ends together, and random points then push
its start away. Those are seen where they were when the epoch began. The points are stored in a
random order, so each match reads them in turn from a random place on.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.embedding.bundles import (
    LANES,
    add_at,
    as_bundles,
    as_lanes,
    as_points,
    clipped,
    gather,
    padded_width,
    scaled,
    squares_plus,
)
from mlfast.kernels.cpu.embedding.tournament import WHOLE_SHARE, Matches, deal
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.random import draw_noise
from mlfast.kernels.cpu.recording import Recording
from mlfast.kernels.cpu.simd import Vector, as_floats, as_integers, broadcast, convert
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, prefetch
from mlfast.kernels.gibbs_noise import NOISE_BITS

_LONGEST_STEP = 4.0  # along each axis, at a learning rate of 1
_SOFTENING = 1e-3  # of the push, at a squared distance of 0
_TINY = 1e-12
_BUNDLES_PER_TASK = 1024
_EDGES_AHEAD = 6  # turns by which a bundle is fetched, and then its points one turn ahead
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread the bundles' turns evenly
_MANTISSA, _ONE = 1 << 23, 127 << 23  # of float32, as bits


class Forces(NamedTuple):
    """The settings of the layout."""

    a: float
    b: float
    repulsion: float
    negative_samples: int  # for each pull
    learning_rate: float  # at first: it falls to 0
    epochs: int


class _State(NamedTuple):
    points: View  # in a random order
    crowd: View  # (bundles, width * LANES): a copy of them
    circle: View  # int32: 0, 1, ..., n - 1, 0, 1, ...
    epoch: View  # (1,) int64


@jit
def _copy_crowd(task: int, state: _State, width: Any) -> None:
    """Each epoch starts at another point, so that a lane meets them all."""
    crowd, points = as_bundles(state.crowd, width), as_points(state.points, width)
    for bundle in range(task * _BUNDLES_PER_TASK, min((task + 1) * _BUNDLES_PER_TASK, len(crowd))):
        crowd[bundle] = gather(points, state.circle[bundle * LANES + state.epoch[0] % LANES :])


@jit
def _rough_power(x: Vector, b: float, log_a: float) -> Vector:
    """a x^b within 1%, which the sampling's noise drowns, at a quarter of the cost of exp and log.

    The bits of a float are its binary logarithm, but for a bulge between powers of two.
    """
    bits = as_integers(x)
    part = as_floats(bits & _MANTISSA - 1 | _ONE) - 1
    logarithm = convert(bits - _ONE, x) * (1 / _MANTISSA) + 0.3466 * part * (1 - part)
    bits = convert(clipped(logarithm * b + log_a, 100) * _MANTISSA, np.int32) + _ONE
    part = as_floats(bits & _MANTISSA - 1 | _ONE) - 1
    return as_floats(bits - convert(0.3398 * _MANTISSA * part * (1 - part), np.int32))


@jit
def _pull(offset: Vector, forces: Forces, log_a: float, tiny: Vector) -> Vector:
    square = squares_plus(offset, tiny)
    power = _rough_power(square, forces.b, log_a)
    return clipped(scaled(offset, -2 * forces.b * power / (square + square * power)), _LONGEST_STEP)


@jit
def _push(offset: Vector, forces: Forces, log_a: float, tiny: Vector) -> Vector:
    square = squares_plus(offset, tiny)
    power = _rough_power(square, forces.b, log_a)
    strength = 2 * forces.b * forces.repulsion / ((_SOFTENING + square) * (1 + power))
    return clipped(scaled(offset, strength), _LONGEST_STEP)


@jit
def _list_due(matches: Matches, match: int, epoch: int, due: View) -> int:
    """Twice a bundle and a direction, for each whose epochs times weight pass an integer."""
    count = 0
    for direction in range(2):
        for bundle in range(matches.starts[match], matches.starts[match + 1]):
            due[count], weight = 2 * bundle + direction, matches.weights[bundle]
            before = weight * epoch + bundle * _GOLDEN + direction / 2
            count += int(before + weight) > int(before)
    return count


@jit
def _fetch_ahead(matches: Matches, matrix: View, due: View) -> None:
    """`due` starts at the present turn. A large graph comes from memory, and its map from L3."""
    far, near = due[min(_EDGES_AHEAD, len(due) - 1)] >> 1, due[min(1, len(due) - 1)] >> 1
    prefetch(matches.shares[far])
    for side in unrolled(2):
        prefetch(matches.ends[far, side])
        for lane in unrolled(LANES):
            prefetch(matrix[matches.ends[near, side, lane]])


@jit
def _play_match(
    task: int,
    first: int,
    matches: Matches,
    state: _State,
    width: Any,
    forces: Forces,
    seed: tuple[int, int],
    due: View,
) -> None:
    points, crowd = as_points(state.points, width), as_bundles(state.crowd, width)
    match, epoch, log_a = first + task, state.epoch[0], math.log2(forces.a)
    others = draw_noise(seed, match, epoch, 0)[0] * len(crowd) >> NOISE_BITS
    tiny = broadcast(_TINY, as_lanes(matches.weights))
    rate = broadcast(forces.learning_rate * (1 - epoch / forces.epochs) / WHOLE_SHARE, tiny)
    turns = _list_due(matches, match, epoch, due)
    for turn in range(turns):
        _fetch_ahead(matches, state.points, due[turn:turns])
        bundle, direction = due[turn] >> 1, due[turn] & 1
        heads, tails = matches.ends[bundle, direction], matches.ends[bundle, 1 - direction]
        shares = as_lanes(matches.shares[bundle])[:, 0]
        rates = rate * convert(shares[direction], rate)
        own = gather(points, heads)
        step = _pull(own - gather(points, tails), forces, log_a, tiny)
        add_at(points, tails, scaled(step, -rate * convert(shares[1 - direction], rate)))
        own += scaled(step, rates)
        for _ in range(forces.negative_samples):
            step += _push(own - crowd[others], forces, log_a, tiny)
            others = others + 1 if others + 1 < len(crowd) else 0
        add_at(points, heads, scaled(step, rates))


class Layout:
    """A map that moves an epoch at a time. `graph` is a symmetric COO matrix of weights up to 1."""

    def __init__(
        self, graph: Any, start: np.ndarray, forces: Forces, random: np.random.Generator
    ) -> None:
        n, self._dimensions = start.shape
        width, bundles = padded_width(self._dimensions), ceil_div(n, LANES)
        self._seats = random.permutation(n).astype(np.int32)
        once = random.permutation(np.flatnonzero(graph.row < graph.col))
        ends = np.stack((self._seats[graph.row[once]], self._seats[graph.col[once]]))
        matches, rounds = deal(n, ends, graph.data[once])
        self._state = state = _State(
            matches.weights.new_zeros(n, width),
            matches.weights.new_zeros(bundles, width * LANES),
            torch.from_numpy(np.arange((bundles + 1) * LANES, dtype=np.int32) % n),
            matches.starts.new_zeros(1),
        )
        state.points.numpy()[self._seats, : self._dimensions] = start
        seed = tuple(random.integers(1 << 32, size=2).tolist())
        longest = int(matches.starts.diff().max())
        due = Scratch(torch.int64, (2 * longest + 1,), is_zeroed=False)
        cost = 100 * (2 + forces.negative_samples) * width * longest

        def epoch() -> None:
            tasks = ceil_div(bundles, _BUNDLES_PER_TASK)
            launch(_copy_crowd, state, Constant(width), tasks=tasks, cost=100 * _BUNDLES_PER_TASK)
            for games in rounds:
                arguments = games.start, matches, state, Constant(width), forces, seed, due
                launch(_play_match, *arguments, tasks=len(games), cost=cost)

        self._epoch, self._count = Recording(epoch), state.epoch.numpy()

    def advance(self) -> None:
        """Run the next epoch."""
        self._epoch()
        self._count += 1

    @property
    def positions(self) -> np.ndarray:
        """A copy of the map."""
        return self._state.points.numpy()[self._seats, : self._dimensions]
