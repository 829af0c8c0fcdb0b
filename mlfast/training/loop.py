"""The one epoch loop. It knows nothing of the model but a `step` and a `measure` for one batch."""

import contextlib
import copy
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from mlfast.ops.checks import check_count
from mlfast.training.data import Batch, Batches, hold_out, make_batches
from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.history import History

#: Takes the parts of a batch, and returns metrics that are means over its rows. A step may leave
#: them out on some batches.
Step: TypeAlias = Callable[..., Mapping[str, Tensor]]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off autograd and training mode, and give each submodule its own mode back after."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def average(step: Step, batches: Iterable[Batch]) -> dict[str, float]:
    """Run `step` on each batch, and return its metrics' means over rows, not over batches."""
    values, sizes = defaultdict[str, list[Tensor]](list), defaultdict[str, list[int]](list)
    for batch in batches:
        for name, value in step(*batch).items():
            values[name].append(value.detach())
            sizes[name].append(len(batch[0]))
    if not sizes:
        raise ValueError("data must have at least one batch, got none")
    return {
        name: sum(map(operator.mul, torch.stack(means).tolist(), sizes[name])) / sum(sizes[name])
        for name, means in values.items()
    }


@dataclass(frozen=True)
class Loop:
    """The settings of a run."""

    epochs: int
    batch_size: int
    early_stopping: EarlyStopping | None
    progress: bool

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs, 1)
        check_count("batch_size", self.batch_size, 1)
        if not isinstance(self.early_stopping, EarlyStopping | None):
            raise TypeError(f"early_stopping must be an EarlyStopping, got {self.early_stopping!r}")

    def batches(
        self, model: nn.Module, names: Sequence[str], train: Any, validation: Any
    ) -> tuple[Batches, Batches | None]:
        """Batch the data. If early stopping lacks validation data, hold some out of `train`."""
        if validation is None and self.early_stopping and self.early_stopping.needs_validation:
            return hold_out(train, names, model, self.batch_size)
        return (
            make_batches(train, names, model, self.batch_size, shuffle=True),
            None
            if validation is None
            else make_batches(validation, names, model, self.batch_size, shuffle=False),
        )

    def run(
        self,
        model: nn.Module,
        step: Step,
        measure: Step,
        train: Batches,
        validation: Batches | None,
        on_epoch: Callable[[int], None] = lambda _: None,
    ) -> History:
        """Train `model` with `step`, and validate it with `measure`. `on_epoch` starts each epoch.

        However the run ends, early stopping leaves the model with its best weights.
        """
        from tqdm.auto import tqdm

        history, best_state = History(), None
        bar = tqdm(total=self.epochs, unit="epoch", disable=not self.progress)
        try:
            for epoch in range(self.epochs):
                on_epoch(epoch)
                metrics = _run_epoch(model, step, measure, train, validation)
                history.record(metrics)
                bar.set_postfix(metrics, refresh=False)
                bar.update()
                if self.early_stopping is None:
                    continue
                if self.early_stopping.best_epoch(history) == epoch:
                    history.best_epoch, best_state = epoch, copy.deepcopy(model.state_dict())
                if self.early_stopping.should_stop(history):
                    break
        finally:
            bar.close()
            if best_state is not None:
                model.load_state_dict(best_state)
        return history


def _run_epoch(
    model: nn.Module, step: Step, measure: Step, train: Batches, validation: Batches | None
) -> dict[str, float]:
    model.train()
    metrics = average(step, train)
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the training {name} became {value}: lower lr, or scale the data"
            )
    if validation is not None:
        with evaluating(model):
            metrics |= {
                f"val_{name}": value for name, value in average(measure, validation).items()
            }
    return metrics
