"""`MLPClassifier`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels
from torch import Tensor

from mlfast.estimators.mlp.base import Perceptron, is_stochastic


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, Perceptron):
    """A multilayer perceptron with the parameters and attributes of scikit-learn's.

    With the same `random_state` it takes the same steps, up to rounding. `y` is a label of any type
    for each row, or a matrix of 0 and 1 with a column for each label.

    Examples
    --------
    >>> X, y = np.eye(3).repeat(20, 0), np.repeat(["a", "b", "c"], 20)
    >>> MLPClassifier((8,), solver="lbfgs", random_state=0).fit(X, y).predict(np.eye(3)).tolist()
    ['a', 'b', 'c']
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch. The first call needs all `classes` that will ever occur."""
        return self._fit(X, y, sample_weight, is_partial=True, classes=classes)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most likely label or, with several labels a row, 0 or 1 for each."""
        predicted = self._predicted(self._outputs(X))
        return (
            predicted if self._is_multilabel else self.classes_.take(predicted[:, 0], mode="clip")
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`."""
        logits = self._logits(X)
        return (
            logits.softmax(1) if self.out_activation_ == "softmax" else logits.sigmoid()
        ).numpy()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, which stays finite."""
        logits = self._logits(X)
        is_softmax = self.out_activation_ == "softmax"
        return (logits.log_softmax(1) if is_softmax else F.logsigmoid(logits)).numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _is_multilabel(self) -> bool:
        return self.out_activation_ == "logistic" and self.n_outputs_ > 1

    def _logits(self, X: Any) -> Tensor:
        fields = self._outputs(X)
        return torch.cat((-fields, fields), 1) if self.n_outputs_ == 1 else fields

    def _predicted(self, fields: Tensor) -> np.ndarray:
        """In the form of `_targets`."""
        if self.out_activation_ == "softmax":
            return fields.numpy().argmax(1)[:, None]
        return (fields.numpy() > 0).astype(int)

    def _score(self, fields: Tensor, y: np.ndarray, weights: np.ndarray) -> float:
        return float(np.average((self._predicted(fields) == y).all(1), weights=weights))

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return y[:, 0] if self.n_outputs_ == 1 else None

    def _targets(self, y: np.ndarray, is_new: bool, is_partial: bool, classes: Any) -> np.ndarray:
        kind = type_of_target(y, input_name="y")
        is_multilabel = kind == "multilabel-indicator"
        if not (is_multilabel or kind in ("binary", "multiclass")):
            raise ValueError(
                f"Unknown label type: {kind}. y must be a label a row, or a matrix of 0 and 1"
            )
        if is_new and is_partial and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        found = np.arange(y.shape[1]) if is_multilabel else np.unique(y)
        listed = found if classes is None or is_multilabel else unique_labels(classes)
        if is_new:
            is_binary = len(listed) <= 2 and not is_multilabel
            self.classes_, self.n_outputs_ = listed, 1 if is_binary else len(listed)
            self.out_activation_ = "logistic" if is_binary or is_multilabel else "softmax"
        if is_multilabel != self._is_multilabel or (
            is_multilabel and len(found) != self.n_outputs_
        ):
            raise ValueError(f"y must have the form that it had in the first call, got {y.shape}")
        self._check_classes(found, listed if classes is not None or not is_partial else None)
        return y > 0 if is_multilabel else self.classes_.searchsorted(y)[:, None]

    def _check_classes(self, found: np.ndarray, listed: np.ndarray | None) -> None:
        known = set(self.classes_.tolist())
        if listed is not None and set(listed.tolist()) != known:
            raise ValueError(
                "warm_start and partial_fit need the same classes as in the previous call, "
                f"{self.classes_}, got {listed}"
            )
        if not known.issuperset(found.tolist()):
            raise ValueError(f"`y` has classes not in `self.classes_`, {self.classes_}: {found}")
