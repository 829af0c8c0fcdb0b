"""The repulsion among all points of a t-SNE map, by Barnes and Hut's method, a leaf at a time.

The points of a leaf fill the lanes, and share one walk through the tree. A node that looks small
from all of them acts as one mass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.embedding.bundles import (
    LANES,
    as_lanes,
    as_points,
    gather,
    repeated,
    scaled,
    scatter,
    squares_plus,
)
from mlfast.kernels.cpu.embedding.student import similarity
from mlfast.kernels.cpu.embedding.tree import Tree
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import broadcast, lane_numbers, maximum, sum_lanes, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

_LEAVES_PER_TASK = 8
# The kernel is flat near 0, so even a node that touches a point looks small from this far.
_LEAST_SQUARED_DISTANCE = 0.25


class _Walk(NamedTuple):
    waiting: View
    far: View  # nodes that act as one mass
    near: View  # leaves whose points act one by one


@jit
def _walk(tree: Tree, leaf: int, width: Any, angle: float, walk: _Walk) -> tuple[int, int]:
    """Breadth first and without branches. Returns the counts of far and near nodes."""
    low, high = as_points(tree.lows, width)[leaf], as_points(tree.highs, width)[leaf]
    centres, leaves = as_points(tree.centres, width), len(tree.spans) // 2
    walk.waiting[0] = 1
    done, waiting, far, near = 0, 1, 0, 0
    while done < waiting:
        node = walk.waiting[done]
        gap = maximum(0, maximum(low - centres[node], centres[node] - high))
        is_far = tree.sizes[node] < angle * angle * (sum_lanes(gap * gap) + _LEAST_SQUARED_DISTANCE)
        walk.far[far] = walk.near[near] = node
        walk.waiting[waiting], walk.waiting[waiting + 1] = 2 * node, 2 * node + 1
        far, near = far + is_far, near + ((not is_far) & (node >= leaves))
        done, waiting = done + 1, waiting + 2 * ((not is_far) & (node < leaves))
    return far, near


@jit
def _repel_leaves(
    task: int,
    tree: Tree,
    matrix: View,
    width: Any,
    freedom: Any,
    angle: float,
    pushes: View,
    sums: View,
    walk: _Walk,
) -> None:
    centres, members = as_points(tree.centres, width), as_points(tree.members, width)
    ones, total = broadcast(1, as_lanes(tree.sizes)), 0.0
    first = len(tree.spans) // 2 + task * _LEAVES_PER_TASK
    for leaf in range(first, min(first + _LEAVES_PER_TASK, len(tree.spans))):
        indices = tree.order[tree.spans[leaf, 0] :]
        own = gather(as_points(matrix, width), indices)
        push, similarities = broadcast(0, own), -ones  # each point meets itself once
        far, near = _walk(tree, leaf, width, angle, walk)
        for index in range(near):
            for member in range(tree.spans[walk.near[index], 0], tree.spans[walk.near[index], 1]):
                offset = own - repeated(members[member])
                w = 1 / squares_plus(offset, ones)
                q = similarity(freedom, w)
                push, similarities = push + scaled(offset, q * w), similarities + q
        for index in range(far):
            offset = own - repeated(centres[walk.far[index]])
            w = 1 / squares_plus(offset, ones)
            q = similarity(freedom, w) * tree.masses[walk.far[index]]
            push, similarities = push + scaled(offset, q * w), similarities + q
        scatter(as_points(pushes, width), indices, push)
        is_point = lane_numbers(LANES) < tree.spans[leaf, 1] - tree.spans[leaf, 0]
        total += sum_lanes(where(is_point, similarities, 0))
    sums[task] = total


def new_sums(tree: Tree) -> Tensor:
    """Room for the parts of the sum of all similarities."""
    return tree.sizes.new_zeros(ceil_div(len(tree.spans) // 2, _LEAVES_PER_TASK)).double()


def repel(
    tree: Tree, points: Tensor, freedom: int, angle: float, pushes: Tensor, sums: Tensor
) -> None:
    """With similarities q: write Σⱼ q w (yᵢ - yⱼ) to `pushes`, and parts of Σ q to `sums`."""
    walk = _Walk(*[Scratch(torch.int64, (len(tree.spans) + 2,), is_zeroed=False)] * 3)
    sources = min(len(points), int(200 / (angle**2 + 1e-6)))
    arguments = tree, points, Constant(points.shape[1]), Constant(freedom), angle, pushes, sums
    launch(_repel_leaves, *arguments, walk, tasks=len(sums), cost=_LEAVES_PER_TASK * 20 * sources)
