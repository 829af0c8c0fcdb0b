"""Cuts a captured graph into segments that we run, and the nodes between them, which torch runs.

A node that we cannot read may do anything to any tensor that it can reach. So it ends the segment,
and everything that leaves a segment is a new tensor with the strides that eager would have given.
Inside a segment nothing is changed in place, and so steps may be merged, moved and laid out freely.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mlfast.graph import chains, reading
from mlfast.graph import operations as op
from mlfast.graph.operations import Operation
from mlfast.graph.reading import example, is_in_place, is_size, name_of
from mlfast.ops.dispatch.internals import IDLE_CALLS, is_module_state

VIEWS = op.View, op.Reshape
_FACTORIES = torch.empty, torch.rand


@dataclass
class Stretch:
    """The nodes of one segment, in order. A size has no operation."""

    operations: dict[Node, Operation | None] = field(default_factory=dict)
    #: The storages that it reads from outside.
    reads: set[Any] = field(default_factory=set)

    def add(self, node: Node, operation: Operation | None) -> None:
        self.reads |= _storages(*(x for x in node.all_input_nodes if x not in self.operations))
        self.operations[node] = operation

    def has_product(self) -> bool:
        """Without one, a change of layout would cost more than our kernels gain."""
        starts = (x.start if isinstance(x, op.Chain) else x for x in self.operations.values())
        return any(isinstance(start, (op.Convolve, op.Dense)) for start in starts)


def _storages(*nodes: Node) -> set[Any]:
    values = [example(node) for node in nodes]
    return {x.untyped_storage() for x in values if isinstance(x, Tensor) and not x.is_sparse}


def _simplify(graph: Graph) -> dict[Node, Operation | None]:
    """Read each node. Later uses of a tensor changed in place become uses of that change."""
    for node in reversed(graph.nodes):  # which argument checks leave behind
        if node.target in (getattr, *IDLE_CALLS) and not node.users:
            graph.erase_node(node)
    reading.unwrap_own_ops(graph)
    unreliable = {id(example(node)) for node in graph.nodes if reading.changes_layout(node)}
    operations: dict[Node, Operation | None] = {}
    for node in list(graph.nodes):
        is_reliable = unreliable.isdisjoint(id(example(x)) for x in (node, *node.all_input_nodes))
        operation = operations[node] = reading.read(node) if is_reliable else None
        if isinstance(operation, op.Same):
            node.replace_all_uses_with(operation.input)
            graph.erase_node(node)
        elif (
            operation is not None
            and node.args
            and is_in_place(node)
            and isinstance(node.args[0], Node)
        ):
            node.args[0].replace_all_uses_with(node, lambda user: user not in operations)
    return operations


def _is_private(node: Any, stretch: Stretch) -> bool:
    """Whether changing this tensor in place could be seen under no other name."""
    if node not in stretch.operations or isinstance(stretch.operations[node], VIEWS):
        return False
    return not any(isinstance(stretch.operations.get(user), VIEWS) for user in node.users)


def _unpacks_from_outside(node: Node, stretch: Stretch) -> bool:
    """Whether it reads a tuple of tensors, which cannot be a segment's input."""
    outside = (example(x) for x in node.all_input_nodes if x not in stretch.operations)
    return any(isinstance(x, (tuple, list)) and not isinstance(x, torch.Size) for x in outside)


def _is_noise(node: Node, noise: set[Node]) -> bool:
    """Whether it makes a tensor from nothing, or from such tensors, as stochastic depth does."""
    sources = node.all_input_nodes
    is_new = node.target in _FACTORIES or (node.op == "call_method" and bool(sources))
    return is_new and isinstance(example(node), Tensor) and noise >= {*sources}


def module_state(graph: Graph) -> set[Node]:
    """The parameters and buffers, and the tensors that depend on nothing else."""
    found = set[Node]()
    for node in graph.nodes:
        if node.op == "placeholder":
            if is_module_state(node):
                found.add(node)
        elif (
            node.op.startswith("call")
            and isinstance(example(node), Tensor)
            and found >= {*node.all_input_nodes}
        ):
            found.add(node)
    return found


def _is_count(node: Node) -> bool:
    """Whether it adds a number to an input, as BatchNorm does to count batches."""
    is_addition = node.op == "call_method" and node.target == "add_"
    return is_addition and [x.op for x in node.all_input_nodes] == ["placeholder"]


def stretches(graph: Graph) -> list[Stretch]:
    """Find the segments. Work on weights alone is moved out of their way, where that is safe."""
    operations, state, found = _simplify(graph), module_state(graph), [Stretch()]
    noise = set[Node]()  # a segment draws no random numbers, so their order stays
    for node in list(graph.nodes):
        operation, stretch = operations[node], found[-1]
        if node.op in ("placeholder", "get_attr"):
            continue
        is_drawn = _is_noise(node, noise)
        is_aside = node in state or is_drawn or (_is_count(node) and operation is None)
        if is_aside and stretch.reads.isdisjoint(_storages(*node.all_input_nodes)):
            noise.update([node] * is_drawn)
            if stretch.operations:
                next(iter(stretch.operations)).prepend(node)
        elif is_size(node) or (
            operation is not None
            and node not in state
            and not _unpacks_from_outside(node, stretch)
            and (not is_in_place(node) or _is_private(next(iter(node.args), None), stretch))
        ):
            stretch.add(node, operation)
        elif stretch.operations:
            found.append(Stretch())
    return [stretch for stretch in found if stretch.has_product()]


def _continuation(node: Node, operation: Operation) -> Operation | None:
    """`operation` with `node` as its input, if it reads that just once."""
    if isinstance(operation, op.Join):
        if operation.input is operation.other:
            return None
        return (
            operation
            if operation.input is node
            else operation._replace(input=node, other=operation.input)
        )
    return operation if operation is not None and operation[0] is node else None


def _updates_shared_statistics(chain: op.Chain) -> bool:
    norms = [x for x in chain.affines if isinstance(x, op.BatchNorm) and x.mean is not None]
    return any(len(norm.mean.users) > 1 for norm in norms) and any(
        norm.is_training for norm in norms
    )


def _grow(
    chain: op.Chain, node: Node, steps: dict[Node, Operation | None]
) -> tuple[op.Chain, Node, str]:
    """Take in the steps after `node`. Returns the chain, its last node, and why it ends there."""
    while len(node.users) == 1:
        (user,) = node.users
        following = _continuation(node, steps.get(user))
        # Waiting for a residual could change the order in which shared statistics are updated.
        if following is None or _updates_shared_statistics(chain):
            longer = None
        else:
            longer = chains.extend(chain, following, example(node).ndim)
        if longer is None:
            where = "" if user in steps else ", which runs in torch"
            ending = f"{name_of(user)} follows it{where}"
            return chain, node, "its result is returned" if user.op == "output" else ending
        del steps[node]
        chain, node = longer, user
    return chain, node, "its result is used more than once"


def merge_chains(stretch: Stretch) -> tuple[dict[Node, Operation | None], dict[Node, str]]:
    """Return the steps, each under its last node, and why each chain goes no further."""
    steps, endings = dict(stretch.operations), dict[Node, str]()
    for node, operation in stretch.operations.items():
        is_free = steps.get(node, False) is operation  # no chain has taken it in
        if is_free and (chain := chains.begin(operation, getattr(example(node), "ndim", None))):
            chain, last, ending = _grow(chain, node, steps)
            steps[last], endings[last] = chain, ending
    return steps, endings
