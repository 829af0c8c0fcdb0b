"""Reads a node of a captured graph as an operation, with the help of its example value."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mlfast.graph import operations as op
from mlfast.graph.operations import Operation, Operator
from mlfast.graph.patterns import BY_CALL, own_convolution
from mlfast.ops.dispatch.internals import is_traceable_wrapper_subclass, size_hint

_SIZE_QUERIES = {"size", "dim", "numel", torch.ops.aten.sym_size.int}
_IN_PLACE = {operator.iadd, operator.isub, operator.imul, operator.itruediv}
_MOST_AXES = 4
_COMMUTATIVE = Operator.ADD, Operator.MULTIPLY


def example(value: Any) -> Any:
    """A node's tensor without data, or its number. Anything else stands for itself."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def name_of(node: Node) -> str:
    """What a user would call this node's function."""
    return getattr(node.target, "__name__", str(node.target))


def _arguments(node: Node) -> dict[str, Any] | None:
    """By the names of its reader's parameters, if it has one that takes them all."""
    is_call = node.op in ("call_function", "call_method")
    pattern = BY_CALL.get(node.target) if is_call else None
    try:
        return pattern and inspect.signature(pattern.read).bind(*node.args, **node.kwargs).arguments
    except TypeError:  # an option such as `out` or `alpha`
        return None


def is_in_place(node: Node) -> bool:
    """Whether a node that has a reader writes its result into its first argument."""
    is_flagged = bool((_arguments(node) or {}).get("inplace"))
    return is_flagged or node.target in _IN_PLACE or name_of(node).endswith("_")


def is_size(node: Node) -> bool:
    """Whether it is worked out from shapes alone, and so is known when a plan is made."""
    if node.op not in ("call_function", "call_method"):
        return False
    if node.target in _SIZE_QUERIES or (node.target is getattr and node.args[1] == "shape"):
        return True
    is_number = isinstance(example(node), (int, torch.SymInt, torch.SymBool, torch.Size))
    operands = [example(other) for other in node.all_input_nodes]
    return is_number and all(isinstance(x, (int, torch.SymInt, torch.Size)) for x in operands)


def _is_one(size: Any) -> bool:
    return size_hint(size) == 1


def _classify(arithmetic: op.Arithmetic, result: Tensor) -> Operation | None:
    """By how its operands are broadcast."""

    def kept_axes(value: Any) -> list[int]:
        shape = getattr(example(value), "shape", ())
        return [axis for axis in range(-len(shape), 0) if not _is_one(shape[axis])]

    def is_whole(value: Any) -> bool:
        return getattr(example(value), "ndim", None) == result.ndim and kept_axes(
            value
        ) == kept_axes(result)

    input, other, kind = arithmetic
    if not is_whole(input) and kind in _COMMUTATIVE:
        input, other = other, input
    if not is_whole(input) or not isinstance(example(other), (int, float, Tensor)):
        return None
    if is_whole(other) and kind in _COMMUTATIVE:
        return op.Join(input, other, kind == Operator.MULTIPLY)
    axes = kept_axes(other)
    by_image = [-result.ndim, 1 - result.ndim], [-result.ndim]
    if result.ndim > 1 and axes in by_image and kind == Operator.MULTIPLY:
        return op.PerChannel(input, other, kind, 1 - result.ndim, is_per_image=True)
    if axes not in ([], [-1], [1 - result.ndim]):
        return None
    return op.PerChannel(input, other, kind, axes[0] if axes else None)


def _fits(operation: Operation, rank: int) -> bool:
    """Whether an operation on an input of this rank has the form that its kernel takes."""
    match operation:
        case op.Pooling() | op.AdaptivePooling():
            return rank == operation.axes + 2 or isinstance(operation, op.Pooling)
        case op.Mean(_, axes):
            axes = axes if isinstance(axes, (tuple, list)) else [axes]
            return rank > 2 and {axis % rank for axis in axes if type(axis) is int} == {
                *range(2, rank)
            }
        case op.Pad(_, widths):
            return rank > 2 and isinstance(widths, (tuple, list)) and len(widths) <= 2 * (rank - 2)
        case op.Dense(_, weight, bias):
            return example(weight).ndim == 2 and (bias is None or example(bias).ndim == 1)
        case op.Concatenate(inputs, axis):
            return type(axis) is int and all(example(part).ndim == rank for part in inputs)
    return True


def _is_ordinary(value: Any) -> bool:
    """A number, or dense floats of sizes that are known before the graph runs."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_ordinary, value))
    if not isinstance(value, Tensor):
        return isinstance(value, (int, torch.SymInt))
    if is_traceable_wrapper_subclass(value):
        return False
    is_sized = value.layout == torch.strided and not value.is_nested
    return is_sized and value.is_floating_point() and all(map(size_hint, value.shape))


def read(node: Node) -> Operation | None:
    """None if torch must run this node."""
    if _arguments(node) is None or is_size(node):
        return None
    result = example(node)
    if not _is_ordinary([result, *map(example, node.all_input_nodes)]):
        return None
    operation = BY_CALL[node.target].read(*node.args, **node.kwargs)
    if isinstance(operation, (op.View, op.Reshape, op.Same, type(None))):
        return operation
    if not isinstance(result, Tensor) or not 0 < result.ndim <= _MOST_AXES:
        return None
    if isinstance(operation, op.Arithmetic):
        is_uniform = all(
            getattr(example(x), "dtype", result.dtype) == result.dtype for x in node.args
        )
        return _classify(operation, result) if is_uniform or not is_in_place(node) else None
    first = example(operation[0])
    return (
        operation
        if _fits(operation, first.ndim if isinstance(first, Tensor) else result.ndim)
        else None
    )


def changes_layout(node: Node) -> bool:
    """Whether it changes a tensor's shape or strides in place, and with them its example value."""
    name = name_of(node)
    packet: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return "out" in node.kwargs or any(torch.Tag.inplace_view in each.tags for each in overloads)


def unwrap_own_ops(graph: Graph) -> None:
    """Turn each call of our convolution, and the taking of its output, into one node."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.mlfast._convolution.default):
        users = [user for user in node.users if user.users or user.target is not operator.getitem]
        if len(users) == 1 and users[0].target is operator.getitem and users[0].args[1] == 0:
            node.target, node.meta["example_value"] = own_convolution, example(users[0])
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.erase_node(user)
