"""`Trainer`: supervised training of any module."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mlfast.training import classification, frames
from mlfast.training import metrics as known_metrics
from mlfast.training.data import Columns, Data, open_data
from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.history import History
from mlfast.training.loop import Callback, Loop
from mlfast.training.losses import LOSSES, Loss
from mlfast.training.metrics import Metric
from mlfast.training.objective import Objective
from mlfast.training.optimization import OPTIMIZERS, Optimization
from mlfast.training.predictions import check_order
from mlfast.training.processes import ALONE, join
from mlfast.training.supervised import Supervised

Metrics = Sequence[str | Metric] | Mapping[str, Metric]


_DEFAULT_LR = 1e-3


def _learning_rate(optimizer: Any, lr: float) -> float:
    """An optimiser, or a `functools.partial` of one, may have come with its own."""
    own = getattr(optimizer, "defaults", getattr(optimizer, "keywords", {})).get("lr", lr)
    if lr not in (_DEFAULT_LR, own):
        raise ValueError(f"lr is {lr}, but optimizer has {own}: give it once")
    return own


def _look_up(name: str, value: Any, known: Mapping[str, Any]) -> Any:
    if callable(value) or isinstance(value, Optimizer):
        return value
    if not isinstance(value, str) or value.lower() not in known:
        raise ValueError(
            f"{name} must be {', '.join(map(repr, known))} or a callable, got {value!r}"
        )
    return known[value.lower()]


def _named(metrics: Metrics) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    listed = [metrics] if isinstance(metrics, str) else metrics
    functions = [
        _look_up("a metric", metric, known_metrics.BY_NAME)
        for metric in listed
        if metric not in ("loss", "accuracy")  # which are always measured
    ]
    named = {getattr(metric, "__name__", type(metric).__name__): metric for metric in functions}
    if len(named) < len(functions):
        raise ValueError("metrics must have different names: pass a dict of them by name")
    return named


class Trainer:
    """Trains, evaluates and applies a module, on the device that it is on.

    Data is a pair `(x, y)` of arrays or tensors, a Dataset or a DataLoader. It is converted to the
    model's dtype. Shuffling follows `torch.manual_seed`.

    Parameters
    ----------
    model : nn.Module
        A classifier outputs one logit per class, or a single one for two classes.
    optimizer : {"adam", "sgd"}, callable or Optimizer
        A callable, such as `torch.optim.AdamW`, is given the parameters and `lr`.
    lr, epochs
    batch_size : int or None
        None is all rows. Under `torchrun` it counts the rows of all processes.
    early_stopping : EarlyStopping, optional
        Without validation data, it watches a stratified tenth of the training data, held out.
    loss : {"cross_entropy", "mse"} or callable
        Cross-entropy takes integer labels. A callable maps (outputs, targets) to one number.
    metrics : list or dict
        Measured on the validation data: "sensitivity", "specificity", "roc_auc", or functions of
        all (outputs, targets).
    scheduler : callable or LRScheduler, optional
        A callable is given the optimiser.
    schedule_every : {"epoch", "batch"}, optional
        By default "batch" for `OneCycleLR` and `CyclicLR`, and otherwise "epoch".
    callbacks : list of callables
        Each is given the `History` after every epoch, and may return True to end the run.
    checkpoint : path, optional
        Written after every epoch. If it exists, `fit` resumes from it.
    mixed_precision : {torch.bfloat16, torch.float16}, optional
    cuda_graph : bool
        Replay the forward and backward passes. They must not depend on Python state.
    distributed : bool
        Whether `fit` shares its work with the other processes of `torchrun`.
    progress : bool
        Whether to show a progress bar.

    Attributes
    ----------
    history : History
        Of the latest `fit`, even if that was interrupted.

    Examples
    --------
    >>> x = torch.randn(400, 2)
    >>> y = (x[:, 0] > x[:, 1]).long()
    >>> trainer = Trainer(nn.Linear(2, 2), lr=0.1, progress=False)
    >>> history = trainer.fit((x, y))
    >>> trainer.evaluate((x, y))["accuracy"] > 0.95
    True
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: str | Callable[..., Optimizer] | Optimizer = "adam",
        lr: float = _DEFAULT_LR,
        epochs: int = 20,
        batch_size: int | None = 100,
        early_stopping: EarlyStopping | None = None,
        loss: str | Loss = "cross_entropy",
        metrics: Metrics = (),
        scheduler: Any = None,
        schedule_every: str | None = None,
        callbacks: Sequence[Callback] = (),
        checkpoint: str | os.PathLike[str] | None = None,
        mixed_precision: torch.dtype | None = None,
        cuda_graph: bool = False,
        distributed: bool = True,
        progress: bool = True,
    ) -> None:
        if not 0 <= lr < math.inf:
            raise ValueError(f"lr must be finite and not negative, got {lr}")
        if schedule_every not in (None, "epoch", "batch"):
            raise ValueError(f"schedule_every must be 'epoch' or 'batch', got {schedule_every!r}")
        if mixed_precision not in (None, torch.bfloat16, torch.float16):
            raise ValueError(
                f"mixed_precision must be torch.bfloat16 or torch.float16, got {mixed_precision!r}"
            )
        self.model, self.lr, self.history = model, _learning_rate(optimizer, lr), History()
        self._optimizer = _look_up("optimizer", optimizer, OPTIMIZERS)
        self._loss, self._metrics = _look_up("loss", loss, LOSSES), _named(metrics)
        self._schedule = scheduler, schedule_every
        self._mixed_precision, self._cuda_graph = mixed_precision, cuda_graph
        self._distributed = distributed
        rows = sys.maxsize if batch_size is None else batch_size
        self._loop = Loop(epochs, rows, early_stopping, callbacks, checkpoint, progress)

    def fit(self, train: Any, validation: Any = None) -> History:
        """Train from the model's present weights or from the checkpoint, with a new optimiser."""
        processes = join(self.model) if self._distributed else ALONE
        goal = self._objective()
        if self._cuda_graph and (not goal.like.is_cuda or processes.count > 1):
            raise ValueError("cuda_graph needs a model on a CUDA device, and a single process")
        old_names, names = frames.names_of(self.model), frames.names_for_training(self.model, train)
        train, validation = frames.by_names(train, names), frames.by_names(validation, names)
        train, validation = self._loop.open(goal.examples, train, validation)
        scaled_on = goal.like.device if self._mixed_precision == torch.float16 else None
        optimization = Optimization(
            self.model, self._optimizer, self.lr, *self._schedule, scaled_on
        )
        learner = Supervised(goal, optimization, self._watched(), processes, self._cuda_graph)
        self.history = History()
        frames.remember(self.model, names)  # now, as a callback may save the model
        try:
            with torch.enable_grad():
                self._loop.run(learner, train, validation, self.history)
        except Exception:
            if not self.history.epochs:
                frames.remember(self.model, old_names)
            raise
        return self.history

    def evaluate(self, data: Any, metrics: Metrics | None = None) -> dict[str, Any]:
        """Return the mean `"loss"` over rows, a classifier's `"accuracy"`, and `metrics`.

        By default those are the trainer's own and, for one label a row from up to 1,000 classes,
        `"sensitivity"`, `"specificity"`, `"roc_auc"` and `"confusion_matrix"`.
        """
        goal = self._objective()
        opened = self._in_order(data, goal.examples)
        if metrics is None:
            return goal.measure(opened, ALONE, self._metrics, in_detail=True)
        return goal.measure(opened, ALONE, _named(metrics))

    def predict(self, x: Any) -> Tensor:
        """Return a classifier's labels or, with a loss other than cross-entropy, the outputs."""
        goal = self._objective()
        check_order(x)
        data = self._in_order(x, goal.inputs)
        if goal.criterion.classifies:
            return goal.predictions(data, classification.predicted_labels)
        return goal.predictions(data)

    def predict_proba(self, x: Any) -> Tensor:
        """Read the outputs as logits, and return each class's probability."""
        goal = self._objective()
        check_order(x)
        return goal.predictions(self._in_order(x, goal.inputs), classification.probabilities)

    def _objective(self) -> Objective:
        return Objective(self.model, self._loss, self._mixed_precision)

    def _in_order(self, data: Any, columns: Columns) -> Data:
        data = frames.by_names(data, frames.names_of(self.model))
        return open_data(data, columns, self._loop.batch_size, shuffle=False)

    def _watched(self) -> dict[str, Metric]:
        """The metrics to validate with, which include the one that early stopping monitors."""
        if "confusion_matrix" in self._metrics:
            raise ValueError("a History holds numbers: get the confusion matrix from `evaluate`")
        stopping = self._loop.early_stopping
        name = stopping.monitor.removeprefix("val_") if stopping else ""
        return (_named([name]) if name in known_metrics.BY_NAME else {}) | self._metrics
