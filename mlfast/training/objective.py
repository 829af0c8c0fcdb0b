"""A model with its loss: how it takes data, and how well it does on it."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.training import classification, predictions
from mlfast.training.alignment import Aligned
from mlfast.training.data import Columns, Data, place
from mlfast.training.learner import Tally
from mlfast.training.losses import Criterion, Loss
from mlfast.training.metrics import BY_NAME, Metric
from mlfast.training.modes import evaluating
from mlfast.training.processes import Processes

MOST_CLASSES = 1000
_MOST_OUTPUTS_KEPT = 1 << 18
_BATCHES_AT_ONCE = 32  # adding up a batch's metrics takes as long as a small model's forward pass


class Objective:
    """It remembers what it learns of the model, so it serves one call of the trainer."""

    def __init__(self, model: nn.Module, loss: Loss, mixed_precision: torch.dtype | None) -> None:
        self.model, self.mixed_precision = model, mixed_precision
        self.criterion = Criterion(loss, self.like.dtype)
        self.inputs, self.examples = (
            Columns(("x",), self._inputs),
            Columns(("x", "y"), self._examples),
        )
        self.example_outputs: Any = None  # of two rows
        self._input_dtype: torch.dtype | None = None
        self._metrics: dict[int, Aligned] = {}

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

    def run(self, model: nn.Module, x: Tensor) -> Any:
        """The outputs of the model or its wrapper, with the rows' axis even if it squeezes that."""
        outputs = model(x)
        if x.shape[0] == 1 and isinstance(outputs, Tensor):
            usual_axes = max(1, getattr(self.example_outputs, "ndim", 0))
            return outputs[None] if outputs.ndim < usual_axes else outputs
        return outputs

    def loss(self, outputs: Any, y: Tensor, processes: Processes, share: float) -> Tensor:
        """The loss of this process's rows if it is separable, and otherwise the whole batch's."""
        if 0 < share < 1 and not self.criterion.is_separable:
            outputs, y = processes.whole_batch(outputs, y)
        return self.criterion(outputs, y)

    def aligned(self, metric: Metric) -> Metric:
        """`metric`, for targets of any shape that fits the outputs. Ours take those already."""
        if metric in BY_NAME.values():
            return metric
        return self._metrics.setdefault(id(metric), Aligned(metric, self.like.dtype, is_loss=False))

    def predictions(self, data: Data, read: Callable[[Tensor], Tensor] = lambda out: out) -> Tensor:
        """What `read` makes of the model's outputs, batch by batch, for all rows."""

        def predict(x: Tensor) -> Tensor:
            with self.precision():
                outputs = self.run(self.model, x)
            return read(outputs if self.mixed_precision is None else outputs.to(self.like.dtype))

        with evaluating(self.model):
            parts = (predict(*x) for x, _ in data.batches())
            return predictions.joined(parts, predictions.expected_rows(data))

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
        results, kept = Results(self.criterion, Tally()), list[tuple[Tensor, Tensor]]()
        with evaluating(self.model, self.criterion.loss), self.precision():
            for (x, y), share in data.batches(processes):
                if share:
                    outputs = self.run(self.model, x)
                    results.add(self.loss(outputs, y, processes, share), outputs, y, share)
                    if in_detail and not kept and self._has_few_classes(outputs, y):
                        metrics = {**BY_NAME, **metrics}
                    kept += [(outputs.cpu(), y.cpu())] if metrics else []
        results.flush()
        values: dict[str, Any] = results.tally.means(processes)
        if metrics:
            by_batch = itertools.zip_longest(*processes.gather(kept))
            pairs = [pair for batch in by_batch for pair in batch if pair is not None]
            outputs, targets = map(torch.cat, zip(*pairs, strict=True))
            outputs = outputs if self.mixed_precision is None else outputs.float()
            with evaluating(*metrics.values()):
                values |= {name: self.aligned(f)(outputs, targets) for name, f in metrics.items()}
        return values

    def _has_few_classes(self, outputs: Tensor, y: Tensor) -> bool:
        return (
            self.criterion.counts_labels(y)
            and outputs.ndim <= 2
            and classification.class_count(outputs) <= MOST_CLASSES
        )

    def _inputs(self, x: Tensor) -> Sequence[Tensor]:
        x = place("x", x, self.like)
        if self._input_dtype is None:
            # A run that resumes must draw the same random numbers, though it tries the model again.
            same_draws = torch.random.fork_rng([x.device] if x.is_cuda else [])
            with evaluating(self.model), self.precision(), same_draws:
                self._input_dtype, self.example_outputs = self._try_model(x[:2])
                if len(x) == 1:  # which a model may squeeze, unless it takes no more than one row
                    with contextlib.suppress(Exception):
                        self.example_outputs = self.model(torch.cat([x, x]).to(self._input_dtype))
        return (x.to(self._input_dtype),)

    def _try_model(self, x: Tensor) -> tuple[torch.dtype, Tensor]:
        """Integers may be tokens or measurements, and only the model knows which."""
        if not x.is_floating_point():
            for dtype in dict.fromkeys((x.dtype, torch.int64)):
                with contextlib.suppress(RuntimeError, TypeError):
                    return dtype, self.model(x.to(dtype, copy=True))
        return self.like.dtype, self.model(x.to(self.like.dtype, copy=True))

    def _examples(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        (x,), y, criterion = self._inputs(x), place("y", y, self.like), self.criterion
        if criterion.is_default or criterion.counts_labels(y):
            ignored = None if criterion.is_default else criterion.ignored_label
            classification.check_labels(y, self.example_outputs, ignored)
            y = y.long()
        return x, y


class Results:
    """Collects batches' losses and predictions, and adds them to a tally many at a time."""

    def __init__(self, criterion: Criterion, tally: Tally) -> None:
        self.criterion, self.tally = criterion, tally
        self._batches = self._kept = 0
        self._losses, self._masses = list[Tensor](), list[float]()
        self._outputs, self._labels = list[Tensor](), list[Tensor]()

    def add(self, loss: Tensor, outputs: Tensor, y: Tensor, share: float) -> int:
        """Take one batch. Returns how many batches this has just added to the tally."""
        self._batches += 1
        if share:
            is_whole_sum = self.criterion.is_summed and not self.criterion.is_separable
            self._losses.append(loss * share if is_whole_sum else loss)
            self._masses.append(self.criterion.mass(y))
            if self.criterion.counts_labels(y):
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
            totals = losses if self.criterion.is_summed else [loss * m for loss, m in pairs if m]
            self.tally.add("loss", sum(totals), sum(self._masses))
        if self._labels:
            outputs = self._outputs
            if all(part.ndim == 2 for part in outputs):
                outputs = [torch.cat(outputs)]
            predicted = _end_to_end([classification.predicted_labels(part) for part in outputs])
            labels = _end_to_end(self._labels)
            counts = labels != self.criterion.ignored_label
            self.tally.add("accuracy", ((predicted == labels) & counts).sum(), counts.sum())
        for waiting in (self._losses, self._masses, self._outputs, self._labels):
            waiting.clear()
        count, self._batches, self._kept = self._batches, 0, 0
        return count


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors])
