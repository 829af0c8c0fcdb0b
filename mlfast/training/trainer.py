"""`Trainer`: supervised training of any module."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.training import classification
from mlfast.training.data import Batches, TensorBatches, make_batches
from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.history import History
from mlfast.training.loop import Loop, average, evaluating

Loss = Callable[[Tensor, Tensor], Tensor]

_IGNORED_LABEL = -100  # by default, in torch's losses


def _mean_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.squeeze().shape != targets.squeeze().shape:  # torch would broadcast them
        raise ValueError(
            f"y must have the outputs' shape {tuple(outputs.shape)}, got {tuple(targets.shape)}"
        )
    return F.mse_loss(outputs, targets.reshape(outputs.shape).to(outputs.dtype))


def _adam(parameters: list[Tensor], lr: float) -> torch.optim.Adam:
    # The fused kernel walks a parameter's memory without regard to gaps in it.
    is_dense = all(
        p.is_floating_point() and p.stride() == torch.empty_like(p, device="meta").stride()
        for p in parameters
    )
    return torch.optim.Adam(parameters, lr, fused=is_dense)


_LOSSES: dict[str, Loss] = {
    "cross_entropy": classification.cross_entropy,
    "mse": _mean_squared_error,
}
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": _adam,
    "sgd": torch.optim.SGD,
}


def _look_up(name: str, value: Any, known: dict[str, Any]) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str) or value.lower() not in known:
        raise ValueError(
            f"{name} must be {', '.join(map(repr, known))} or a callable, got {value!r}"
        )
    return known[value.lower()]


class Trainer:
    """Trains, evaluates and applies a module, on the device that it is on.

    Data is a pair `(x, y)` of arrays or tensors, a Dataset or a DataLoader. Floats are converted
    to the model's dtype. Shuffling follows `torch.manual_seed`.

    Parameters
    ----------
    model : nn.Module
        A classifier outputs one logit per class, or a single one for two classes.
    optimizer : {"adam", "sgd"} or callable
        A callable, such as `torch.optim.AdamW`, is given the parameters and `lr`.
    lr, epochs, batch_size
    early_stopping : EarlyStopping, optional
        Without validation data, it watches a random tenth of the training data, held out.
    loss : {"cross_entropy", "mse"} or callable
        Cross-entropy takes integer labels. A callable maps (outputs, targets) to a mean.
    progress : bool
        Whether to show a progress bar.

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
        optimizer: str | Callable[..., torch.optim.Optimizer] = "adam",
        lr: float = 1e-3,
        epochs: int = 20,
        batch_size: int = 100,
        early_stopping: EarlyStopping | None = None,
        loss: str | Loss = "cross_entropy",
        progress: bool = True,
    ) -> None:
        self.model, self.lr = model, lr
        self._make_optimizer = _look_up("optimizer", optimizer, _OPTIMIZERS)
        self._loss: Loss = _look_up("loss", loss, _LOSSES)
        self._loop = Loop(epochs, batch_size, early_stopping, progress)

    def fit(self, train: Any, validation: Any = None) -> History:
        """Train from the model's present weights, with a new optimiser."""
        train, validation = self._loop.batches(self.model, ("x", "y"), train, validation)
        self._check_labels(train)
        self._check_labels(validation)
        optimizer = self._make_optimizer(
            [p for p in self.model.parameters() if p.requires_grad], lr=self.lr
        )
        checks_batches = not isinstance(train, TensorBatches)

        def step(x: Tensor, y: Tensor) -> dict[str, Tensor]:
            metrics = self._measure(x, y, checks_batches)
            optimizer.zero_grad()
            metrics["loss"].backward()
            optimizer.step()
            return metrics

        with torch.enable_grad():
            return self._loop.run(self.model, step, self._measure, train, validation)

    def evaluate(self, data: Any) -> dict[str, float]:
        """Return the mean `"loss"` over rows and, for a classifier, the `"accuracy"`."""
        with evaluating(self.model):
            return average(self._measure, self._in_order(data, "x", "y"))

    def predict(self, x: Any) -> Tensor:
        """Return a classifier's labels or, with a loss other than cross-entropy, the outputs."""
        outputs = self._outputs(x)
        return classification.predicted_labels(outputs) if self._classifies else outputs

    def predict_proba(self, x: Any) -> Tensor:
        """Read the outputs as logits, and return each class's probability."""
        return classification.probabilities(self._outputs(x))

    @property
    def _classifies(self) -> bool:
        torch_classifiers = (nn.CrossEntropyLoss, nn.NLLLoss)
        return self._loss in (
            classification.cross_entropy,
            F.cross_entropy,
            F.nll_loss,
        ) or isinstance(self._loss, torch_classifiers)

    def _in_order(self, data: Any, *names: str) -> Batches:
        return make_batches(data, names, self.model, self._loop.batch_size, shuffle=False)

    def _outputs(self, x: Any) -> Tensor:
        with evaluating(self.model):
            return torch.cat([self.model(*batch) for batch in self._in_order(x, "x")])

    def _measure(self, x: Tensor, y: Tensor, check: bool = True) -> dict[str, Tensor]:
        outputs = self.model(x)
        if check and self._loss is classification.cross_entropy:
            classification.check_labels(y, outputs)
        metrics = {"loss": self._loss(outputs, y)}
        if self._classifies and classification.are_labels(y):
            labels = classification.predicted_labels(outputs.detach())
            truth = y.reshape(labels.shape).long()
            counted = (truth != getattr(self._loss, "ignore_index", _IGNORED_LABEL)).sum()
            metrics["accuracy"] = (labels == truth).sum() / counted.clamp(min=1)
        return metrics

    def _check_labels(self, batches: Batches | None) -> None:
        """Check all labels of in-memory data, before any weight changes."""
        if isinstance(batches, TensorBatches) and self._loss is classification.cross_entropy:
            x, y = batches.columns
            with evaluating(self.model):
                classification.check_labels(y, self.model(x[:2]))
