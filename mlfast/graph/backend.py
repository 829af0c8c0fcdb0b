"""`torch.compile(model, backend="mlfast")`, which `freeze` uses too."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from mlfast.graph import derived, partition
from mlfast.graph.checkpoints import restore_checkpoints
from mlfast.graph.notes import notes_of, remember
from mlfast.graph.segment import Segment
from mlfast.graph.steps import Steps, steps_of
from mlfast.graph.weights import Weights


def _rewritten(
    graph: fx.Graph, segments: dict[fx.Node, Segment], skipped: set[fx.Node]
) -> fx.Graph:
    """A copy in which each segment is one call, in the place of its last node."""
    result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        if segment := segments.get(node):
            arguments = [copies[x] for x in segment.varying], [copies[x] for x in segment.fixed]
            call = result.call_function(segment.run, arguments)
            for index, output in enumerate(segment.steps.outputs):
                copies[output] = result.call_function(operator.getitem, (call, index))
            for view in segment.steps.retaken:
                copies[view] = result.node_copy(view, copies.__getitem__)
        elif node not in skipped:
            copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def compile_graph(
    module: fx.GraphModule, _: Sequence[Any], weights: Weights | None = None
) -> Callable[..., Any]:
    """With `weights`, the parameters and buffers are packed once, until they are written to."""
    restore_checkpoints(module, lambda body: compile_graph(body, ()))
    graph = module.graph
    stretches = partition.stretches(graph)
    members = {node for stretch in stretches for node in stretch.operations}
    all_steps: list[Steps] = [steps_of(stretch) for stretch in stretches]
    state = partition.module_state(graph)
    notes = notes_of(graph, all_steps, state)

    constants = set[fx.Node]()
    if weights is not None:
        retaken = {node for steps in all_steps for node in steps.retaken}
        constants = derived.fold(graph, state, members - retaken, weights)
    segments = {
        next(reversed(stretch.operations)): Segment(
            steps, [x for x in steps.inputs if x in constants], weights
        )
        for stretch, steps in zip(stretches, all_steps, strict=True)
    }
    run = fx.GraphModule(module, _rewritten(graph, segments, members)).forward

    def call(*arguments: Tensor) -> Any:
        remember(notes, arguments)  # torch shares a graph among models of one class
        return run(*arguments)

    return call


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point that torch finds under the name "mlfast"."""
    if unknown := {
        name: value
        for name, value in (options or {}).items()
        if (name, value) != ("precision", "highest")
    }:
        raise ValueError(
            f"the only option of the mlfast back end is precision='highest', got {unknown}"
        )
    return compile_graph(module, inputs)
