"""What `fuse`, `freeze` and the compiler back end made of a model."""

import itertools

from torch import nn

from mlfast.graph.chains import describe
from mlfast.graph.notes import note_for
from mlfast.nn.cloning import CAPTURE
from mlfast.nn.freeze import Frozen
from mlfast.nn.fuse import FastConv, FusedSequential, fusible_run, is_watched
from mlfast.ops.dispatch.internals import compiled_original, named_layers

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_THREE_AXES = "unchanged: there is no kernel for three axes"


def _lone_note(conv: nn.Module) -> str:
    if isinstance(conv, FastConv):
        return "conv alone: a custom forward calls it, which only freeze and torch.compile see into"
    if isinstance(conv, (nn.Conv3d, nn.ConvTranspose3d)):
        return _THREE_AXES
    if isinstance(conv, (nn.Conv1d, nn.Conv2d)):
        return "unchanged: its class has a convolution of its own"
    return "unchanged: only freeze and torch.compile speed up transposed layers"


def _fused_notes(model: nn.Module) -> dict[str, str]:
    notes = {}
    for path, module in model.named_modules():
        if isinstance(module, _CONVOLUTIONS) and path not in notes:
            notes[path] = _lone_note(module)
        if not isinstance(module, FusedSequential):
            continue
        layers = list(named_layers(module).values())
        for index, (name, layer) in enumerate(named_layers(module).items()):
            _, chain = fusible_run(layers[index:])
            following, inner = layers[index + 1 : index + 2], f"{path}.{name}" if path else name
            if chain is not None:
                notes[inner] = describe(chain)
            elif isinstance(layer, FastConv) and any(map(is_watched, [layer, *following])):
                notes[inner] = "conv alone: it or the next layer has hooks"
            elif isinstance(layer, FastConv) and following:
                notes[inner] = f"conv alone: {type(following[0]).__name__} follows it"
            elif isinstance(layer, FastConv):
                notes[inner] = "conv alone: it ends its Sequential"
    return notes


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
