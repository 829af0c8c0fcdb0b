"""`torch.compile(model, backend="mlfast")`, which `freeze` uses too."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from mlfast.graph import derived, partition
from mlfast.graph.checkpoints import restore_checkpoints
from mlfast.graph.notes import notes_of, remember
from mlfast.graph.segment import Segment
from mlfast.graph.steps import Steps, steps_of
from mlfast.graph.watch import Watch
from mlfast.graph.weights import Weights
from mlfast.kernels.precision import HIGHEST, check_precision
from mlfast.ops.dispatch.internals import source_name


def _rewritten(
    graph: fx.Graph, segments: dict[fx.Node, Segment], skipped: set[fx.Node], first: list[fx.Node]
) -> fx.Graph:
    """A copy in which each segment is one call, in the place of its last node.

    `first` are inputs that go before the others.
    """
    result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in dict.fromkeys([*first, *graph.nodes]):
        if segment := segments.get(node):
            arguments = [copies[x] for x in segment.varying], [copies[x] for x in segment.given]
            call = result.call_function(segment.run, arguments)
            for index, output in enumerate(segment.steps.outputs):
                copies[output] = result.call_function(operator.getitem, (call, index))
            for view in segment.steps.retaken:
                copies[view] = result.node_copy(view, copies.__getitem__)
        elif node not in skipped:
            copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def _bind(constants: set[fx.Node], watch: Watch | None) -> dict[fx.Node, Tensor]:
    """The inputs that will be these same tensors in every call."""
    inputs = [node for node in constants if node.op == "placeholder"]
    found = {node: watch.weight_at(source_name(node)) for node in inputs} if watch else {}
    return {node: weight for node, weight in found.items() if weight is not None}


def _remove_inputs(graph: fx.Graph, inputs: Iterable[fx.Node]) -> None:
    """The compiler fetches only those that its graph still has. The nodes go on naming values."""
    for node in inputs:
        users, node.users = node.users, {}
        graph.erase_node(node)
        node.users = users


def compile_graph(
    module: fx.GraphModule,
    _: Sequence[Any],
    precision: str,
    weights: Weights | None = None,
    watch: Watch | None = None,
) -> Callable[..., Any]:
    """With `weights`, the parameters and buffers are packed once, until they are written to.

    With `watch`, they are not even fetched from their modules for each call.
    """
    restore_checkpoints(module, lambda body: compile_graph(body, (), precision))
    graph = module.graph
    stretches = partition.stretches(graph)
    members = {node for stretch in stretches for node in stretch.operations}
    all_steps: list[Steps] = [steps_of(stretch) for stretch in stretches]
    state = partition.module_state(graph)
    notes = notes_of(all_steps, state)

    constants, retaken = set[fx.Node](), {node for steps in all_steps for node in steps.retaken}
    if weights is not None:
        constants = derived.fold(graph, state, members - retaken, weights)
    bound = _bind(constants, watch)
    segments = {
        next(reversed(stretch.operations)): Segment(steps, constants, bound, weights, precision)
        for stretch, steps in zip(stretches, all_steps, strict=True)
    }
    ours = members - retaken
    first = [node for node in bound if not ours.issuperset(node.users)]  # torch reads these
    rewritten = _rewritten(graph, segments, members | (bound.keys() - first), first)
    run = functools.partial(fx.GraphModule(module, rewritten).forward, *map(bound.get, first))
    _remove_inputs(graph, bound)

    remember({node: note for node, note in notes.items() if node in bound}, bound)
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    by_position = {at: notes[node] for at, node in inputs if node in notes}

    def call(*arguments: Tensor) -> Any:
        remember(by_position, arguments)  # torch shares a graph among models of one class
        return run(*arguments)

    return call


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point that torch finds under the name "mlfast"."""
    others = dict(options or {})
    precision = check_precision(others.pop("precision", HIGHEST))
    if others:
        raise ValueError(f"the only option of the mlfast back end is precision, got {others}")
    return compile_graph(module, inputs, precision)
