"""Turns the distances to each row's neighbours into weights exp(-β excess), with one β for each row.

The excess is how much farther a neighbour is than the nearest. Bisection finds the β at which the
weights have a given entropy, for t-SNE, or a given sum, for UMAP. Both fall as β rises.
"""

import math

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.embedding.bundles import LANES, as_lanes
from mlfast.kernels.cpu.functions import exp, log
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, broadcast, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

_FIRST_STEP = 16.0  # in ln β, with the largest excess as the unit
_BISECTIONS = 18


@jit
def _stage_excess(distances: View, is_gaussian: bool, excess: View) -> None:
    farthest = distances[len(distances) - 1] * 1.0
    nearest = distances[0] / farthest if farthest > 0 else 1.0
    spread = 1 - nearest * nearest if is_gaussian else 1 - nearest
    for place in range(len(distances)):
        ratio = distances[place] / farthest
        more = ratio * ratio - nearest * nearest if is_gaussian else ratio - nearest
        excess[place] = more / spread if spread > 0 else 0.0


@jit
def _sum_and_entropy(excess: View, beta: Vector) -> tuple[Vector, Vector]:
    total = energy = broadcast(0, beta)
    for place in range(len(excess)):
        weight = exp(-beta * excess[place])
        total, energy = total + weight, energy + weight * excess[place]
    return total, log(total) + beta * energy / total


@jit
def _weigh_rows(
    task: int, all_distances: View, is_gaussian: bool, target: float, weights: View, staged: View
) -> None:
    distances, excess = all_distances[task * LANES : (task + 1) * LANES], as_lanes(staged)[:, 0]
    for lane in range(len(distances)):
        _stage_excess(distances[lane], is_gaussian, staged[:, lane])
    log_beta, step = broadcast(_FIRST_STEP / 2, excess), _FIRST_STEP / 2
    for _ in range(_BISECTIONS):
        total, entropy = _sum_and_entropy(excess, exp(log_beta))
        is_flat = (entropy if is_gaussian else total) > target
        log_beta, step = where(is_flat, log_beta + step, log_beta - step), step / 2
    beta = exp(log_beta)
    norm = 1 / _sum_and_entropy(excess, beta)[0] if is_gaussian else broadcast(1, beta)
    for place in range(len(excess)):
        excess[place] = exp(-beta * excess[place]) * norm
    for lane in range(len(distances)):
        for place in range(len(excess)):
            weights[task * LANES + lane, place] = staged[place, lane]


def _weigh(distances: Tensor, is_gaussian: bool, target: float) -> Tensor:
    n, k = distances.shape
    weights = temporary(distances, n, k, dtype=torch.float32)
    arguments = distances, is_gaussian, target, weights, Scratch(torch.float32, (k, LANES))
    launch(_weigh_rows, *arguments, tasks=ceil_div(n, LANES), cost=50 * _BISECTIONS * k)
    return weights


def conditional_probabilities(distances: Tensor, perplexity: float) -> Tensor:
    """t-SNE's Gaussian weights, which sum to 1. Each row of `distances` ascends."""
    return _weigh(distances, True, math.log(perplexity))


def memberships(distances: Tensor) -> Tensor:
    """UMAP's weights. The nearest has 1, and they sum to log₂ of the neighbourhood's size."""
    return _weigh(distances, False, math.log2(distances.shape[1] + 1))
