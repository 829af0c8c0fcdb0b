"""Finds the first steps of a segment that are better run on a few images of a batch at a time.

Their activations then stay in cache from one layer to the next, and the arena stays small. Later
layers have more weights than activations, and so are better off with the whole batch.
"""

import math
import operator
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from mlfast.graph import operations as op
from mlfast.graph.reading import example, name_of
from mlfast.graph.steps import Steps, operands
from mlfast.graph.weights import Pin
from mlfast.kernels.sizes import ceil_div
from mlfast.ops.dispatch.internals import size_hint

_CACHED_BYTES = 1 << 23  # of one result. The thread count has no say, as it must change no bit
_MOST_PARTS = 16  # each is recorded
_AXIS_VIEWS = {"permute", "transpose", "movedim", "chunk", "split"}


class Prefix(NamedTuple):
    """Steps that treat each image by itself."""

    steps: list[Node]
    input: Node
    results: list[Node]  # that are needed afterwards
    at_once: int


def _values(node: Node) -> int:
    value = example(node)
    return math.prod(map(size_hint, value.shape)) if isinstance(value, Tensor) else 0


def _first_axis(value: Tensor) -> tuple[int, int]:
    return size_hint(value.shape[0]), size_hint(value.stride(0))


def _image_operands(node: Node, operation: op.Operation | None) -> list[Node] | None:
    """Those whose first axis is the result's, image for image. None if the step could mix them."""
    result = example(node)
    match operation:
        case op.View(source) if node.target is operator.getitem:
            return None if isinstance(example(source), Tensor) else [source]  # one of its chunks
        case op.View(source) if name_of(node) in _AXIS_VIEWS:
            parts = result if isinstance(result, (tuple, list)) else [result]
            return (
                [source] if {*map(_first_axis, parts)} == {_first_axis(example(source))} else None
            )
        case op.View() | op.Reshape() | None:
            return None
        case op.Concatenate(inputs, axis):
            return list(inputs) if axis % result.ndim else None
        case op.Chain(start, axis, affines, residual) if result.ndim > 1 and axis != -result.ndim:
            others = [x.other for x in affines if isinstance(x, op.PerChannel) and x.is_per_image]
            return [start.input, *others, *([] if residual is None else [residual])]
        case op.Chain():
            return None
    is_batched = (
        result.ndim == operation.axes + 2 if isinstance(operation, op.Pooling) else result.ndim > 1
    )
    return [operation.input] if is_batched else None


def find_prefix(steps: Steps, values: dict[Node, Any]) -> Prefix | None:
    """For these inputs. None if nothing is gained, or if weights would be packed each time."""
    tensors = [node for node, value in values.items() if isinstance(value, Tensor)]
    if len(tensors) != 1 or values[tensors[0]].ndim < 2:
        return None
    (input,), batch = tensors, values[tensors[0]]
    bytes_per_value = batch.nbytes / _values(input)  # the example's sizes may be other ones
    split, live = {input}, {input}
    order, largest, is_wanted, end, results = list[Node](), 0.0, False, 0, list[Node]()
    for node, operation in steps.operations.items():
        images = _image_operands(node, operation)
        others = (x for x in operands(node, operation) if x not in (images or ()))
        if (
            images is None
            or not split >= {*images}
            or not all(isinstance(values.get(x), Pin) for x in others)
        ):
            break
        order.append(node)
        split.add(node)
        live = (live | {node}) - {*steps.last_uses[node]}
        nbytes = _values(node) * bytes_per_value
        largest, is_wanted = max(largest, nbytes), is_wanted or nbytes > _CACHED_BYTES
        # End at a small result between blocks, where no concatenation is half filled.
        if is_wanted and live - {input} == {node} and 0 < nbytes <= _CACHED_BYTES:
            end, results, is_wanted = len(order), [node], False
    if is_wanted and all(map(_values, live)):
        end, results = len(order), [node for node in order if node in live]
    fitting = int(_CACHED_BYTES * len(batch) / (largest or 1))
    at_once = 2 * max(fitting // 2, ceil_div(len(batch), 2 * _MOST_PARTS))  # even for most machines
    return Prefix(order[:end], input, results, at_once) if end and at_once < len(batch) else None
