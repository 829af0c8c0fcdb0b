"""What `fuse`, `freeze` and the compiler back end made of a model."""

import itertools

from torch import nn

from mlfast.graph.chains import describe
from mlfast.graph.notes import note_for
from mlfast.graph.operations import View
from mlfast.nn.cloning import CAPTURE
from mlfast.nn.freeze import Frozen
from mlfast.nn.fuse import FastConv, FastTransposed
from mlfast.nn.sequential import FusedSequential, flat_layers, fusible_run, is_watched, usual_rank
from mlfast.ops.dispatch.internals import compiled_original

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_THREE_AXES = "unchanged: there is no kernel for three axes"


def _lone_note(conv: nn.Module) -> str:
    if isinstance(conv, (FastConv, FastTransposed)):
        return "conv alone: a custom forward calls it, which only freeze and torch.compile see into"
    if isinstance(conv, (nn.Conv3d, nn.ConvTranspose3d)):
        return _THREE_AXES
    if isinstance(conv, (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)):
        return "unchanged: its class has a convolution of its own"
    return "unchanged: only freeze and torch.compile speed up transposed layers of one axis"


def _why_alone(layer: nn.Module, following: list[nn.Module]) -> str:
    if any(map(is_watched, [layer, *following])):
        return "it or the next layer has hooks"
    return f"{type(following[0]).__name__} follows it" if following else "it ends its Sequential"


def _fused_notes(model: nn.Module) -> dict[str, str]:
    notes: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, _CONVOLUTIONS):
            notes.setdefault(module, _lone_note(module))
        layers = flat_layers(module) if isinstance(module, FusedSequential) else []
        for index, layer in enumerate(layers):
            chain = fusible_run(layers[index:], usual_rank(layer))[1]
            if chain is not None and not isinstance(chain.start, View):
                notes.setdefault(layer, describe(chain))
            elif isinstance(layer, (FastConv, FastTransposed)):
                reason = _why_alone(layer, layers[index + 1 : index + 2])
                notes.setdefault(layer, f"conv alone: {reason}")
    return {path: notes[module] for path, module in model.named_modules() if module in notes}


def _captured_notes(model: nn.Module) -> dict[str, str]:
    notes = {}
    for path, module in model.named_modules():
        if isinstance(module, (*_CONVOLUTIONS, nn.Linear)):
            tensors = itertools.chain(module.parameters(), module.buffers())
            if note := next(filter(None, map(note_for, tensors)), None):
                notes[path] = note
            elif isinstance(module, (nn.Conv3d, nn.ConvTranspose3d)):
                notes[path] = _THREE_AXES
            elif not isinstance(module, nn.Linear):
                notes[path] = "nothing yet: no captured graph has run it, so call the model first"
        if refusal := getattr(vars(module).get(CAPTURE), "refusal", None):
            notes[path] = f"keeps its forward: {refusal}"
    return notes


def fusion_report(model: nn.Module) -> dict[str, str]:
    """Say what was fused in a model from `fuse`, `freeze` or `torch.compile`, and why not more.

    Every convolution has an entry, and so has each module that could not be captured.

    Returns
    -------
    dict
        From a module's path, as in `named_modules`, to a description.

    Examples
    --------
    >>> from mlfast import fuse
    >>> fusion_report(fuse(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1))))
    {'0': 'conv + ReLU', '2': 'conv alone: it ends its Sequential'}
    """
    if (original := compiled_original(model)) is not None:
        return _captured_notes(original)
    return _captured_notes(model) if isinstance(model, Frozen) else _fused_notes(model)
