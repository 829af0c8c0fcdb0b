"""A k-d tree over a map's points, in which each leaf is one bundle.

Its shape depends only on their number: node i has the children 2i and 2i + 1, and the second half
of the nodes are the leaves. `sort_points` deals the points to the leaves. `refit` follows them as
they move, so a tree stays right, though it grows slower to use, until they are dealt again.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.embedding.bundles import LANES, as_points
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import as_integers, broadcast, max_lane, maximum, minimum
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

_LEAVES_PER_TASK = 64
_INDEX_BITS = 32


class Tree(NamedTuple):
    """Node 0 is unused."""

    order: View  # (leaves * LANES,) int32: the points, leaf by leaf, and the last one repeated
    spans: View  # (nodes, 2): each node's start and end in `order`
    members: View  # (leaves * LANES, width): the points in that order
    lows: View  # (nodes, width): the corners of a box
    highs: View
    centres: View  # of mass
    masses: View  # (nodes,) float32
    sizes: View  # (nodes,) float32: the square of the box's longest side


def new_tree(n: int, width: int) -> Tree:
    """For n points, which are not dealt yet."""
    leaves = ceil_div(n, LANES)
    slots, spans = np.zeros(2 * leaves, np.int64), np.zeros((2 * leaves, 2), np.int64)
    slots[leaves:] = LANES
    levels = [np.arange(1 << i, min(2 << i, leaves)) for i in range((leaves - 1).bit_length())]
    for parents in reversed(levels):
        slots[parents] = slots[2 * parents] + slots[2 * parents + 1]
    for parents in levels:
        spans[2 * parents, 0] = spans[parents, 0]
        spans[2 * parents + 1, 0] = spans[parents, 0] + slots[2 * parents]
    spans[:, 1] = np.minimum(spans[:, 0] + slots, n)
    parts = (
        np.minimum(np.arange(leaves * LANES), n - 1).astype(np.int32),
        spans,
        np.zeros((leaves * LANES, width), np.float32),
        *np.zeros((3, 2 * leaves, width), np.float32),
        np.diff(spans)[:, 0].astype(np.float32),
        np.zeros(2 * leaves, np.float32),
    )
    return Tree(*map(torch.from_numpy, parts))


@jit
def _select(keys: View, rank: int) -> None:
    """Move the `rank` least of these different keys to the front: quickselect without branches."""
    start, end = 0, len(keys)
    while start < rank < end:
        a, b, c = keys[start], keys[(start + end) // 2], keys[end - 1]
        pivot, middle = max(min(a, b), min(max(a, b), c)), start
        for index in range(start, end):
            key = keys[index]
            keys[index], keys[middle] = keys[middle], key
            middle += key < pivot
        start, end = (middle, end) if middle <= rank else (start, middle)


@jit
def _split_node(
    task: int, first: int, tree: Tree, matrix: View, width: Any, all_keys: View
) -> None:
    node, points = first + task, as_points(matrix, width)
    start, end = tree.spans[node, 0], tree.spans[node, 1]
    order, keys = tree.order[start:end], all_keys[start:end]
    low = high = points[order[0]]
    for index in range(len(order)):
        low, high = minimum(low, points[order[index]]), maximum(high, points[order[index]])
    sides, axis = high - low, 0
    for other in range(len(sides)):
        axis = other if sides[other] > sides[axis] else axis
    for index in range(len(order)):  # a positive float's bits sort as it does
        bits = as_integers(abs(points[order[index]] - low))[axis]
        keys[index] = np.int64(bits) << _INDEX_BITS | order[index]
    _select(keys, tree.spans[2 * node, 1] - start)
    for index in range(len(order)):
        order[index] = keys[index] & (1 << _INDEX_BITS) - 1
    if end == len(all_keys):
        for index in range(end, len(tree.order)):
            tree.order[index] = tree.order[end - 1]


def sort_points(tree: Tree, points: Tensor, keys: Tensor) -> None:
    """Halve each node along its longest side, level by level. `keys` is room for n int64."""
    (n, width), leaves = points.shape, len(tree.spans) // 2
    for first in (1 << level for level in range((leaves - 1).bit_length())):
        arguments = first, tree, points, Constant(width), keys
        launch(_split_node, *arguments, tasks=min(first, leaves - first), cost=50 * n // first)


@jit
def _fit_leaves(task: int, tree: Tree, matrix: View, width: Any) -> None:
    points, members = as_points(matrix, width), as_points(tree.members, width)
    first = len(tree.spans) // 2 + task * _LEAVES_PER_TASK
    for leaf in range(first, min(first + _LEAVES_PER_TASK, len(tree.spans))):
        low = high = points[tree.order[tree.spans[leaf, 0]]]
        total = broadcast(0, points)
        for index in range(tree.spans[leaf, 0], tree.spans[leaf, 1]):
            members[index] = point = points[tree.order[index]]
            low, high, total = minimum(low, point), maximum(high, point), total + point
        _store_node(tree, leaf, width, low, high, total)


@jit
def _store_node(tree: Tree, node: int, width: Any, low: Any, high: Any, total: Any) -> None:
    as_points(tree.lows, width)[node], as_points(tree.highs, width)[node] = low, high
    as_points(tree.centres, width)[node] = total / tree.masses[node]
    tree.sizes[node] = max_lane((high - low) * (high - low))


@jit
def _fit_branches(task: int, tree: Tree, width: Any) -> None:
    lows, highs = as_points(tree.lows, width), as_points(tree.highs, width)
    centres = as_points(tree.centres, width)
    for node in range(len(tree.spans) // 2 - 1, 0, -1):
        left, right = 2 * node, 2 * node + 1
        low, high = minimum(lows[left], lows[right]), maximum(highs[left], highs[right])
        total = centres[left] * tree.masses[left] + centres[right] * tree.masses[right]
        _store_node(tree, node, width, low, high, total)


def refit(tree: Tree, points: Tensor) -> None:
    """Measure each node's points where they are now."""
    leaves, width = len(tree.spans) // 2, Constant(points.shape[1])
    tasks = ceil_div(leaves, _LEAVES_PER_TASK)
    launch(_fit_leaves, tree, points, width, tasks=tasks, cost=10 * LANES * _LEAVES_PER_TASK)
    launch(_fit_branches, tree, width, tasks=1, cost=20 * leaves)
