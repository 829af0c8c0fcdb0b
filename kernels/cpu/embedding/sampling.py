"""UMAP's stochastic layout (McInnes, Healy and Melville, 2018), in an order that no thread changes.

Two points at distance r are alike by 1 / (1 + a r^2b). In each epoch, an edge of weight w comes up
w times on average. It then pulls its ends together, and random points push its start away.

A lane follows one vertex through its edges, and sees the other vertices where they were when the
epoch began. The graph is symmetric, so a vertex takes both pulls of each pair of edges itself.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.embedding.bundles import (
    LANES,
    as_bundles,
    as_lanes,
    as_points,
    clipped,
    gather,
    padded_width,
    scaled,
    scatter,
    squares_plus,
)
from mlfast.kernels.cpu.embedding.edges import Edges
from mlfast.kernels.cpu.functions import exp, log
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.random import draw_noise
from mlfast.kernels.cpu.recording import Recording
from mlfast.kernels.cpu.simd import Vector, broadcast, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.gibbs_noise import DRAW, NOISE_BITS

_LONGEST_STEP = 4.0  # along each axis, at a learning rate of 1
_SOFTENING = 1e-3  # of the push, at a squared distance of 0
_TINY = 1e-12
_BUNDLES_PER_TASK = 4
_WINDOW = 2048  # vertices that lie near each other in memory, and are bundled by their degree


class Forces(NamedTuple):
    """The settings of the layout."""

    a: float
    b: float
    repulsion: float
    negative_samples: int  # for each pull
    learning_rate: float  # at first: it falls to 0
    epochs: int


class _State(NamedTuple):
    points: View
    moved: View  # where they are at the end of the epoch
    crowd: View  # (bundles, width * LANES): `points` in a random order
    shuffle: View  # int32: that order, which starts elsewhere in each epoch
    order: View  # (bundles * LANES,) int32: the vertices that move together
    epoch: View  # (1,) int64


class _Work(NamedTuple):
    partners: View  # (most edges, LANES) int32: each lane's due edges
    counts: View  # (LANES,) int32
    noise: View  # (DRAW,) int32


@jit
def _shuffle_crowd(task: int, state: _State, width: Any) -> None:
    crowd, points = as_bundles(state.crowd, width), as_points(state.points, width)
    for bundle in range(task * _WINDOW, min((task + 1) * _WINDOW, len(crowd))):
        crowd[bundle] = gather(points, state.shuffle[bundle * LANES + state.epoch[0] % LANES :])


@jit
def _list_partners(edges: Edges, vertices: View, epoch: int, work: _Work) -> int:
    """An edge is due when the epochs times its weight pass an integer. Returns the most due."""
    most = 0
    for lane in range(LANES):
        count, partners = 0, work.partners[:, lane]
        for edge in range(edges.starts[vertices[lane]], edges.starts[vertices[lane] + 1]):
            partners[count], weight = edges.ends[edge], edges.weights[edge]
            count += int(weight * (epoch + 1)) - int(weight * epoch)
        work.counts[lane], most = count, max(most, count)
    return most


@jit
def _closeness(offset: Vector, forces: Forces, like: Vector) -> tuple[Vector, Vector]:
    """r², and a r^2b."""
    square = squares_plus(offset, broadcast(_TINY, like))
    return square, forces.a * exp(forces.b * log(square))


@jit
def _pull(offset: Vector, forces: Forces, like: Vector) -> Vector:
    square, power = _closeness(offset, forces, like)
    return clipped(scaled(offset, -2 * forces.b * power / (square * (1 + power))), _LONGEST_STEP)


@jit
def _push(offset: Vector, forces: Forces, like: Vector) -> Vector:
    square, power = _closeness(offset, forces, like)
    strength = 2 * forces.b * forces.repulsion / ((_SOFTENING + square) * (1 + power))
    return clipped(scaled(offset, strength), _LONGEST_STEP)


@jit
def _move_bundles(
    task: int,
    edges: Edges,
    state: _State,
    width: Any,
    forces: Forces,
    seed: tuple[int, int],
    work: _Work,
) -> None:
    points, crowd = as_points(state.points, width), as_bundles(state.crowd, width)
    epoch, drawn = state.epoch[0], 0
    rate = broadcast(forces.learning_rate * (1 - epoch / forces.epochs), as_lanes(edges.weights))
    for bundle in range(task * _BUNDLES_PER_TASK, min((task + 1) * _BUNDLES_PER_TASK, len(crowd))):
        vertices = state.order[bundle * LANES :]
        own = gather(points, vertices)
        for turn in range(_list_partners(edges, vertices, epoch, work)):
            rates = where(as_lanes(work.counts)[0] > turn, rate, 0)
            partner = gather(points, work.partners[turn])
            own += scaled(_pull(own - partner, forces, rate), rates)
            step = _pull(own - partner, forces, rate)
            for _ in range(forces.negative_samples):
                draw, unit = divmod(drawn, DRAW)
                if unit == 0:
                    vectors(work.noise, DRAW)[0] = draw_noise(seed, task, epoch, draw)
                others = crowd[work.noise[unit] * len(crowd) >> NOISE_BITS]
                step, drawn = step + _push(own - others, forces, rate), drawn + 1
            own += scaled(step, rates)
        scatter(as_points(state.moved, width), vertices, own)


class Layout:
    """A map that moves an epoch at a time. `edges` is symmetric, with weights of at most 1."""

    def __init__(
        self, edges: Edges, start: np.ndarray, forces: Forces, random: np.random.Generator
    ) -> None:
        n, self._dimensions = start.shape
        width, bundles = padded_width(self._dimensions), ceil_div(n, LANES)
        starts = edges.starts.numpy()
        degrees = np.diff(np.append(0, edges.weights.numpy().cumsum(dtype=np.float64))[starts])
        order = np.lexsort((degrees, np.arange(n) // _WINDOW))
        parts = (
            *np.zeros((2, n, width), np.float32),
            np.zeros((bundles, width * LANES), np.float32),
            np.resize(random.permutation(n), (bundles + 1) * LANES).astype(np.int32),
            np.pad(order, (0, bundles * LANES - n), "edge").astype(np.int32),
            np.zeros(1, np.int64),
        )
        state = _State(*map(torch.from_numpy, parts))
        state.points.numpy()[:, : self._dimensions] = start
        work = _Work(
            Scratch(torch.int32, (int(np.diff(starts).max()) + 1, LANES)),
            Scratch(torch.int32, (LANES,)),
            Scratch(torch.int32, (DRAW,)),
        )
        seed = tuple(random.integers(1 << 32, size=2).tolist())
        tasks = ceil_div(bundles, _BUNDLES_PER_TASK)
        cost = int(degrees.sum()) // tasks * 10 * (2 + forces.negative_samples) * width

        def epoch(state: _State) -> None:
            windows = ceil_div(bundles, _WINDOW)
            launch(_shuffle_crowd, state, Constant(width), tasks=windows, cost=100 * _WINDOW)
            arguments = edges, state, Constant(width), forces, seed, work
            launch(_move_bundles, *arguments, tasks=tasks, cost=cost)

        self._states = state, state._replace(points=state.moved, moved=state.points)
        self._epochs = [Recording(epoch, state) for state in self._states]
        self._count = state.epoch.numpy()

    def advance(self) -> None:
        """Run the next epoch."""
        self._epochs[self._count[0] % 2]()
        self._count += 1

    @property
    def positions(self) -> np.ndarray:
        """The map."""
        return self._states[self._count[0] % 2].points.numpy()[:, : self._dimensions]
