"""`Trainer`: supervised training of any module."""

import functools
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mlfast.ops.checks import check_count
from mlfast.training import classification, frames, labels, notes
from mlfast.training import metrics as known_metrics
from mlfast.training.callbacks import StepCallback, check_callbacks
from mlfast.training.columns import Columns, is_array
from mlfast.training.data import Data, open_data
from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.forms import check_is_data
from mlfast.training.history import History
from mlfast.training.loop import Callback, Loop
from mlfast.training.losses import LOSSES, Criterion, Loss
from mlfast.training.metrics import Metric
from mlfast.training.objective import Objective
from mlfast.training.optimization import OPTIMIZERS, Optimization
from mlfast.training.predictions import check_order
from mlfast.training.processes import ALONE, join
from mlfast.training.supervised import Stepping, Supervised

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
        return {k: _look_up("a metric", v, known_metrics.BY_NAME) for k, v in metrics.items()}
    if is_array(metrics):
        raise ValueError("metrics must be a list: call evaluate((X, y)), not evaluate(X, y)")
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


def _check_metrics(metrics: Mapping[str, Metric], monitor: str | None, loss: Criterion) -> None:
    """Refuse what would fail, or mean nothing, only after an epoch."""
    for name, metric in metrics.items():
        if loss.regresses and metric in known_metrics.OF_CLASSIFIERS.values():
            raise ValueError(f"{name} measures a classifier, but the loss is a regression's")
        if loss.classifies and metric in known_metrics.OF_REGRESSION.values():
            raise ValueError(f"{name} measures a regression: name a loss such as loss='mse'")
    always = ["loss", "accuracy"] if loss.classifies else ["loss"]
    known = [*always, *(f"val_{name}" for name in (*always, *metrics))]
    if monitor is not None and monitor not in known:
        raise ValueError(f"monitor must be one of {', '.join(known)}, got {monitor!r}")


class Trainer:
    """Trains, evaluates and applies a module, on the device that it is on.

    Data is a pair `(x, y)` of arrays or tensors, a dict of them, a Dataset or a DataLoader. `x` may
    be a tuple or a dict of several inputs, and `y` may be text or categories. It is converted to
    the model's dtype. Shuffling follows `torch.manual_seed`.

    Parameters
    ----------
    model : nn.Module
        A classifier outputs one logit per class, or a single one for two classes. Outputs with
        `logits` or `loss`, such as a Hugging Face model's, are taken as they are.
    optimizer : {"adam", "sgd"}, callable or Optimizer
        A callable, such as `torch.optim.AdamW`, is given the parameters and `lr`.
    lr, epochs
    batch_size : int or None
        None is all rows. Under `torchrun` it counts the rows of all processes.
    early_stopping : EarlyStopping, optional
        Without validation data, it watches a stratified tenth of the training data, held out.
    loss : {"cross_entropy", "mse", "mae"} or callable, optional
        By default the loss that the model returns, and otherwise cross-entropy. A callable maps
        (outputs, targets) to one number.
    metrics : list or dict
        Measured on the validation data: "f1", "precision", "sensitivity", "specificity",
        "roc_auc", "mae", "r2", or functions of all (outputs, targets).
    clip_norm : float, optional
        A gradient whose norm over all parameters is larger is scaled down to this.
    accumulate : int
        The batches in each step. Its gradient is that of the mean loss of all their rows.
    scheduler : callable or LRScheduler, optional
        A callable is given the optimiser.
    schedule_every : {"epoch", "batch"}, optional
        By default "batch" for `OneCycleLR` and `CyclicLR`, and otherwise "epoch".
    callbacks : list of callables
        Each is given the `History` after every epoch, and may return True to end the run.
    step_callbacks : list of callables
        Likewise after every step, with a `Step`: its `number`, `epoch` and `loss`.
    checkpoint : path, optional
        Written after every epoch. If it exists, `fit` resumes from it.
    mixed_precision : {torch.bfloat16, torch.float16}, optional
    compile : bool
        Run the training steps through `torch.compile` with mlfast's back end.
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
        loss: str | Loss | None = None,
        metrics: Metrics = (),
        clip_norm: float | None = None,
        accumulate: int = 1,
        scheduler: Any = None,
        schedule_every: str | None = None,
        callbacks: Sequence[Callback] = (),
        step_callbacks: Sequence[StepCallback] = (),
        checkpoint: str | os.PathLike[str] | None = None,
        mixed_precision: torch.dtype | None = None,
        compile: bool = False,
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
        if clip_norm is not None and (isinstance(clip_norm, bool) or not clip_norm > 0):
            raise ValueError(f"clip_norm must be a positive number or None, got {clip_norm!r}")
        accumulate = check_count("accumulate", accumulate, 1)
        if cuda_graph and accumulate > 1:
            raise ValueError("cuda_graph replays whole steps, so accumulate must be 1")
        check_callbacks("step_callbacks", step_callbacks)
        self.model, self.lr, self.history = model, _learning_rate(optimizer, lr), History()
        self._optimizer = _look_up("optimizer", optimizer, OPTIMIZERS)
        self._loss = None if loss is None else _look_up("loss", loss, LOSSES)
        self._metrics, self._schedule = _named(metrics), (scheduler, schedule_every)
        self._clip_norm = None if clip_norm is None else float(clip_norm)
        self._stepping = Stepping(accumulate, step_callbacks, cuda_graph, compile)
        self._mixed_precision, self._distributed = mixed_precision, distributed
        self._classifies: bool | None = None  # as the latest `fit` found
        rows = sys.maxsize if batch_size is None else batch_size
        self._loop = Loop(epochs, rows, early_stopping, callbacks, checkpoint, progress)

    def fit(self, train: Any, validation: Any = None, *, sample_weight: Any = None) -> History:
        """Train from the model's present weights or from the checkpoint, with a new optimiser.

        `sample_weight` has a weight for each row of `train`. Only their ratios matter.
        """
        check_is_data(validation)
        model, stopping, metrics = self.model, self._loop.early_stopping, self._watched()
        processes = join(model) if self._distributed else ALONE
        goal = self._objective(metrics, stopping.monitor if stopping else None, train)
        if self._stepping.cuda_graph and (not goal.like.is_cuda or processes.count > 1):
            raise ValueError("cuda_graph needs a model on a CUDA device, and a single process")
        history = History()
        with notes.kept_if_untrained(model, history):
            frames.learn_columns(model, train)
            sets = frames.by_names(train, model), frames.by_names(validation, model)
            sets = self._loop.open(goal.examples, *sets, sample_weight, goal.like)
            scaled_on = goal.like.device if self._mixed_precision == torch.float16 else None
            optimization = Optimization(
                model, self._optimizer, self.lr, *self._schedule, scaled_on, self._clip_norm
            )
            learner = Supervised(goal, optimization, metrics, processes, self._stepping)
            self.history = history
            with torch.enable_grad():
                self._loop.run(learner, *sets, history)
        self._classifies = goal.criterion.classifies
        return history

    def evaluate(self, data: Any, metrics: Metrics | None = None) -> dict[str, Any]:
        """Return the mean `"loss"` over rows, a classifier's `"accuracy"`, and `metrics`.

        By default those are the trainer's own, a regression's `"mae"` and `"r2"` and, for one label
        a row from up to 1,000 classes, `"sensitivity"`, `"specificity"`, `"roc_auc"` and
        `"confusion_matrix"`.
        """
        named = self._metrics if metrics is None else _named(metrics)
        goal = self._objective(named)
        return goal.measure(self._in_order(data, goal.examples), ALONE, named, metrics is None)

    def predict(self, x: Any) -> Any:
        """Return a classifier's labels or, with another kind of loss, the outputs.

        That is a tensor, or an array if the labels were text or categories.
        """
        goal, classes = self._objective(), notes.read(self.model, notes.CLASSES)
        if classes is not None:
            return labels.decode(self._read(goal, x, classification.predicted_labels), classes)

        def read(logits: Tensor) -> Tensor:
            is_classifier = self._is_classifier(goal, logits)
            return classification.predicted_labels(logits) if is_classifier else logits

        return self._read(goal, x, read)

    def predict_proba(self, x: Any) -> Tensor:
        """Read the outputs as logits, and return each class's probability.

        Classes that are text or categories are in the order of the model's `classes_`.
        """
        return self._read(self._objective(), x, classification.probabilities)

    def _is_classifier(self, goal: Objective, logits: Tensor) -> bool:
        """Without targets, it is not known whether a model's own loss is a classifier's."""
        if self._classifies is not None:
            return self._classifies
        if goal.criterion.may_be_models_own and goal.may_have_loss:
            return logits.ndim == 2 and logits.shape[1] > 1
        return goal.criterion.classifies

    def _read(self, goal: Objective, x: Any, read: Callable[[Tensor], Tensor]) -> Tensor:
        check_order(x)
        count = len(notes.read(self.model, notes.CLASSES) or ())

        def of_known_classes(logits: Tensor) -> Tensor:
            return read(logits[:, :count] if count > 1 and logits.ndim > 1 else logits)

        return goal.predictions(self._in_order(x, goal.inputs), of_known_classes)

    def _objective(
        self,
        metrics: Mapping[str, Metric] | None = None,
        monitor: str | None = None,
        train: Any = None,
    ) -> Objective:
        goal = Objective(self.model, self._loss, self._mixed_precision, train)
        goal.check_metrics = functools.partial(_check_metrics, metrics or {}, monitor)
        return goal

    def _in_order(self, data: Any, columns: Columns) -> Data:
        data = frames.by_names(data, self.model)
        return open_data(data, columns, self._loop.batch_size, shuffle=False)

    def _watched(self) -> dict[str, Metric]:
        """The metrics to validate with, which include the one that early stopping monitors."""
        if "confusion_matrix" in self._metrics:
            raise ValueError("a History holds numbers: get the confusion matrix from `evaluate`")
        stopping = self._loop.early_stopping
        name = stopping.monitor.removeprefix("val_") if stopping else ""
        return (_named([name]) if name in known_metrics.BY_NAME else {}) | self._metrics
