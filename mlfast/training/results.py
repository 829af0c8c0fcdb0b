"""Adds up the losses and the accuracy of batches."""

from typing import Any

import torch
from torch import Tensor

from mlfast.training import classification
from mlfast.training.data import Batch
from mlfast.training.learner import Tally
from mlfast.training.losses import Criterion, per_label

_MOST_OUTPUTS_KEPT = 1 << 18
_BATCHES_AT_ONCE = 32  # adding up a batch's metrics takes as long as a small model's forward pass


class Results:
    """Collects batches' losses and predictions, and adds them to a tally many at a time."""

    def __init__(self, criterion: Criterion, tally: Tally) -> None:
        self.criterion, self.tally = criterion, tally
        self._batches = self._kept = 0
        self._losses, self._masses = list[Tensor](), list[tuple[float, float]]()
        self._outputs, self._labels, self._weights = list[Tensor](), list[Tensor](), list[Tensor]()

    def add(self, loss: Tensor, logits: Any, batch: Batch) -> int:
        """Take one batch. Returns how many batches this has just added to the tally."""
        criterion, y, (_, share, weights) = self.criterion, batch.columns[-1], batch
        self._batches += 1
        if share:
            is_whole_sum = criterion.is_summed and not criterion.is_separable_with(weights)
            self._losses.append(loss * share if is_whole_sum else loss)
            mass = criterion.mass(y)
            self._masses.append((mass, mass if weights is None else criterion.mass(y, weights)))
            if criterion.counts_labels(y):
                self._outputs.append(logits.detach())
                self._kept += logits.numel()
                self._labels.append(y)
                self._weights += [] if weights is None else [per_label(weights, y)]
        is_full = self._batches == _BATCHES_AT_ONCE or self._kept > _MOST_OUTPUTS_KEPT
        return self.flush() if is_full else 0

    def flush(self) -> int:
        """Add the waiting batches to the tally, and return how many they were."""
        if self._losses:
            losses = torch.stack(self._losses).flatten().tolist()
            masses, weighted = zip(*self._masses, strict=True)
            pairs = zip(losses, masses, strict=True)  # a mean over nothing is NaN
            totals = losses if self.criterion.is_summed else [loss * m for loss, m in pairs if m]
            self.tally.add("loss", sum(totals), sum(weighted))
        if self._labels:
            outputs = self._outputs
            if all(part.ndim == 2 for part in outputs):
                outputs = [torch.cat(outputs)]
            predicted = _end_to_end([classification.predicted_labels(part) for part in outputs])
            labels = _end_to_end(self._labels)
            counts = labels != self.criterion.ignored_label
            if self._weights:
                counts = counts * _end_to_end(self._weights)
            self.tally.add("accuracy", ((predicted == labels) * counts).sum(), counts.sum())
        for waiting in (self._losses, self._masses, self._outputs, self._labels, self._weights):
            waiting.clear()
        count, self._batches, self._kept = self._batches, 0, 0
        return count


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors])
