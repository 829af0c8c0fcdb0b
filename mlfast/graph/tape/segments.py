"""Puts a segment of a captured graph on a tape."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mlfast.graph import operations as op
from mlfast.graph.eager import takes_batch_moments
from mlfast.graph.replay import Walk
from mlfast.graph.steps import Steps, call_node, with_values
from mlfast.graph.tape import rules, shapes
from mlfast.graph.tape.function import Recorded
from mlfast.graph.tape.spare import spare_of
from mlfast.graph.tape.tape import Tape, UnrecordableError


class _TapedWalk(Walk):
    def __init__(
        self, tape: Tape, steps: Steps, values: dict[Node, Any], dtype: torch.dtype
    ) -> None:
        super().__init__(steps, values, dtype)
        self.tape = tape

    def step(self, node: Node, operation: op.Operation | None) -> Any:
        if operation is None:
            return super().step(node, operation)
        given = with_values(operation, self.values.__getitem__)
        match given:
            case op.View(Tensor() as source):
                return shapes.viewed(
                    self.tape, source, lambda x: call_node(node, self.values | {operation.input: x})
                )
            case op.View():  # one of a tensor's chunks
                return super().step(node, operation)
            case op.Reshape(source):
                return shapes.reshaped(self.tape, source, super().step(node, operation))
            case op.Concatenate(parts, axis):
                return shapes.joined(self.tape, parts, axis, super().step(node, operation))
        return rules.lower(self.tape, given, lambda *form: self.destination(node, *form))

    def output(self, node: Node) -> Tensor:
        value, result = self.values[node], super().output(node)
        return value if result is value else shapes.reshaped(self.tape, value, result)


def record_segment(
    owner: Any,
    steps: Steps,
    nodes: list[Node],
    examples: list[Any],
    in_ops: Callable[[list[Any]], Sequence[Any]],
) -> Callable[[list[Any]], Sequence[Any]] | None:
    """A plan for values like `examples`, which belong to `nodes`. None if it has none."""
    sizes, dtype = dict[int, Any](), next(x.dtype for x in examples if isinstance(x, Tensor))

    def forward(tape: Tape, inputs: list[Any]) -> list[Tensor]:
        walk = _TapedWalk(tape, steps, dict(zip(nodes, inputs, strict=True)), dtype)
        walk.take(list(steps.operations))
        for index, node in enumerate(steps.outputs):
            if node not in steps.axis_orders:
                sizes[index] = walk.values[node]
        return [walk.output(node) for node in steps.outputs if node in steps.axis_orders]

    def tensors_in_ops(values: list[Any]) -> list[Tensor]:
        return [x for x in in_ops(values) if isinstance(x, Tensor)]

    chains: Any = filter(takes_batch_moments, steps.operations.values())
    statistics = {x for chain in chains for norm in chain.affines for x in norm[1:3]}
    updated = [at for at, node in enumerate(nodes) if node in statistics]
    try:
        recorded = Recorded(forward, tensors_in_ops, examples, updated)
    except UnrecordableError:
        return None

    def run(values: list[Any]) -> list[Any]:
        results = list(recorded(values, spare_of(owner)))
        for index, size in sizes.items():
            results.insert(index, size)
        return results

    return run
