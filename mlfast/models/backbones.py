"""The anatomy of someone else's network: its head, and the stages below that."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_OUTPUT_ACTIVATIONS = (nn.Sigmoid, nn.Softmax, nn.LogSoftmax)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_HEAD_NAMES = ("classifier", "head", "heads", "score")
_MOST_LOOSE_LAYERS = 2  # between the last block and the head, as in MobileNetV3


def copy_of(network: nn.Module) -> Any:
    """Pruning and `weight_norm` leave a computed weight on a layer, which `deepcopy` refuses."""
    attributes = (value for module in network.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(network, {id(value): value.detach().clone() for value in computed})


def _size(module: nn.Module) -> int:
    return len(list(module.parameters()))


def _weight_layers(module: nn.Module) -> int:
    """Convolutions, linear layers and embeddings. A normalisation has only vectors."""
    return sum(
        any(p.ndim > 1 for p in layer.parameters(recurse=False)) for layer in module.modules()
    )


def _inner_layers(network: nn.Module) -> set[nn.Module]:
    """Those inside a kind of block that the network repeats."""
    blocks = [
        module
        for module in network.modules()
        if not isinstance(module, _CONTAINERS) and sum(map(bool, map(_size, module.children()))) > 1
    ]
    uses = Counter(map(type, blocks))
    return {layer for block in blocks if uses[type(block)] > 1 for layer in block.modules()}


def find_head(network: Any) -> tuple[str, int]:
    """The name of the layer that gives the logits, and the features that it takes."""
    names = {module: name for name, module in network.named_modules() if name}
    if hasattr(network, "get_classifier"):  # timm's, which leave an Identity where there is none
        head = network.get_classifier()
        if isinstance(head, nn.Identity) and hasattr(network, "head_hidden_size"):
            return names[head], network.head_hidden_size
        candidates = [head] if isinstance(head, nn.Linear) else []
    elif getattr(network, "base_model", None) is network and hasattr(network, "base_model_prefix"):
        candidates = []  # a Hugging Face model without a head
    else:
        inner = _inner_layers(network)
        candidates = [m for m in names if isinstance(m, nn.Linear) and m not in inner]
    if not candidates:
        raise ValueError(
            "backbone has no Linear layer that is its head: pass the in_features that it outputs"
        )
    named = [m for m in candidates if names[m].partition(".")[0] in _HEAD_NAMES]
    head = named[-1] if named and "." in names[candidates[-1]] else candidates[-1]
    return names[head], head.in_features


def remove_head(network: nn.Module, name: str) -> None:
    """With the activation that may follow it, as the new head must give logits."""
    network.set_submodule(name, nn.Identity())
    parent = network.get_submodule(name.rpartition(".")[0])
    if isinstance(parent, nn.Sequential) and isinstance(parent[-1], _OUTPUT_ACTIVATIONS):
        parent[-1] = nn.Identity()


def _parts(module: nn.Module, total: int) -> Iterator[nn.Module]:
    """The children that have parameters. One with over half of them all is divided in its turn."""
    for child in filter(_size, module.children()):
        if 2 * _size(child) > total and any(map(_size, child.children())):
            yield from _parts(child, total)
        else:
            yield child


def find_stages(network: nn.Module) -> list[nn.Module]:
    """From the output down. The first is the last block, with the loose layers that follow it."""
    parts = list(_parts(network, _size(network)))[::-1] or [network]
    layers = list(map(_weight_layers, parts))
    blocks = [
        depth
        for depth, count in enumerate(layers[:-1])
        if count > 1 and sum(layers[:depth]) <= _MOST_LOOSE_LAYERS
    ]
    depth = next(iter(blocks or [depth for depth, count in enumerate(layers) if count]), 0)
    return [nn.ModuleList(parts[: depth + 1]), *parts[depth + 1 :]] if depth else parts


def announce_classes(network: Any, names: list[str]) -> None:
    """Update what the network says of its classes, from which its library would build it again."""
    for count in ("num_classes", "num_labels"):  # timm's and torchvision's; Hugging Face's
        if isinstance(vars(network).get(count), int):
            setattr(network, count, len(names))
    config: Any = getattr(network, "config", None)
    if isinstance(config, dict):
        config.update({"n_classes": len(names)} if "n_classes" in config else {})
    elif hasattr(config, "id2label"):
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}
