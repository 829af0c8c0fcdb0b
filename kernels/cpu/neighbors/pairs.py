"""The squared distances of given pairs, and their gradient, without a row for each pair.

Tables are float64 (problems, rows, d). `indices` is (problems, queries, k), and names rows of `x`.
"""

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.neighbors.rows import STEP, columns
from mlfast.kernels.cpu.simd import broadcast, sum_lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, store_part


@jit
def _square_pairs(query: int, x: View, queries: View, indices: View, out: View) -> None:
    for place in range(out.shape[1]):
        left, right = queries[query], x[indices[query, place]]
        squares = broadcast(0, columns(left, 0))
        for step in range(ceil_div(len(left), STEP)):
            difference = columns(left, step) - columns(right, step)
            squares += difference * difference
        out[query, place] = sum_lanes(squares)


@jit
def _pull_row(
    row: int, own: View, others: View, starts: View, partners: View, weights: View, out: View
) -> None:
    """`out[row]` is the weighted sum of its differences from its partners."""
    for step in range(ceil_div(own.shape[1], STEP)):
        point = columns(own[row], step)
        total = broadcast(0, point)
        for pair in range(starts[row], starts[row + 1]):
            total += weights[pair] * (point - columns(others[partners[pair]], step))
        store_part(out[row, step * STEP :], total)


def _as_one_problem(x: Tensor, queries: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    firsts = x.shape[1] * torch.arange(len(x), device="cpu").view(-1, 1, 1)
    x, queries, indices = (t.contiguous().flatten(0, 1) for t in (x, queries, indices + firsts))
    return x, queries, indices


def pair_squares(x: Tensor, queries: Tensor, indices: Tensor) -> Tensor:
    """In the shape of `indices`."""
    out, cost = x.new_empty(indices.shape), 2 * indices.shape[2] * x.shape[2]
    tables = _as_one_problem(x, queries, indices)
    launch(_square_pairs, *tables, out.flatten(0, 1), tasks=len(tables[1]), cost=cost)
    return out


def _pull(own: Tensor, others: Tensor, out: Tensor, *pairs: np.ndarray) -> None:
    """`pairs` are the starts, partners and weights of `_pull_row`."""
    cost = 2 * own.shape[1] * ceil_div(len(pairs[1]), len(own))
    arguments = own, others, *map(torch.from_numpy, pairs), out.flatten(0, 1)
    launch(_pull_row, *arguments, tasks=len(own), cost=cost)


def pair_gradients(
    x: Tensor, queries: Tensor, indices: Tensor, d_squares: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of `x` and `queries`. Each row sums its own pairs in order, so no threads collide."""
    d_x, d_queries, k = x.new_empty(x.shape), x.new_empty(queries.shape), indices.shape[2]
    x, queries, indices = _as_one_problem(x, queries, indices)
    rows, weights = indices.numpy().ravel(), (2 * d_squares).numpy().ravel()
    _pull(queries, x, d_queries, k * np.arange(len(queries) + 1), rows, weights)
    order, counts = rows.argsort(stable=True), np.bincount(rows + 1, minlength=len(x) + 1)
    _pull(x, queries, d_x, counts.cumsum(), order // k, weights[order])
    return d_x, d_queries
