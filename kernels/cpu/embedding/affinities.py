"""Turns the distances to a row's neighbours into weights exp(-β excess), with a β for each row.

The excess is how much farther a neighbour is than the nearest. Bisection finds the β at which the
weights have a given entropy, for t-SNE, or a given sum, for UMAP. Both fall as β rises.
"""

import math

import numpy as np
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

_LOG_RANGE = 20.0  # of β, on either side of 1
_BISECTIONS = 18
_LARGEST_EXCESS = 1e12
_LEAST_WEIGHT = 1e-15  # less would make subnormal numbers, which are slow, and counts as 0


@jit
def _excess(distances: View, place: int, is_gaussian: bool) -> float:
    distance, nearest = np.float64(distances[place]), np.float64(distances[0])
    return (distance - nearest) * (distance + nearest if is_gaussian else 1.0)


@jit
def _stage_excess(distances: View, is_gaussian: bool, count: float, excess: View) -> None:
    """In units of that of about the last neighbour that will count, where β is near 1."""
    typical = min(int(count), len(distances) - 1)
    while typical < len(distances) - 1 and distances[typical] == distances[0]:
        typical += 1
    unit = _excess(distances, typical, is_gaussian)
    for place in range(len(distances)):
        ratio = _excess(distances, place, is_gaussian) / unit if unit > 0 else 0.0
        excess[place] = ratio if ratio < _LARGEST_EXCESS else _LARGEST_EXCESS


@jit
def _sum_and_entropy(excess: View, beta: Vector) -> tuple[Vector, Vector]:
    total = energy = broadcast(0, beta)
    for place in range(len(excess)):
        weight = exp(-beta * excess[place])
        total, energy = total + weight, energy + weight * excess[place]
    return total, log(total) + beta * energy / total


@jit
def _weigh_rows(
    task: int, all_distances: View, is_gaussian: bool, count: float, weights: View, staged: View
) -> None:
    distances, excess = all_distances[task * LANES : (task + 1) * LANES], as_lanes(staged)[:, 0]
    for lane in range(len(distances)):
        _stage_excess(distances[lane], is_gaussian, count, staged[:, lane])
    target = math.log(count) if is_gaussian else count
    log_beta, step = broadcast(0, excess), _LOG_RANGE / 2
    for _ in range(_BISECTIONS):
        total, entropy = _sum_and_entropy(excess, exp(log_beta))
        is_flat = (entropy if is_gaussian else total) > target
        log_beta, step = where(is_flat, log_beta + step, log_beta - step), step / 2
    beta = exp(log_beta)
    norm = 1 / _sum_and_entropy(excess, beta)[0] if is_gaussian else broadcast(1, beta)
    for place in range(len(excess)):
        weight = exp(-beta * excess[place])
        excess[place] = where(weight < _LEAST_WEIGHT, 0, weight) * norm
    for lane in range(len(distances)):
        for place in range(len(excess)):
            weights[task * LANES + lane, place] = staged[place, lane]


def _weigh(distances: Tensor, is_gaussian: bool, count: float) -> Tensor:
    n, k = distances.shape
    weights = temporary(distances, n, k, dtype=torch.float32)
    arguments = distances, is_gaussian, count, weights, Scratch(torch.float32, (k, LANES))
    launch(_weigh_rows, *arguments, tasks=ceil_div(n, LANES), cost=50 * _BISECTIONS * k)
    return weights


def conditional_probabilities(distances: Tensor, perplexity: float) -> Tensor:
    """t-SNE's Gaussian weights, which sum to 1. Each row of `distances` ascends."""
    return _weigh(distances, True, float(perplexity))


def memberships(distances: Tensor) -> Tensor:
    """UMAP's weights. The nearest has 1, and they sum to log₂ of the neighbourhood's size."""
    return _weigh(distances, False, math.log2(distances.shape[1] + 1))
