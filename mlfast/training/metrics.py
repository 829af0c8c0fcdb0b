"""The metrics that have names, each a function of all (outputs, targets).

With two classes, class 1 is the positive one. With more, each class is set against the rest, and
the result is the mean over the classes for which it is defined. It is NaN if there is none.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlfast.training import classification

type Metric = Callable[[Tensor, Tensor], Any]


def _rows(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, logits) and (rows,), without the rows whose label names no class."""
    logits = logits[:, None] if logits.ndim == 1 else logits.movedim(1, -1).flatten(0, -2)
    labels = labels.flatten().long()
    counts = (labels >= 0) & (labels < classification.class_count(logits))
    return logits[counts], labels[counts]


def _over_classes(values: Tensor) -> float:
    return float(values[1] if len(values) == 2 else values.nanmean())


def confusion_matrix(logits: Tensor, labels: Tensor) -> Tensor:
    """Counts, with a row for each true class and a column for each predicted one."""
    logits, labels = _rows(logits, labels)
    classes = classification.class_count(logits)
    cells = labels * classes + classification.predicted_labels(logits)
    return cells.bincount(minlength=classes**2).view(classes, classes)


def _class_counts(logits: Tensor, labels: Tensor) -> list[Tensor]:
    """For each class: the rows that are of it, that are predicted to be, and both."""
    logits, labels = _rows(logits, labels)
    predicted, classes = classification.predicted_labels(logits), classification.class_count(logits)
    rows = (labels, predicted, labels[labels == predicted])
    return [part.bincount(minlength=classes).cpu().double() for part in rows]


def sensitivity(logits: Tensor, labels: Tensor) -> float:
    """The share of positives that are found."""
    positives, _, found = _class_counts(logits, labels)
    return _over_classes(found / positives)


def specificity(logits: Tensor, labels: Tensor) -> float:
    """The share of negatives that are not taken for positives."""
    positives, alarms, found = _class_counts(logits, labels)
    return _over_classes(1 - (alarms - found) / (positives.sum() - positives))


def precision(logits: Tensor, labels: Tensor) -> float:
    """The share of alarms that are right. A class that occurs and is never predicted has 0."""
    positives, alarms, found = _class_counts(logits, labels)
    return _over_classes(found / alarms.where(alarms > 0, positives))


def f1(logits: Tensor, labels: Tensor) -> float:
    """The harmonic mean of precision and sensitivity."""
    positives, alarms, found = _class_counts(logits, labels)
    return _over_classes(2 * found / (positives + alarms))


def roc_auc(logits: Tensor, labels: Tensor) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    logits, labels = _rows(logits.cpu().double(), labels.cpu())
    if logits.shape[1] == 1:
        return _area(logits[:, 0], labels == 1)
    areas = [_area(scores, labels == label) for label, scores in enumerate(_log_odds(logits).T)]
    return _over_classes(torch.tensor(areas, dtype=torch.float64))


def _log_odds(logits: Tensor) -> Tensor:
    """Of each class against the rest. They rank as probabilities do, but never round to a tie."""
    if logits.shape[1] == 2:
        return logits - logits.flip(1)
    odds = logits.log_softmax(1)
    odds -= odds.exp().neg_().log1p_()  # accurate up to a half, which only the top class can pass
    top, index = logits.max(1, keepdim=True)
    rest = logits.scatter(1, index, -torch.inf).logsumexp(1, keepdim=True)
    return odds.scatter_(1, index, top - rest)


def _area(scores: Tensor, is_positive: Tensor) -> float:
    if scores.isnan().any():
        return torch.nan
    positives, negatives = scores[is_positive], scores[~is_positive].sort()[0]
    below, not_above = (torch.searchsorted(negatives, positives, right=r) for r in (False, True))
    return float((below + not_above).double().mean() / (2 * len(negatives)))


def _errors(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The errors and the targets, in float64 and with a column for each output."""
    targets = classification.shaped(targets, outputs.shape).cpu().double().reshape(len(outputs), -1)
    return outputs.cpu().double().reshape(targets.shape) - targets, targets


def mae(outputs: Tensor, targets: Tensor) -> float:
    """The mean absolute error."""
    return float(_errors(outputs, targets)[0].abs().mean())


def r2(outputs: Tensor, targets: Tensor) -> float:
    """The share of the targets' variance that is explained, averaged over the outputs that vary."""
    errors, targets = _errors(outputs, targets)
    varies = (targets != targets[0]).any(0)
    return float((1 - errors.square().mean(0) / targets.var(0, correction=0))[varies].mean())


def _by_name(*metrics: Metric) -> dict[str, Metric]:
    return {metric.__name__: metric for metric in metrics}


IN_DETAIL = _by_name(sensitivity, specificity, roc_auc, confusion_matrix)  # `evaluate`'s default
OF_CLASSIFIERS = IN_DETAIL | _by_name(precision, f1)
OF_REGRESSION = _by_name(mae, r2)
BY_NAME = OF_CLASSIFIERS | OF_REGRESSION
