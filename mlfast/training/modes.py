"""Training and evaluation mode, for models and for losses and metrics that are modules."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def in_mode(training: bool, *members: Any) -> Iterator[None]:
    """Set the mode of those that are modules, and give each submodule its own mode back after."""
    roots = [(root, root.training) for root in members if isinstance(root, nn.Module)]
    modes = [(module, module.training) for root, _ in roots for module in root.modules()]
    try:
        for root, _ in roots:
            (root.train if training else root.eval)()
        yield
    finally:
        for root, mode in roots:
            root.train(mode)  # in which a module may drop what it cached for evaluation
        for module, mode in modes:
            module.training = mode


@contextlib.contextmanager
def evaluating(*members: Any) -> Iterator[None]:
    """Turn off autograd and training mode."""
    with torch.no_grad(), in_mode(False, *members):
        yield


def start_training(model: nn.Module) -> None:
    """`model.train()`, except for the running statistics of modules that are wholly frozen."""
    model.train()
    for module in model.modules():
        are_frozen = (not parameter.requires_grad for parameter in module.parameters())
        if next(are_frozen, False) and all(are_frozen):
            for layer in module.modules():
                if getattr(layer, "track_running_stats", False):
                    layer.eval()


def start_training_with(loss: nn.Module) -> None:
    """`loss.train()`, except for networks that were set to evaluate, as in a perceptual loss."""
    networks = [m for m in loss.modules() if not m.training and list(m.parameters())]
    start_training(loss)
    for network in networks:
        network.eval()
