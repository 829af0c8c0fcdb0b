"""A model with its loss: how it takes data, and how well it does on it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.training import classification, labels, notes, predictions
from mlfast.training import metrics as known_metrics
from mlfast.training.alignment import Aligned
from mlfast.training.calling import TARGET_NAMES, Call, field, logits_of
from mlfast.training.columns import place
from mlfast.training.data import Batch, Data
from mlfast.training.forms import Examples
from mlfast.training.learner import Tally
from mlfast.training.losses import Criterion, Loss
from mlfast.training.metrics import Metric
from mlfast.training.modes import evaluating
from mlfast.training.processes import Processes
from mlfast.training.results import Results

MOST_CLASSES = 1000


class Objective:
    """It remembers what it learns of the model, so it serves one call of the trainer.

    `train` is the data from which the model is to learn its classes and the form of its inputs.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        mixed_precision: torch.dtype | None,
        train: Any = None,
    ) -> None:
        self.model, self.mixed_precision, self.call = model, mixed_precision, Call(model)
        self.criterion = Criterion(loss, self.like.dtype)
        keys, signature = notes.read(model, notes.INPUTS), self.call.signature
        self.inputs = Examples(self._inputs, signature, keys, None)
        self.examples = Examples(self._examples, signature, keys, self._encode)
        self.example_outputs: Any = None  # the logits of two rows
        self.may_have_loss = False  # whether the outputs are the kind that holds one
        self.check_metrics: Callable[[Criterion], None] = lambda _: None  # once the loss is known
        self._train, self._is_tried, self._has_loss = train, False, False
        self._metrics: dict[int, Aligned] = {}

    @property
    def like(self) -> Tensor:
        """A tensor with the model's device and dtype."""
        tensors = itertools.chain(self.model.parameters(), self.model.buffers(), [torch.empty(0)])
        return next(tensor for tensor in tensors if tensor.is_floating_point())

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the model and the loss run."""
        if self.mixed_precision is None:
            return contextlib.nullcontext()
        return torch.autocast(self.like.device.type, self.mixed_precision, cache_enabled=False)

    def run(self, model: Any, x: Sequence[Tensor], y: Tensor | None = None) -> Any:
        """The outputs of the model or its wrapper, with the rows' axis even if it squeezes that."""
        outputs = self.call(model, x, y)
        if x[0].shape[0] == 1 and isinstance(outputs, Tensor):
            usual_axes = max(1, getattr(self.example_outputs, "ndim", 0))
            return outputs[None] if outputs.ndim < usual_axes else outputs
        return outputs

    def loss(self, model: Any, batch: Batch, processes: Processes) -> tuple[Tensor, Any]:
        """The loss and the logits of this process's rows.

        A loss that is not separable is the whole batch's.
        """
        *x, y = batch.columns
        outputs = own = self.run(model, x, y)
        if 0 < batch.share < 1 and not self.criterion.is_separable_with(batch.weights):
            outputs, y = processes.whole_batch(outputs, y)
        return self.criterion(outputs, y, batch.weights), logits_of(own)

    def aligned(self, metric: Metric) -> Metric:
        """`metric`, for targets of any shape that fits the outputs. Ours take those already."""
        if metric in known_metrics.BY_NAME.values():
            return metric
        return self._metrics.setdefault(id(metric), Aligned(metric, self.like.dtype, is_loss=False))

    def predictions(self, data: Data, read: Callable[[Tensor], Tensor]) -> Tensor:
        """What `read` makes of the model's logits, batch by batch, for all rows."""

        def predict(x: Sequence[Tensor]) -> Tensor:
            with self.precision():
                logits = logits_of(self.run(self.model, x))
            _check_is_tensor(logits, "to predict")
            return read(logits if self.mixed_precision is None else logits.to(self.like.dtype))

        with evaluating(self.model):
            parts = (predict(batch.columns) for batch in data.batches())
            return predictions.joined(parts, predictions.expected_rows(data))

    def measure(
        self,
        data: Data,
        processes: Processes,
        metrics: Mapping[str, Metric],
        in_detail: bool = False,
    ) -> dict[str, Any]:
        """The loss, a classifier's accuracy, and `metrics`, which see all rows at once.

        `in_detail` adds the usual metrics of the loss, if the outputs are few enough to keep.
        """
        results, kept = Results(self.criterion, Tally()), list[tuple[Tensor, Tensor]]()
        with evaluating(self.model, self.criterion.loss), self.precision():
            for batch in data.batches(processes):
                if batch.share:
                    loss, logits = self.loss(self.model, batch, processes)
                    results.add(loss, logits, batch)
                    if in_detail and not kept:
                        metrics = {**self._usual_metrics(logits, batch.columns[-1]), **metrics}
                    kept += [(logits.cpu(), batch.columns[-1].cpu())] if metrics else []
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

    def _usual_metrics(self, logits: Any, y: Tensor) -> Mapping[str, Metric]:
        if self.criterion.regresses and logits.ndim <= 2 and logits[0].numel() <= MOST_CLASSES:
            return known_metrics.OF_REGRESSION
        if self.criterion.counts_labels(y) and logits.ndim <= 2:
            is_few = classification.class_count(logits) <= MOST_CLASSES
            return known_metrics.IN_DETAIL if is_few else {}
        return {}

    def _encode(self, y: Any) -> Any:
        are_names = labels.are_names(y, self.criterion.classifies)
        if are_names and self.criterion.regresses:
            raise ValueError("y must be numbers for a regression, got text or categories")
        if self._train is not None:
            self._take_notes(are_names)
        if not are_names:
            return y
        if (classes := notes.read(self.model, notes.CLASSES)) is None:
            raise ValueError("y must be numbers, as the model was not trained on named classes")
        return labels.encode(y, classes)

    def _take_notes(self, has_classes: bool) -> None:
        classes = None
        if has_classes:
            known = notes.read(self.model, notes.CLASSES)
            classes = labels.find_classes(self._train, self._targets_in, known)
        notes.write(self.model, notes.CLASSES, classes)
        notes.write(self.model, notes.INPUTS, self.examples.keys)
        self._train = None

    def _targets_in(self, batch: Any) -> Any:
        return self.examples.take_apart(batch)[1]

    def _inputs(self, *x: Tensor) -> Sequence[Tensor]:
        return self._placed(self.inputs, x, None)

    def _examples(self, *columns: Tensor) -> Sequence[Tensor]:
        criterion, y = self.criterion, place("y", columns[-1], self.like)
        as_taken = y.long() if classification.are_labels(y) else y
        x = self._placed(self.examples, columns[:-1], as_taken)
        if not self._has_loss:
            self._settle_loss([part[:2] for part in x], as_taken[:2])
        if criterion.is_default or criterion.counts_labels(y):
            ignored = None if criterion.is_default else criterion.ignored_label
            classification.check_labels(y, self.example_outputs, ignored)
        is_given_labels = criterion.is_default or criterion.counts_labels(y) or self.call.target
        return *x, as_taken if is_given_labels else y

    def _placed(self, form: Examples, x: Sequence[Tensor], y: Tensor | None) -> list[Tensor]:
        like = self.like
        x = [place("x", part, like) for part in x]
        if not self._is_tried:
            rows = [part[:2] for part in x], None if y is None else y[:2]
            with self._trying():
                outputs = self.call.learn(form.keys, form.target_key, *rows, like.dtype)
                if len(x[0]) == 1:  # which a model may squeeze, unless it takes only one row
                    with contextlib.suppress(Exception):
                        twice = self._converted([torch.cat([part, part]) for part in x])
                        outputs = self.call(self.model, twice)
            self.example_outputs, self._is_tried = logits_of(outputs), True
            has_parameter = self.call.target_parameter(form.target_key) is not None
            self.may_have_loss = has_parameter and not isinstance(outputs, Tensor)
        return self._converted(x)

    def _converted(self, x: Sequence[Tensor]) -> list[Tensor]:
        return [part.to(dtype) for part, dtype in zip(x, self.call.dtypes, strict=True)]

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        """A run that resumes must draw the same random numbers, though it tries the model again."""
        like = self.like
        same_draws = torch.random.fork_rng([like.device] if like.is_cuda else [])
        with evaluating(self.model), self.precision(), same_draws:
            yield

    def _settle_loss(self, x: list[Tensor], y: Tensor) -> None:
        """Where no loss was named, the model's own comes before cross-entropy."""
        criterion, logits = self.criterion, self.example_outputs
        if criterion.may_be_models_own and self._has_own_loss(x, y):
            criterion.defer_to_model(classification.fit_labels(logits, y))
        elif self.examples.are_targets_missing:
            raise ValueError(
                f"a dict must have its targets under one of {TARGET_NAMES}, unless the model "
                f"returns a loss, got {self.examples.keys}. With arrays, call fit((X, y))"
            )
        elif criterion.is_named:
            _check_is_tensor(logits, "for a loss that has a name")
        classes = notes.read(self.model, notes.CLASSES)
        if classes and isinstance(logits, Tensor):
            classification.check_class_count(classes, logits)
        self.check_metrics(criterion)
        self._has_loss = True

    def _has_own_loss(self, x: list[Tensor], y: Tensor) -> bool:
        call, logits = self.call, self.example_outputs
        needed, is_unlabelled = call.target, self.examples.are_targets_missing
        if self.may_have_loss and not is_unlabelled:
            call.target = needed or call.target_parameter(self.examples.target_key)
        if call.target is None and isinstance(logits, Tensor) and not is_unlabelled:
            return False  # any loss that it returns knows nothing of the targets
        if classification.fit_labels(logits, y):
            classification.check_labels(y, logits, self.criterion.ignored_label)
        with self._trying():
            loss = field(call(self.model, [part.clone() for part in x], y), "loss")
        call.target = needed if loss is None else call.target
        return loss is not None


def _check_is_tensor(logits: Any, purpose: str) -> None:
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"{purpose}, the model must return a tensor or something with `logits`, "
            f"got {type(logits).__name__}"
        )
