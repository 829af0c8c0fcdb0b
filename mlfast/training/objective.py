"""A model with its loss: how it takes data, and how well it does on it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.training import classification
from mlfast.training.data import Columns, Data, place
from mlfast.training.learner import Tally, evaluating
from mlfast.training.metrics import BY_NAME, Metric
from mlfast.training.processes import Processes

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_IGNORED_LABEL = -100  # by default, in torch's losses
_MOST_CLASSES = 1000
_MOST_OUTPUTS_KEPT = 1 << 18
_BATCHES_AT_ONCE = 32  # adding up a batch's metrics takes as long as a small model's forward pass


def mean_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """`F.mse_loss`, without its broadcasting."""
    if outputs.squeeze().shape != targets.squeeze().shape:
        raise ValueError(
            f"y must have the outputs' shape {tuple(outputs.shape)}, got {tuple(targets.shape)}"
        )
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    return F.mse_loss(outputs.to(dtype), targets.reshape(outputs.shape).to(dtype))


LOSSES: dict[str, Loss] = {"cross_entropy": classification.cross_entropy, "mse": mean_squared_error}


class Objective:
    """It remembers what it learns of the model, so it serves one call of the trainer."""

    def __init__(self, model: nn.Module, loss: Loss, mixed_precision: torch.dtype | None) -> None:
        self.model, self.loss, self.mixed_precision = model, loss, mixed_precision
        self.has_default_loss = loss is classification.cross_entropy
        self.classifies = (
            self.has_default_loss
            or loss in (F.cross_entropy, F.nll_loss)
            or isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss))
        )
        self.ignored_label = getattr(loss, "ignore_index", _IGNORED_LABEL)
        self.is_summed = getattr(loss, "reduction", None) == "sum"
        if getattr(loss, "reduction", None) == "none":
            raise ValueError("loss must give one number for a batch, got reduction='none'")
        self.inputs, self.examples = (
            Columns(("x",), self._inputs),
            Columns(("x", "y"), self._examples),
        )
        self._probe: tuple[torch.dtype, Tensor] | None = None

    @property
    def like(self) -> Tensor:
        """A tensor with the model's device and dtype."""
        tensors = (*self.model.parameters(), *self.model.buffers(), torch.empty(0))
        return next(tensor for tensor in tensors if tensor.is_floating_point())

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the model and the loss run."""
        if self.mixed_precision is None:
            return contextlib.nullcontext()
        return torch.autocast(self.like.device.type, self.mixed_precision, cache_enabled=False)

    def mass(self, y: Tensor) -> float:
        """What the loss of these targets is a mean over: rows, or the weights of their labels."""
        if self.has_default_loss or self.is_summed or not self.counts_labels(y):
            return y.shape[0]
        labels, weight = y[y != self.ignored_label], getattr(self.loss, "weight", None)
        return len(labels) if weight is None else float(weight[labels].sum())

    def counts_labels(self, y: Tensor) -> bool:
        """Whether this is a classifier, and `y` its labels."""
        return self.classifies and classification.are_labels(y)

    def outputs(self, data: Data) -> Tensor:
        """The model's outputs for all rows."""
        with evaluating(self.model), self.precision():
            outputs = torch.cat([torch.atleast_1d(self.model(*x)) for x, _ in data.batches()])
        return outputs if self.mixed_precision is None else outputs.to(self.like.dtype)

    def measure(
        self,
        data: Data,
        processes: Processes,
        metrics: Mapping[str, Metric],
        in_detail: bool = False,
    ) -> dict[str, Any]:
        """The loss, a classifier's accuracy, and `metrics`, which see all rows at once.

        `in_detail` adds all of a classifier's metrics, if its outputs are few enough to keep.
        """
        results, kept = Results(self, Tally()), list[tuple[Tensor, Tensor]]()
        with evaluating(self.model), self.precision():
            for (x, y), share in data.batches(processes):
                if share:
                    outputs = torch.atleast_1d(self.model(x))
                    results.add(self.loss(outputs, y), outputs, y, share)
                    if in_detail and not kept and self._has_few_classes(outputs, y):
                        metrics = {**BY_NAME, **metrics}
                    kept += [(outputs.cpu(), y.cpu())] if metrics else []
        results.flush()
        values: dict[str, Any] = results.tally.means(processes)
        if metrics:
            pairs = [pair for part in processes.gather(kept) for pair in part]
            outputs, targets = map(torch.cat, zip(*pairs, strict=True))
            outputs = outputs if self.mixed_precision is None else outputs.float()
            values |= {name: metric(outputs, targets) for name, metric in metrics.items()}
        return values

    def _has_few_classes(self, outputs: Tensor, y: Tensor) -> bool:
        return (
            self.counts_labels(y)
            and outputs.ndim <= 2
            and classification.class_count(outputs) <= _MOST_CLASSES
        )

    def _inputs(self, x: Tensor) -> Sequence[Tensor]:
        x = place("x", x, self.like)
        if self._probe is None:
            self._probe = self._try_model(x[:2])
        return (x.to(self._probe[0]),)

    def _try_model(self, x: Tensor) -> tuple[torch.dtype, Tensor]:
        """Integers may be tokens or measurements, and only the model knows which."""
        # A run that resumes must draw the same random numbers, though it tries the model again.
        same_draws = torch.random.fork_rng([x.device] if x.is_cuda else [])
        with evaluating(self.model), self.precision(), same_draws:
            if not x.is_floating_point():
                for dtype in dict.fromkeys((x.dtype, torch.int64)):
                    with contextlib.suppress(RuntimeError, TypeError):
                        return dtype, self.model(x.to(dtype, copy=True))
            return self.like.dtype, self.model(x.to(self.like.dtype, copy=True))

    def _examples(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        (x,), y = self._inputs(x), place("y", y, self.like)
        if self.has_default_loss or self.counts_labels(y):
            assert self._probe is not None
            ignored = None if self.has_default_loss else self.ignored_label
            classification.check_labels(y, self._probe[1], ignored)
            y = y.long()
        return x, y


class Results:
    """Collects batches' losses and predictions, and adds them to a tally many at a time."""

    def __init__(self, objective: Objective, tally: Tally) -> None:
        self.objective, self.tally = objective, tally
        self._batches = self._kept = 0
        self._losses, self._masses = list[Tensor](), list[float]()
        self._outputs, self._labels = list[Tensor](), list[Tensor]()

    def add(self, loss: Tensor, outputs: Tensor, y: Tensor, share: float) -> int:
        """Take one batch. Returns how many batches this has just added to the tally."""
        self._batches += 1
        if share:
            self._losses.append(loss)
            self._masses.append(self.objective.mass(y))
            if self.objective.counts_labels(y):
                self._outputs.append(outputs.detach())
                self._kept += outputs.numel()
                self._labels.append(y)
        is_full = self._batches == _BATCHES_AT_ONCE or self._kept > _MOST_OUTPUTS_KEPT
        return self.flush() if is_full else 0

    def flush(self) -> int:
        """Add the waiting batches to the tally, and return how many they were."""
        if self._losses:
            losses = torch.stack(self._losses).flatten().tolist()
            pairs = zip(losses, self._masses, strict=True)  # a mean over nothing is NaN
            totals = losses if self.objective.is_summed else [loss * m for loss, m in pairs if m]
            self.tally.add("loss", sum(totals), sum(self._masses))
        if self._labels:
            outputs = self._outputs
            if all(part.ndim == 2 for part in outputs):
                outputs = [torch.cat(outputs)]
            predicted = _end_to_end([classification.predicted_labels(part) for part in outputs])
            labels = _end_to_end(self._labels)
            counts = labels != self.objective.ignored_label
            self.tally.add("accuracy", ((predicted == labels) & counts).sum(), counts.sum())
        for waiting in (self._losses, self._masses, self._outputs, self._labels):
            waiting.clear()
        count, self._batches, self._kept = self._batches, 0, 0
        return count


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors])
