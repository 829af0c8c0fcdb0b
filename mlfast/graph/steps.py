"""What a segment computes, from which inputs, and what leaves it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from mlfast.graph import operations as op
from mlfast.graph.operations import Operation
from mlfast.graph.partition import VIEWS, Stretch, merge_chains
from mlfast.graph.reading import example
from mlfast.ops.dispatch.internals import size_hint


def with_values(operation: Operation, value_of: Callable[[Node], Any]) -> Operation:
    """The operation, with each node among its fields replaced."""
    return map_arg(operation, value_of)


def call_node(node: Node, values: dict[Node, Any]) -> Any:
    """Run a node as it stands, on these values."""
    arguments, options = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(arguments[0], node.target)(*arguments[1:], **options)  # type: ignore[arg-type]
    return node.target(*arguments, **options)  # type: ignore[operator]


def reshaped_like(node: Node, values: dict[Node, Any]) -> torch.Size:
    """The shape that a `Reshape` gives. Its own input may have strides that `view` would refuse."""
    source, *others = node.all_input_nodes
    contiguous = torch.empty(values[source].shape, device="meta")
    return call_node(node, {source: contiguous} | {other: values[other] for other in others}).shape


def operands(node: Node, operation: Operation | None) -> list[Node]:
    """The values that a step reads."""
    if not isinstance(operation, op.Chain):
        return node.all_input_nodes
    found: list[Node] = []
    with_values(operation, found.append)
    return found


def _axis_order(tensor: Tensor) -> list[int]:
    """From the axis whose elements lie farthest apart."""
    strides, sizes = (list(map(size_hint, part)) for part in (tensor.stride(), tensor.shape))
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], -sizes[axis]))


@dataclass
class Steps:
    """The nodes have left the graph, and only name the values."""

    operations: dict[Node, Operation | None]  # in order; a size has none
    endings: dict[Node, str]  # why each chain goes no further
    inputs: list[Node]
    outputs: list[Node]
    #: Views that are used outside. torch takes them again, of outputs that have eager's strides.
    retaken: list[Node]
    axis_orders: dict[Node, list[int]]  # of the outputs
    last_uses: dict[Node, list[Node]]  # the values that nothing needs after each step


def steps_of(stretch: Stretch) -> Steps:
    """Merge a stretch's chains, and find what enters and leaves it."""
    (operations, endings), members = merge_chains(stretch), stretch.operations
    retaken, outputs = list[Node](), list[Node]()
    for node in reversed(members):
        if any(user not in members or user in retaken for user in node.users):
            (retaken if isinstance(members[node], VIEWS) else outputs).insert(0, node)

    # In the order of their last nodes, by when every operand is ready.
    operations = {node: operations[node] for node in members if node in operations}
    last_reader = {x: node for node, step in operations.items() for x in operands(node, step)}
    last_uses: dict[Node, list[Node]] = {node: [] for node in operations}
    for value, reader in last_reader.items():
        if value not in outputs:
            last_uses[reader].append(value)
    inputs = [value for value in last_reader if value not in operations]
    orders = {x: _axis_order(example(x)) for x in outputs if isinstance(example(x), Tensor)}
    return Steps(operations, endings, inputs, outputs, retaken, orders, last_uses)
