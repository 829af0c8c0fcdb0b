"""What became of each convolution in the graphs that have run, for `fusion_report`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from mlfast.graph import chains
from mlfast.graph import operations as op
from mlfast.graph.steps import Steps

#: By the position, among a graph's inputs, of a tensor that a product's weight comes from.
Notes: TypeAlias = dict[int, str]

_by_weight = WeakIdKeyDictionary()


def _sources(node: fx.Node) -> list[fx.Node]:
    return (
        [node]
        if node.op == "placeholder"
        else [x for y in node.all_input_nodes for x in _sources(y)]
    )


def notes_of(graph: fx.Graph, all_steps: Sequence[Steps], state: set[fx.Node]) -> Notes:
    """Describe each chain that starts with a product whose weight is in `state`."""
    positions, notes = {x: at for at, x in enumerate(graph.find_nodes(op="placeholder"))}, Notes()
    for steps in all_steps:
        for node, chain in steps.operations.items():
            if isinstance(chain, op.Chain) and not isinstance(chain.start, op.View):
                note = chains.describe(chain)
                note += "" if "+" in note else f" alone: {steps.endings[node]}"
                sources = _sources(chain.start.weight) if chain.start.weight in state else []
                notes |= {positions[source]: note for source in sources}
    return notes


def remember(notes: Notes, arguments: Sequence[Any]) -> None:
    """Note that a graph has run on these inputs."""
    for position, note in notes.items():
        if _by_weight.get(arguments[position]) is note:
            return
        _by_weight[arguments[position]] = note


def note_for(weight: Tensor) -> str | None:
    """What the last graph to run with this parameter did with it."""
    return _by_weight.get(weight)
