"""The losses that have names, and what is known of any other."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.training import classification
from mlfast.training.alignment import Aligned

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_IGNORED_LABEL = -100  # by default, in torch's losses
_CLASSIFYING_FUNCTIONS = (classification.cross_entropy, F.cross_entropy, F.nll_loss)
_CLASSIFYING_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss)
_KNOWN_OPTIONS = {"weight", "ignore_index", "reduction", "label_smoothing"}


def mean_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """`F.mse_loss`, in at least float32 and without its broadcasting."""
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    return F.mse_loss(outputs.to(dtype), classification.shaped(targets, outputs.shape).to(dtype))


LOSSES: dict[str, Loss] = {"cross_entropy": classification.cross_entropy, "mse": mean_squared_error}


class Criterion:
    """A loss, which is given targets that fit the outputs. `real` is the dtype of the model.

    Attributes
    ----------
    is_separable : bool
        Whether a batch's loss is known to follow from its parts' losses and their `mass`.
    """

    def __init__(self, loss: Loss, real: torch.dtype) -> None:
        self.loss, self._aligned = loss, Aligned(loss, real, is_loss=True)
        function = loss.func if isinstance(loss, functools.partial) else loss
        self.is_named = loss in LOSSES.values()
        self.is_default = loss is classification.cross_entropy
        is_function = function in _CLASSIFYING_FUNCTIONS
        self.classifies = is_function or isinstance(loss, _CLASSIFYING_MODULES)
        is_plain = is_function and set(getattr(loss, "keywords", ())) <= _KNOWN_OPTIONS
        self.is_separable = self.is_named or is_plain or type(loss) in _CLASSIFYING_MODULES
        self.ignored_label = self._option("ignore_index", _IGNORED_LABEL)
        self.is_summed = self._option("reduction") == "sum"
        if self._option("reduction") == "none":
            raise ValueError("loss must give one number for a batch, got reduction='none'")

    def _option(self, name: str, default: Any = None) -> Any:
        if isinstance(self.loss, functools.partial):
            return self.loss.keywords.get(name, default)
        return getattr(self.loss, name, default)

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.is_named:
            return self.loss(outputs, y)
        if self.counts_labels(y):
            y = classification.shaped(y, classification.label_shape(outputs))
        loss = self._aligned(outputs, y)
        if loss.numel() != 1:
            raise ValueError(
                f"loss must give one number for a batch, got shape {tuple(loss.shape)}"
            )
        return loss

    def counts_labels(self, y: Tensor) -> bool:
        """Whether this is a classifier's loss, and `y` its labels."""
        return self.classifies and classification.are_labels(y)

    def mass(self, y: Tensor) -> float:
        """What the loss of these targets is a mean over: rows, or the weights of their labels."""
        if self.is_default or self.is_summed or not self.counts_labels(y):
            return y.shape[0]
        labels, weight = y[y != self.ignored_label], self._option("weight")
        return len(labels) if weight is None else float(weight[labels].sum())
