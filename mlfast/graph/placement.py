"""Lets the operands of a concatenation be computed straight into its result."""

import itertools
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from mlfast.graph import operations as op
from mlfast.graph.partition import VIEWS
from mlfast.graph.reading import example
from mlfast.graph.steps import Steps


class Slot(NamedTuple):
    """Some channels of a concatenation."""

    whole: Node
    first: int
    channels: int
    whole_channels: int


def _root(node: Node, steps: Steps) -> Node:
    while isinstance(operation := steps.operations.get(node), VIEWS):
        node = operation.input
    return node


def _channels(node: Node) -> int | None:
    value = example(node)
    return (
        value.shape[1]
        if isinstance(value, Tensor) and value.ndim > 1 and type(value.shape[1]) is int
        else None
    )


def find_slots(steps: Steps) -> dict[Node, Slot]:
    """Where steps should put their results. The concatenation checks that they lie as it needs.

    Later concatenations choose first: in a dense block each earlier one is then a view of the last.
    """
    slots = dict[Node, Slot]()
    for node, operation in reversed(steps.operations.items()):
        if not isinstance(operation, op.Concatenate) or operation.axis % example(node).ndim != 1:
            continue
        if None in map(_channels, (node, *operation.inputs)):
            continue
        first = 0
        for root, parts in itertools.groupby(operation.inputs, lambda part: _root(part, steps)):
            channels = sum(
                example(part).shape[1] for part in parts
            )  # a whole tensor, or its chunks
            if root in steps.operations and _channels(root) == channels:
                slots.setdefault(root, Slot(node, first, channels, example(node).shape[1]))
            first += channels
    return slots
