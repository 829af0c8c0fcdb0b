"""The losses that have names, and what is known of any other."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.training import classification
from mlfast.training.alignment import Aligned
from mlfast.training.calling import field, logits_of

type Loss = Callable[[Tensor, Tensor], Tensor]

_IGNORED_LABEL = -100  # by default, in torch's losses
_CLASSIFYING_FUNCTIONS = (classification.cross_entropy, F.cross_entropy, F.nll_loss)
_CLASSIFYING_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss)
_REGRESSING_FUNCTIONS = (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss)
_REGRESSING_MODULES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
_KNOWN_OPTIONS = {"weight", "ignore_index", "reduction", "label_smoothing"}


def _paired(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """In one shape, so that they do not broadcast, and in at least float32."""
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    return outputs.to(dtype), classification.shaped(targets, outputs.shape).to(dtype)


def mean_squared_error(outputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """The loss "mse"."""
    return F.mse_loss(*_paired(outputs, targets), reduction=reduction)


def mean_absolute_error(outputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """The loss "mae"."""
    return F.l1_loss(*_paired(outputs, targets), reduction=reduction)


LOSSES: dict[str, Loss] = {
    "cross_entropy": classification.cross_entropy,
    "mse": mean_squared_error,
    "mae": mean_absolute_error,
}


def per_label(weights: Tensor, y: Tensor) -> Tensor:
    """Each row's weight, once for each of its labels."""
    return weights.view(-1, *[1] * (y.ndim - 1)).expand(y.shape)


def _unreduced(loss: Any) -> Loss | None:
    """The same loss without its mean or sum, if it has torch's option for that."""
    if isinstance(loss, nn.Module):
        if not hasattr(loss, "reduction"):
            return None
        loss = copy.copy(loss)
        loss.reduction = "none"
        return loss
    has_option = "reduction" in inspect.signature(loss).parameters
    return functools.partial(loss, reduction="none") if has_option else None


class Criterion:
    """A loss, which is given targets that fit the outputs. `real` is the dtype of the model.

    Attributes
    ----------
    is_separable : bool
        Whether a batch's loss is known to follow from its parts' losses and their `mass`.
    """

    def __init__(self, loss: Loss | None, real: torch.dtype) -> None:
        self.may_be_models_own, self.is_models_own = loss is None, False
        self.loss = loss = classification.cross_entropy if loss is None else loss
        self._aligned = Aligned(loss, real, is_loss=True)
        self._takes_logits: bool | None = None
        function = loss.func if isinstance(loss, functools.partial) else loss
        self.is_named = loss in LOSSES.values()
        self.is_default = loss is classification.cross_entropy
        is_function = function in _CLASSIFYING_FUNCTIONS
        self.classifies = is_function or isinstance(loss, _CLASSIFYING_MODULES)
        self.regresses = (
            (self.is_named and not self.is_default)
            or function in _REGRESSING_FUNCTIONS
            or isinstance(loss, _REGRESSING_MODULES)
        )
        is_plain = is_function and set(getattr(loss, "keywords", ())) <= _KNOWN_OPTIONS
        self.is_separable = self.is_named or is_plain or type(loss) in _CLASSIFYING_MODULES
        self.ignored_label = self._option("ignore_index", _IGNORED_LABEL)
        self.is_summed = self._option("reduction") == "sum"
        if self._option("reduction") == "none":
            raise ValueError("loss must give one number for a batch, got reduction='none'")

    def defer_to_model(self, classifies: bool) -> None:
        """From now on, take the `loss` that the model returns."""
        self.is_models_own, self.is_separable, self.classifies = True, True, classifies
        self.is_default = self.is_named = False

    def _option(self, name: str, default: Any = None) -> Any:
        if isinstance(self.loss, functools.partial):
            return self.loss.keywords.get(name, default)
        return getattr(self.loss, name, default)

    def __call__(self, outputs: Any, y: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is not None:
            return self._weighted(outputs, y, weights)
        if self.is_named:
            return self.loss(logits_of(outputs), y)
        loss = field(outputs, "loss") if self.is_models_own else self._of_any_outputs(outputs, y)
        if loss.numel() != 1:
            raise ValueError(
                f"loss must give one number for a batch, got shape {tuple(loss.shape)}"
            )
        return loss

    def _of_any_outputs(self, outputs: Any, y: Tensor) -> Tensor:
        """Outputs that have `logits` go whole to a loss that takes them so."""
        logits = logits_of(outputs)
        if logits is not outputs and not (self._takes_logits or self.classifies):
            try:
                loss = self._aligned(outputs, y)
            except (TypeError, AttributeError, KeyError):
                if self._takes_logits is not None:
                    raise
                self._takes_logits = True
            else:
                self._takes_logits = False
                return loss
        if self.counts_labels(y):
            y = classification.shaped(y, classification.label_shape(logits))
        return self._aligned(logits, y)

    def _weighted(self, outputs: Any, y: Tensor, weights: Tensor) -> Tensor:
        """Each row's part of the loss, times its weight."""
        if self.is_models_own:
            raise ValueError(
                "sample_weight cannot be applied to the loss that the model returns: name a loss "
                "such as loss='cross_entropy'"
            )
        logits = logits_of(outputs)
        if self.is_named:
            terms = self.loss(logits, y, reduction="none")  # type: ignore[call-arg]
            return (terms * per_label(weights, terms)).mean()
        whole = self(outputs, y)
        if self.counts_labels(y):
            y = classification.shaped(y, classification.label_shape(logits))
        terms = self._terms(logits, self._aligned.targets_for(logits, y))
        if self.is_summed:
            divisor = 1.0
        else:
            divisor = self.mass(y) if self.counts_labels(y) else terms.numel()
        is_mean = divisor == 0 or (terms.sum() / divisor).to(whole).allclose(
            whole, rtol=torch.finfo(logits.dtype).eps ** 0.5, equal_nan=True
        )
        if not is_mean or terms.shape[:1] != weights.shape:
            raise ValueError("sample_weight needs a loss that is the mean of each row's own loss")
        return (terms * per_label(weights, terms)).sum() / (divisor or 1)

    def _terms(self, logits: Tensor, y: Tensor) -> Tensor:
        if (unreduced := _unreduced(self.loss)) is not None:
            return unreduced(logits, y)
        try:
            return torch.vmap(self.loss)(logits[:, None], y[:, None])
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                "sample_weight needs a loss that takes reduction='none', or that torch.vmap can "
                "apply to each row"
            ) from error

    def is_separable_with(self, weights: Tensor | None) -> bool:
        """`is_separable`, which a loss that takes weights has shown itself to be."""
        return self.is_separable or weights is not None

    def counts_labels(self, y: Tensor) -> bool:
        """Whether this is a classifier's loss, and `y` its labels."""
        return self.classifies and classification.are_labels(y)

    def mass(self, y: Tensor, weights: Tensor | None = None) -> float:
        """What the loss of these targets is a mean over: rows, or the weights of their labels."""
        has_labels = self.counts_labels(y) or (self.is_models_own and classification.are_labels(y))
        if self.is_default or self.is_summed or not has_labels:
            return y.shape[0] if weights is None else float(weights.sum())
        counts, by_class = y != self.ignored_label, self._option("weight")
        masses = counts if by_class is None else by_class[y.where(counts, 0)] * counts
        return float((masses if weights is None else masses * per_label(weights, y)).sum())
