"""Works out once what a frozen graph computes from its weights alone, such as a weight norm."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from mlfast.graph.reading import example
from mlfast.graph.weights import Pin, Weights, whereabouts
from mlfast.kernels.forking import preparing
from mlfast.ops.dispatch.internals import has_aliases, was_written
from mlfast.ops.dispatch.registry import needs_gradient


@dataclass
class _Kept:
    sources: Hashable
    pins: list[Pin | None]
    value: Tensor


class Derived:
    """One tensor, by the nodes that lead to it."""

    def __init__(self, nodes: list[fx.Node], sources: list[fx.Node], weights: Weights) -> None:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"source_{at}") for at, node in enumerate(sources)}
        for node in nodes:
            arguments = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, *arguments)
        graph.output(copies[nodes[-1]])
        self._recipe, self._weights = fx.GraphModule({}, graph), weights
        self._kept: _Kept | None = None

    def run(self, *sources: Tensor) -> Tensor:
        """The value for these weights."""
        kept, is_constant = self._kept, not needs_gradient(*sources)
        if kept is not None and is_constant and kept.sources == whereabouts(sources):
            return kept.value
        with preparing:
            return self._work_out(sources) if is_constant else self._recipe(*sources)

    def _work_out(self, sources: tuple[Tensor, ...]) -> Tensor:
        key: Any = self._recipe.code, whereabouts(sources)
        if (twin := self._weights.derived.get(key)) is not None:  # in another graph of the model
            self._kept = twin
            return twin.value
        generator = torch.get_rng_state()
        with torch.inference_mode(False):
            pins = [self._weights.pin(source) for source in sources]
            value = self._recipe(*sources)
            value = value.clone() if has_aliases(value) else value  # a view could not be pinned
            if all(pins) and value.is_cpu and torch.equal(generator, torch.get_rng_state()):
                self._kept = self._weights.derived[key] = _Kept(whereabouts(sources), pins, value)
        return value


def fold(
    graph: fx.Graph, state: set[fx.Node], readers: set[fx.Node], weights: Weights
) -> set[fx.Node]:
    """Replace what only `readers` need of `state` by lookups. Returns the constant nodes."""
    foldable = set[fx.Node]()
    for node in reversed(graph.nodes):
        is_untouched = (
            not any(was_written(example(x)) for x in (node, *node.all_input_nodes))
            if node in state
            else False
        )
        if (
            is_untouched
            and node.op != "placeholder"
            and node.users
            and {*node.users} <= readers | foldable
        ):
            foldable.add(node)
    constants = {
        node for node in state if node.op == "placeholder" and not was_written(example(node))
    }
    recipes: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        if node in foldable and all(x in recipes or x in constants for x in node.all_input_nodes):
            earlier = [step for x in node.all_input_nodes for step in recipes.get(x, ())]
            recipes[node] = [*dict.fromkeys(earlier), node]
    lookups = {}
    for node, nodes in recipes.items():
        if not readers.isdisjoint(node.users):
            sources = [
                *dict.fromkeys(x for step in nodes for x in step.all_input_nodes if x in constants)
            ]
            lookups[node] = Derived(nodes, sources, weights).run, tuple(sources)
    for node in reversed(recipes):
        if node in lookups:
            node.op, (node.target, node.args), node.kwargs = "call_function", lookups[node], {}
        elif not node.users:
            graph.erase_node(node)
    return constants | set(lookups)
