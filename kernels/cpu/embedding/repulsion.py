"""The repulsion among all points of a t-SNE map, by Barnes and Hut's method, a leaf at a time.

The points of a leaf fill the lanes. A node that looks small from all of them acts as one mass.
"""

from typing import Any, NamedTuple

import numpy as np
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
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    lane_numbers,
    lowest_bit,
    maximum,
    sum_lanes,
    to_bits,
    where,
)
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

# The kernel is flat near 0, so even a node that touches a point looks small from this far.
_LEAST_SQUARED_DISTANCE = 0.25
_WORD = 64  # nodes whose bits fill an int64


class _Walk(NamedTuple):
    """The nodes that `LANES` leaves have met. Each mask has a bit for each leaf."""

    leaves: View  # (LANES,) int32
    nodes: View  # int32
    far: View  # int32 masks: the node acts as one mass. Before its turn: the leaf has come this far
    near: View  # int32 masks: the node is a leaf whose points act one by one


@jit
def _walk(tree: Tree, width: Any, angle: float, walk: _Walk) -> int:
    """Breadth first, for all leaves at once and without branches. Returns the count of nodes."""
    low = gather(as_points(tree.lows, width), walk.leaves)
    high = gather(as_points(tree.highs, width), walk.leaves)
    centres, first_leaf = as_points(tree.centres, width), len(tree.spans) // 2
    least = broadcast(_LEAST_SQUARED_DISTANCE, as_lanes(tree.sizes))
    walk.nodes[0], walk.far[0] = 1, (1 << LANES) - 1
    done, count = 0, 1
    while done < count:
        node, present = np.int64(walk.nodes[done]), walk.far[done]
        centre = repeated(centres, node)
        squares = squares_plus(maximum(0, maximum(low - centre, centre - high)), least)
        close = present & to_bits(squares * (angle * angle) <= tree.sizes[node])
        walk.far[done], walk.near[done] = present ^ close, close if node >= first_leaf else 0
        walk.nodes[count], walk.nodes[count + 1] = 2 * node, 2 * node + 1
        walk.far[count] = walk.far[count + 1] = close
        done, count = done + 1, count + 2 * ((close != 0) & (node < first_leaf))
    vectors(walk.far[count:], _WORD)[0] = vectors(walk.near[count:], _WORD)[0] = 0
    return count


@jit
def _met_by(masks: View, first: int, lane: int) -> int:
    """A bit for each of `_WORD` nodes."""
    return to_bits(vectors(masks[first:], _WORD)[0] & 1 << lane != 0)


@jit
def _push_leaf(
    tree: Tree, own: Vector, width: Any, freedom: Any, walk: _Walk, count: int, lane: int
) -> tuple[Vector, Vector]:
    centres, members = as_points(tree.centres, width), as_points(tree.members, width)
    ones = broadcast(1, as_lanes(tree.sizes))
    push, similarities = broadcast(0, own), -ones  # each point meets itself once
    for first in range(0, count, _WORD):
        far, near = _met_by(walk.far, first, lane), _met_by(walk.near, first, lane)
        while far != 0:
            node, far = np.int64(walk.nodes[first + lowest_bit(far)]), far & far - 1
            offset = own - repeated(centres, node)
            w = 1 / squares_plus(offset, ones)
            q = similarity(freedom, w) * tree.masses[node]
            push, similarities = push + scaled(offset, q * w), similarities + q
        while near != 0:
            node, near = np.int64(walk.nodes[first + lowest_bit(near)]), near & near - 1
            for member in range(tree.spans[node, 0], tree.spans[node, 1]):
                offset = own - repeated(members, member)
                w = 1 / squares_plus(offset, ones)
                q = similarity(freedom, w)
                push, similarities = push + scaled(offset, q * w), similarities + q
    return push, similarities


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
    first, total = len(tree.spans) // 2 + task * LANES, 0.0
    for lane in range(LANES):
        walk.leaves[lane] = min(first + lane, len(tree.spans) - 1)
    count = _walk(tree, width, angle, walk)
    for lane in range(min(LANES, len(tree.spans) - first)):
        start, end = tree.spans[first + lane, 0], tree.spans[first + lane, 1]
        own = gather(as_points(matrix, width), tree.order[start:])
        push, similarities = _push_leaf(tree, own, width, freedom, walk, count, lane)
        scatter(as_points(pushes, width), tree.order[start:], push)
        total += sum_lanes(where(lane_numbers(LANES) < end - start, similarities, 0))
    sums[task] = total


def new_sums(tree: Tree) -> Tensor:
    """Room for the parts of the sum of all similarities."""
    return tree.sizes.new_zeros(ceil_div(len(tree.spans) // 2, LANES)).double()


def repel(
    tree: Tree, points: Tensor, freedom: int, angle: float, pushes: Tensor, sums: Tensor
) -> None:
    """With similarities q: write Σⱼ q w (yᵢ - yⱼ) to `pushes`, and parts of Σ q to `sums`."""
    room = Scratch(torch.int32, (len(tree.spans) + _WORD,), is_zeroed=False)
    walk = _Walk(Scratch(torch.int32, (LANES,)), room, room, room)
    sources = min(len(points), int(200 / (angle**2 + 1e-6)))
    arguments = tree, points, Constant(points.shape[1]), Constant(freedom), angle, pushes, sums
    launch(_repel_leaves, *arguments, walk, tasks=len(sums), cost=LANES * 20 * sources)
