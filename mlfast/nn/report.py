"""What `fuse` and `freeze` made of a model."""

from typing import Any

from torch import nn

from mlfast.nn.freeze import Frozen
from mlfast.nn.fuse import FastConv2d, FusedSequential, fusible_run
from mlfast.nn.patterns import is_watched


def _join(*names: str) -> str:
    return ".".join(filter(None, names))


def _fused_notes(model: Any) -> dict[str, str]:
    notes = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Conv2d) and path not in notes:
            notes[path] = (
                "conv alone: a custom forward calls it, and only freeze can see into that"
                if isinstance(module, FastConv2d)
                else "unchanged: it is parametrized, or has its own convolution"
            )
        if not isinstance(module, FusedSequential):
            continue
        children = vars(module)["_modules"]  # `named_children` would skip a repeated layer
        names, layers = list(children), list(children.values())
        for index, layer in enumerate(layers):
            count, _ = fusible_run(layers[index:])
            if count > 1:
                first = "linear" if isinstance(layer, nn.Linear) else "conv"
                notes[_join(path, names[index])] = " + ".join([first, "ReLU", "pool"][:count])
            elif isinstance(layer, FastConv2d):
                following = layers[index + 1 : index + 2]
                why = (
                    f"{type(following[0]).__name__} follows it"
                    if following
                    else "it ends its Sequential"
                )
                if any(is_watched(m) for m in layers[index : index + 2]):
                    why = "it or the next layer has hooks"
                notes[_join(path, names[index])] = f"conv alone: {why}"
    return notes


def _frozen_notes(model: nn.Module) -> dict[str, str]:
    notes = {}
    for path, module in model.named_modules():
        rewrites = module._rewrites if isinstance(module, Frozen) else None
        for rewrite in rewrites.by_call.values() if rewrites else ():
            if rewrite.refusal:
                notes[path] = f"keeps its forward: {rewrite.refusal}"
            for inner, parts in rewrite.folded.items():
                notes[_join(path, *inner.split(".")[1:])] = " + ".join(parts)
    return notes or {"": "nothing yet: a frozen model is rewritten on its first call"}


def fusion_report(model: nn.Module) -> dict[str, str]:
    """Say what was fused in a model from `fuse` or `freeze`, and why the rest was not.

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
    return _frozen_notes(model) if isinstance(model, Frozen) else _fused_notes(model)
