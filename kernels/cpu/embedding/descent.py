"""Gradient descent on t-SNE's divergence (van der Maaten and Hinton, JMLR 2008).

With Z the sum of all similarities q, the gradient at point i is proportional to

    Σⱼ p w (yᵢ - yⱼ)  -  Σⱼ q w (yᵢ - yⱼ) / Z

The first sum runs over the graph's edges, and the second is in `repulsion`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.embedding.bundles import (
    LANES,
    as_lanes,
    as_points,
    clipped,
    gather,
    padded_width,
    repeated,
    scaled,
    squares_plus,
    sum_points,
)
from mlfast.kernels.cpu.embedding.edges import Edges, rows_of
from mlfast.kernels.cpu.embedding.repulsion import new_sums, repel
from mlfast.kernels.cpu.embedding.tree import new_tree, refit, sort_points
from mlfast.kernels.cpu.functions import log
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import Recording
from mlfast.kernels.cpu.simd import Vector, broadcast, lane_numbers, maximum, sum_lanes, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, prefetch

STEPS_PER_SORT = 10  # of the tree, at most
_MOST_SWELLING = 1.5  # of its leaves, which would come to overlap and make all pairs near
_MOMENTUM = 0.8
_GAIN_RISE, _GAIN_DECAY, _LEAST_GAIN = 0.2, 0.8, 0.01
_LONGEST_STEP = 5.0  # along each axis, so that no point is flung out of the picture
_VECTORS_PER_TASK = 1024
_AHEAD = 1024  # edges, which stream from memory in each step
_TINY = 1e-30


class _Motion(NamedTuple):
    """Each is a map's matrix, flattened and padded to whole vectors."""

    points: View
    pulls: View
    pushes: View
    velocities: View
    gains: View


@jit
def _bundle_of_edges(edges: Edges, edge: int, end: int, points: View) -> tuple[Vector, Vector]:
    prefetch(edges.weights[edge + _AHEAD :])
    prefetch(edges.ends[edge + _AHEAD :])
    weights = where(lane_numbers(LANES) < end - edge, as_lanes(edges.weights[edge:])[0], 0)
    return gather(points, edges.ends[edge:]), weights


@jit
def _attract_rows(task: int, edges: Edges, matrix: View, width: Any, pulls: View) -> None:
    points, ones = as_points(matrix, width), broadcast(1, as_lanes(edges.weights))
    first, last = rows_of(edges, task)
    for row in range(first, last):
        own, end = repeated(points, row), edges.starts[row + 1]
        pull = broadcast(0, own)
        for edge in range(edges.starts[row], end, LANES):
            others, weights = _bundle_of_edges(edges, edge, end, points)
            pull += scaled(own - others, weights / squares_plus(own - others, ones))
        as_points(pulls, width)[row] = sum_points(pull)


@jit
def _diverge_rows(
    task: int, edges: Edges, matrix: View, width: Any, power: float, sums: View
) -> None:
    points, ones = as_points(matrix, width), broadcast(1, as_lanes(edges.weights))
    (first, last), total = rows_of(edges, task), broadcast(0, ones)
    for row in range(first, last):
        own, end = repeated(points, row), edges.starts[row + 1]
        for edge in range(edges.starts[row], end, LANES):
            others, weights = _bundle_of_edges(edges, edge, end, points)
            surprise = power * log(squares_plus(own - others, ones))
            total += weights * (log(maximum(_TINY, weights)) + surprise)
    sums[task] = sum_lanes(total)


@jit
def _move(task: int, motion: _Motion, sums: View, exaggeration: float, rate: float) -> None:
    points, pulls, pushes, velocities, gains = tuple(as_lanes(motion[i]) for i in range(5))
    normaliser = _TINY
    for index in range(len(sums)):
        normaliser += sums[index]
    for index in range(task * _VECTORS_PER_TASK, min((task + 1) * _VECTORS_PER_TASK, len(points))):
        gradient = pulls[index] * exaggeration - pushes[index] * (1 / normaliser)
        is_steady = (gradient > 0) != (velocities[index] > 0)
        gain = where(is_steady, gains[index] + _GAIN_RISE, gains[index] * _GAIN_DECAY)
        gains[index] = gain = maximum(_LEAST_GAIN, gain)
        step = clipped(velocities[index] * _MOMENTUM - gain * gradient * rate, _LONGEST_STEP)
        velocities[index], points[index] = step, points[index] + step


class Descent:
    """A map on its way down. `edges` holds the joint probabilities, which sum to 1."""

    def __init__(self, edges: Edges, start: np.ndarray, angle: float) -> None:
        n, self._dimensions = start.shape
        width = padded_width(self._dimensions)
        self._edges, self.angle, self._freedom = edges, angle, max(self._dimensions - 1, 1)
        self._slope = 2 * (self._freedom + 1) / self._freedom
        flat = torch.from_numpy(np.zeros((5, round_up(n * width, LANES)), np.float32))
        self._motion = _Motion(*flat)
        self._matrices = _Motion(*flat[:, : n * width].view(5, n, width))
        self._tree, self._keys = new_tree(n, width), torch.from_numpy(np.empty(n, np.int64))
        self._sums, self.positions = new_sums(self._tree), start
        self._leaf_squares = self._tree.sizes.numpy()[len(self._tree.spans) // 2 :]
        self._sort = Recording(self._sort_tree)

    @property
    def positions(self) -> np.ndarray:
        """A copy of the map."""
        return self._matrices.points.numpy()[:, : self._dimensions] * math.sqrt(self._freedom)

    @positions.setter
    def positions(self, values: np.ndarray) -> None:
        self._matrices.points.numpy()[:, : self._dimensions] = values / math.sqrt(self._freedom)

    def _repel(self, angle: float) -> None:
        points, _, pushes, *_ = self._matrices
        repel(self._tree, points, self._freedom, angle, pushes, self._sums)

    def _attract(self) -> None:
        points, pulls, *_ = self._matrices
        width = Constant(points.shape[1])
        launch(_attract_rows, self._edges, points, width, pulls, **self._edges.tasks(5))

    def restart(self, exaggeration: float, learning_rate: float) -> None:
        """Come to rest, and take further steps with these settings."""
        self._motion.velocities.zero_()
        self._motion.gains.fill_(1)
        rate = float(learning_rate) * self._slope
        self._step = Recording(self._take_step, float(exaggeration), rate)

    def _sort_tree(self) -> None:
        sort_points(self._tree, self._matrices.points, self._keys)
        refit(self._tree, self._matrices.points)

    def _take_step(self, exaggeration: float, rate: float) -> None:
        tasks = ceil_div(len(self._motion.points), LANES * _VECTORS_PER_TASK)
        self._repel(self.angle)
        self._attract()
        arguments = self._motion, self._sums, exaggeration, rate
        launch(_move, *arguments, tasks=tasks, cost=40 * _VECTORS_PER_TASK)
        refit(self._tree, self._matrices.points)

    def _leaf_sides(self) -> float:
        return float(np.sqrt(self._leaf_squares).sum())

    def advance(self, steps: int) -> None:
        """The tree is sorted first, and again whenever the points have left their leaves."""
        tight = 0.0
        for step in range(steps):
            if step == 0 or self._leaf_sides() > _MOST_SWELLING * tight:
                self._sort()
                tight = self._leaf_sides()
            self._step()

    def _normaliser(self) -> float:
        return max(float(self._sums.numpy().sum()), _TINY)

    def gradient(self) -> np.ndarray:
        """Of the divergence, where it was last measured."""
        _, pulls, pushes, *_ = (part.numpy()[:, : self._dimensions] for part in self._matrices)
        return (pulls - pushes / self._normaliser()) * (self._slope * math.sqrt(self._freedom))

    def divergence(self, angle: float) -> float:
        """Kullback and Leibler's, with Z summed at this angle."""
        points, tasks = self._matrices.points, self._edges.tasks(20)
        width, sums = Constant(points.shape[1]), self._sums.new_empty(tasks["tasks"])
        refit(self._tree, points)
        self._repel(angle)
        self._attract()
        launch(_diverge_rows, self._edges, points, width, (self._freedom + 1) / 2, sums, **tasks)
        return float(sums.numpy().sum()) + math.log(self._normaliser())
