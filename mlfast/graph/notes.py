"""What became of each convolution in the graphs that have run, for `fusion_report`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from mlfast.graph import chains
from mlfast.graph import operations as op
from mlfast.graph.steps import Steps

#: By an input of a graph that a product's weight comes from.
type Notes = dict[fx.Node, str]

_by_weight = WeakIdKeyDictionary()


def _sources(node: fx.Node) -> list[fx.Node]:
    return (
        [node]
        if node.op == "placeholder"
        else [x for y in node.all_input_nodes for x in _sources(y)]
    )


def notes_of(all_steps: Sequence[Steps], state: set[fx.Node]) -> Notes:
    """Describe each chain that starts with a product whose weight is in `state`."""
    notes: Notes = {}
    for steps in all_steps:
        for node, chain in steps.operations.items():
            if isinstance(chain, op.Chain) and not isinstance(chain.start, op.View):
                note = chains.describe(chain)
                note += "" if "+" in note else f" alone: {steps.endings[node]}"
                sources = _sources(chain.start.weight) if chain.start.weight in state else []
                notes |= dict.fromkeys(sources, note)
    return notes


def remember(notes: Mapping[Any, str], arguments: Any) -> None:
    """Note that a graph has run on these inputs, which the keys of `notes` index."""
    for position, note in notes.items():
        if _by_weight.get(arguments[position]) is note:
            return
        _by_weight[arguments[position]] = note


def note_for(weight: Tensor) -> str | None:
    """What the last graph to run with this parameter did with it."""
    return _by_weight.get(weight)
