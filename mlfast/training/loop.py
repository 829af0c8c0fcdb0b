"""The one epoch loop. All that it knows of a model comes through a `Learner`."""

import contextlib
import functools
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlfast.ops.checks import check_count
from mlfast.training import fingerprints, samples
from mlfast.training.callbacks import StoppedError, asks_to_stop, check_callbacks
from mlfast.training.checkpoint import Checkpoint
from mlfast.training.columns import Columns
from mlfast.training.data import Data, InMemory, hold_out, open_data
from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.history import History
from mlfast.training.learner import Learner, Tally
from mlfast.training.modes import evaluating, start_training
from mlfast.training.splits import class_labels, dataset_targets, split_rows
from mlfast.training.standings import Standings
from mlfast.training.weights import with_weights

#: Called after each epoch. Returning True ends the run.
type Callback = Callable[[History], Any]

_HELD_OUT = 0.1


@dataclass(frozen=True)
class Loop:
    """The settings of a run."""

    epochs: int
    batch_size: int
    early_stopping: EarlyStopping | None = None
    callbacks: Sequence[Callback] = ()
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs, 1)
        check_count("batch_size", self.batch_size, 1)
        if not isinstance(self.early_stopping, EarlyStopping | None):
            raise TypeError(f"early_stopping must be an EarlyStopping, got {self.early_stopping!r}")
        check_callbacks("callbacks", self.callbacks)

    def open(
        self, columns: Columns, train: Any, validation: Any, sample_weight: Any, like: Tensor
    ) -> tuple[Data, Data | None]:
        """Check the data. If early stopping lacks validation data, hold some out of `train`."""
        data = open_data(train, columns, self.batch_size, shuffle=True)
        if sample_weight is not None:
            data = with_weights(data, sample_weight, like)
        if validation is not None:
            return data, open_data(validation, columns, self.batch_size, shuffle=False)
        if not (self.early_stopping and self.early_stopping.needs_validation):
            return data, None
        targets = data.columns[-1] if isinstance(data, InMemory) else dataset_targets(train)
        strata = class_labels(targets) if columns.has_targets else None
        # The seed is fixed, so that a second run does not validate on rows that the first learnt.
        return hold_out(data, lambda count: split_rows(count, [_HELD_OUT], strata, seed=0))

    def run(self, learner: Learner, train: Data, validation: Data | None, history: History) -> None:
        """Train, and record each epoch in `history`.

        The model is left with its best weights if training diverges and, under early stopping,
        however the run ends.
        """
        model, processes = learner.model, learner.processes
        if processes.count > 1:
            _check_same_data(learner, train, validation)
            processes.copy_first([*model.parameters(), *model.buffers()])
        monitor = learner.objective if validation is None else f"val_{learner.objective}"
        standings = Standings(model, self.early_stopping or EarlyStopping(monitor=monitor), history)
        checkpoint = None
        if self.checkpoint is not None:
            checkpoint = Checkpoint(
                self.checkpoint, learner, standings, self.epochs, train, validation
            )
            checkpoint.resume()

        try:
            with self._restoring_best(standings), contextlib.suppress(StoppedError):
                self._run_epochs(learner, train, validation, standings, checkpoint)
        except FloatingPointError:
            judged_on = train if validation is None else validation
            standings.recover(functools.partial(_score, learner, judged_on, standings.rule))
            raise

    @contextlib.contextmanager
    def _restoring_best(self, standings: Standings) -> Iterator[None]:
        try:
            yield
        finally:
            if self.early_stopping and standings.best_epoch >= 0:
                with _ctrl_c_deferred():
                    standings.restore_best()

    def _run_epochs(
        self,
        learner: Learner,
        train: Data,
        validation: Data | None,
        standings: Standings,
        checkpoint: Checkpoint | None,
    ) -> None:
        history, is_stopped = standings.history, False
        with self._progress_bar(learner, train, history.epochs) as bar:
            while not (is_stopped or history.epochs >= self.epochs or self._stops_early(standings)):
                metrics = _run_epoch(learner, train, validation, history.epochs, bar.update)
                with _ctrl_c_deferred():
                    is_stopped = self._end_epoch(learner, standings, checkpoint, metrics)
                if not bar.disable:
                    bar.set_postfix({"epoch": history.epochs} | metrics, refresh=False)

    def _stops_early(self, standings: Standings) -> bool:
        if self.early_stopping is None or not standings.is_out_of_patience:
            return False
        if standings.best_epoch < 0:
            raise ValueError(
                f"{self.early_stopping.monitor} was not finite in any epoch, so there is no best "
                "one: does the validation data have every class?"
            )
        return True

    def _end_epoch(
        self,
        learner: Learner,
        standings: Standings,
        checkpoint: Checkpoint | None,
        metrics: dict[str, float],
    ) -> bool:
        """Returns whether a callback of any process asked to stop."""
        standings.record(metrics)
        if checkpoint is not None:
            checkpoint.identity.observe(streams=True)  # before a callback can change them
        learner.end_epoch(metrics)
        stops = False
        try:
            for callback in self.callbacks:
                stops |= asks_to_stop(callback(standings.history))
        finally:  # a callback that fails does not cost the epoch
            stops = any(learner.processes.gather(stops))
            if checkpoint is not None:
                checkpoint.write()
        return stops

    def _progress_bar(self, learner: Learner, train: Data, epochs_done: int) -> Any:
        from tqdm.auto import tqdm

        try:
            batches = len(train)
        except TypeError:  # a stream
            batches = 0
        return tqdm(
            total=self.epochs * batches or None,
            initial=epochs_done * batches,
            unit="batch",
            disable=not (self.progress and learner.processes.is_first),
        )


def _check_same_data(learner: Learner, *sets: Data | None) -> None:
    given = [data for data in sets if data is not None and not data.is_stream]
    own = [(data.fingerprint(), samples.take(data).fingerprint or {}) for data in given]
    processes = learner.processes
    if not all(processes.gather(fingerprints.agree(own, processes.agree(own)))):
        raise ValueError(
            "the processes were given different data: give each of them all of it, and each will "
            "take its part of every batch. To train apart, pass distributed=False"
        )


def _run_epoch(
    learner: Learner,
    train: Data,
    validation: Data | None,
    epoch: int,
    advance: Callable[[int], Any],
) -> dict[str, float]:
    model, processes, tally = learner.model, learner.processes, Tally()
    start_training(model)
    for batches in learner.train(train, epoch, tally):
        advance(batches)
        if processes.count == 1 and not tally.is_finite():  # several could not agree to stop here
            break
    processes.copy_first(model.buffers())
    metrics = tally.means(processes)
    _check_finite(learner, metrics[learner.objective], epoch)
    if validation is not None:
        with evaluating(model):
            metrics |= {f"val_{name}": value for name, value in learner.measure(validation).items()}
    return metrics


def _score(learner: Learner, data: Data, rule: EarlyStopping) -> float:
    with evaluating(learner.model):
        metrics = learner.measure(data)
    return rule.score(metrics | {f"val_{name}": value for name, value in metrics.items()})


def _check_finite(learner: Learner, objective: float, epoch: int) -> None:
    if math.isfinite(objective):  # which was measured before the last update
        trained = [p.detach() for p in learner.model.parameters() if p.requires_grad]
        if torch.nn.utils.get_total_norm(trained).isfinite():
            return
        cause = "the weights are no longer finite"
    else:
        cause = f"the training {learner.objective} became {objective}"
    raise FloatingPointError(
        f"{cause} in epoch {epoch + 1}, and the model is back at its best weights: "
        "lower lr, or scale the data"
    )


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Hold back a first Ctrl-C until the block ends. A second one acts at once."""
    handler, was_pressed = signal.getsignal(signal.SIGINT), False
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hold(*_: Any) -> None:
        nonlocal was_pressed
        was_pressed = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if was_pressed:
        signal.raise_signal(signal.SIGINT)
