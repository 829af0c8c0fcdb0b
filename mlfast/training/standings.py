"""A run's epochs so far, and the best of them."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.history import History


def snapshot(model: nn.Module) -> dict[str, Any]:
    """A copy of the model's state_dict."""
    weights = model.state_dict()
    for name, value in weights.items():  # deepcopy is ten times slower on a tensor
        weights[name] = value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
    return weights


class Standings:
    """Ranks epochs by `rule`. Until one has a finite value, the first weights are the best."""

    def __init__(self, model: nn.Module, rule: EarlyStopping, history: History) -> None:
        self.model, self.rule, self.history = model, rule, history
        self.best_weights, self.best_epoch = snapshot(model), -1
        self._first_weights = self.best_weights
        self._best = self._to_beat = math.inf
        self._waited = 0

    @property
    def is_out_of_patience(self) -> bool:
        """Whether the last `rule.patience` epochs brought no improvement."""
        return self._waited >= self.rule.patience

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add the epoch that the model has just finished."""
        if self._rank(metrics):
            self.best_weights = snapshot(self.model)

    def restore_best(self) -> None:
        """Give the model its best weights and buffers."""
        self.model.load_state_dict(self.best_weights)
        self.history.best_epoch = self.best_epoch if self.best_epoch >= 0 else None

    def recover(self, measure: Callable[[], float]) -> None:
        """`restore_best`, unless the first weights score lower: a blow-up can take many epochs."""
        self.restore_best()
        if self.best_epoch >= 0:
            best = measure()
            self.model.load_state_dict(self._first_weights)
            if measure() < best:
                self.history.best_epoch = None
            else:
                self.restore_best()

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs."""
        return {
            "history": dict(self.history),
            "best_weights": self.best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back a `state_dict`, before any epoch is recorded."""
        self.best_weights = state["best_weights"]
        for values in zip(*state["history"].values(), strict=True):
            self._rank(dict(zip(state["history"], values, strict=True)))

    def _rank(self, metrics: Mapping[str, float]) -> bool:
        score, epoch = self.rule.score(metrics), self.history.epochs
        self.history.record(metrics)
        if score < self._to_beat - self.rule.min_delta:
            self._to_beat, self._waited = score, 0
        else:
            self._waited += 1
        if score < self._best:
            self._best, self.best_epoch = score, epoch
        return self.best_epoch == epoch
