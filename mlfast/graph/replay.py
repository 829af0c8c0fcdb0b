"""Records all launches of a segment for inputs of one size, so that they replay from one arena."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mlfast.graph import layouts, lowering
from mlfast.graph import operations as op
from mlfast.graph.batching import Prefix, find_prefix
from mlfast.graph.placement import find_slots
from mlfast.graph.reading import example
from mlfast.graph.steps import Steps, call_node, reshaped_like, with_values
from mlfast.graph.weights import Pin
from mlfast.kernels.cpu.bands import join_stages
from mlfast.kernels.cpu.recording import Recording, current, labelled

_KINDS = {
    op.Dense: "dense layers",
    op.Pooling: "pooling",
    op.AdaptivePooling: "pooling",
    op.Mean: "pooling",
    op.Resample: "upsampling",
    op.LayerNorm: "LayerNorm",
}


def _kind(operation: op.Operation) -> str:
    """For a profile. Copies get no label."""
    if not isinstance(operation, op.Chain):
        return _KINDS.get(type(operation), "")
    if not isinstance(conv := operation.start, op.Convolve):
        return _KINDS.get(type(conv), "norms, gates and activations")
    _, channels, *kernel = example(conv.weight).shape
    *_, groups, output_padding = conv.options
    size = "1-D" if conv.axes == 1 else "x".join(map(str, kernel))
    kind = "" if groups == 1 else "depthwise " if channels == 1 else "grouped "
    return f"{size} {kind}{'transposed ' * (output_padding is not None)}convolutions"


class Walk:
    """One pass over the steps, on tensors without data."""

    def __init__(self, steps: Steps, values: dict[Node, Any], dtype: torch.dtype) -> None:
        self.steps, self.values, self.dtype = steps, values, dtype
        self.slots, self.wholes = find_slots(steps), dict[Node, Tensor]()
        self.results = dict[Node, Tensor]()
        self.given = dict[Node, lowering.Destination]()  # by the walk that this is a part of

    def destination(self, node: Node, shape: Sequence[int], axis: int) -> Tensor:
        """Where a step puts its result, which has dense channels along this axis from the end."""
        if node in self.given:
            return self.given[node](shape, axis)
        if (slot := self.slots.get(node)) and axis == 1 - len(shape):
            if slot.whole not in self.wholes:
                whole_shape = shape[0], slot.whole_channels, *shape[2:]
                self.wholes[slot.whole] = self.destination(slot.whole, whole_shape, axis)
            part = self.wholes[slot.whole][:, slot.first : slot.first + shape[1]]
            if part.shape == tuple(shape):
                return part
        if len(order := self.steps.axis_orders.get(node, ())) == len(shape):
            result = layouts.permuted_temporary(self.dtype, shape, order)
            if result.stride(axis) == 1:
                self.results[node] = result
                return result
        return layouts.dense_temporary(self.dtype, shape, axis)

    def is_as_planned(self, node: Node, parts: list[Tensor]) -> bool:
        """Whether filling in this concatenation's other parts would overwrite nothing."""
        taken, first = [slot for slot in self.slots.values() if slot.whole is node], 0
        for part in parts:
            place = self.wholes[node][:, first : first + part.shape[1]]
            if any(
                0 <= first - slot.first < slot.channels for slot in taken
            ) and not layouts.lies_at(part, place):
                return False
            first += part.shape[1]
        return True

    def concatenate(self, node: Node, parts: list[Tensor], axis: int) -> Tensor:
        sizes, shape, first = [part.shape[axis] for part in parts], list(parts[0].shape), parts[0]
        shape[axis] = sum(sizes)
        reach = first.storage_offset() + sum(
            (n - 1) * step for n, step in zip(shape, first.stride(), strict=True)
        )
        if reach * first.itemsize < first.untyped_storage().nbytes():
            joined = first.as_strided(shape, first.stride())
            if all(map(layouts.lies_at, parts, joined.split(sizes, axis))):
                return joined

        whole = self.wholes.get(node)
        if whole is None or list(whole.shape) != shape or not self.is_as_planned(node, parts):
            whole = layouts.dense_temporary(self.dtype, shape, layouts.dense_axis(first))
        for part, place in zip(parts, whole.split(sizes, axis), strict=True):
            if not layouts.lies_at(part, place):
                layouts.copy(part, place)
        return whole

    def step(self, node: Node, operation: op.Operation | None) -> Any:
        if operation is None or isinstance(operation, (op.View, op.Reshape)):
            operands = {x: lowering.as_tensor(self.values[x]) for x in node.all_input_nodes}
            if isinstance(operation, op.Reshape):
                return layouts.reshape(operands[operation.input], reshaped_like(node, operands))
            return call_node(node, operands)
        operation = with_values(operation, self.values.__getitem__)
        if isinstance(operation, op.Concatenate):
            return self.concatenate(
                node, list(map(lowering.as_tensor, operation.inputs)), operation.axis
            )
        return lowering.lower(operation, lambda shape, axis: self.destination(node, shape, axis))

    def take(self, nodes: list[Node]) -> None:
        for node in nodes:
            with labelled(_kind(operation := self.steps.operations[node])):
                self.values[node] = self.step(node, operation)

    def take_in_parts(self, prefix: Prefix) -> None:
        batch, inputs = self.values[prefix.input], dict(self.values)

        def place(images: slice, node: Node, shape: Sequence[int], axis: int) -> Tensor:
            if node not in self.values:
                self.values[node] = self.destination(node, (len(batch), *shape[1:]), axis)
            return self.values[node][images]

        for first in range(0, len(batch), prefix.at_once):
            images = slice(first, first + prefix.at_once)
            part = Walk(self.steps, inputs | {prefix.input: batch[images]}, self.dtype)
            part.given = {x: functools.partial(place, images, x) for x in prefix.results}
            part.take(prefix.steps)
            for node, value in ((x, part.values[x]) for x in prefix.results):
                target = place(images, node, value.shape, layouts.dense_axis(value))
                if not layouts.lies_at(value, target):
                    layouts.copy(value, target)

    def output(self, node: Node) -> Tensor:
        """A new tensor with eager's strides."""
        value, result = self.values[node], self.results.get(node)
        if result is None or not layouts.lies_at(value, result):
            result = layouts.permuted_temporary(
                self.dtype, value.shape, self.steps.axis_orders[node]
            )
            layouts.copy(value, result)
        return result


class Replay:
    """A segment's plan. Call it with values like `examples`, which belong to `nodes`."""

    def __init__(
        self,
        steps: Steps,
        nodes: list[Node],
        examples: list[Any],
        pinned: dict[Node, Pin],
        dtype: torch.dtype,
    ) -> None:
        self._pins, self._sizes = pinned, dict[int, Any]()

        def launch_all(*stand_ins: Any) -> tuple[Tensor, ...]:
            walk = Walk(steps, dict(zip(nodes, stand_ins, strict=True)) | pinned, dtype)
            prefix = find_prefix(steps, walk.values)
            if prefix is not None:
                walk.take_in_parts(prefix)
            walk.take([*steps.operations][len(prefix.steps) if prefix else 0 :])
            for index, node in enumerate(steps.outputs):
                if node not in steps.axis_orders:
                    self._sizes[index] = walk.values[node]
            results = tuple(walk.output(x) for x in steps.outputs if x in steps.axis_orders)
            assert current.recorder is not None
            join_stages(current.recorder, results)
            return results

        self.recording = Recording(launch_all, *examples)

    def __call__(self, *values: Any) -> Sequence[Any]:
        results = list(self.recording(*values))
        for index, size in self._sizes.items():
            results.insert(index, size)
        return results
