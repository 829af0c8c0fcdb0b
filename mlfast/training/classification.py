"""What logits mean. One logit is a binary classifier's; more are one per class, along axis 1."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _is_binary(logits: Tensor) -> bool:
    return logits.ndim <= 1 or logits.shape[1] == 1


def class_count(logits: Tensor) -> int:
    """How many classes these logits tell apart."""
    return 2 if _is_binary(logits) else logits.shape[1]


def are_labels(targets: Tensor) -> bool:
    """Whether `targets` are class labels: integers or booleans."""
    return not (targets.is_floating_point() or targets.is_complex())


def label_shape(logits: Tensor) -> tuple[int, ...]:
    """The shape of the labels for these logits."""
    return (*logits.shape[:1], *logits.shape[2:])


def check_labels(labels: Tensor, logits: Tensor, ignored: int | None = None) -> None:
    """Require labels that name one of the classes of `logits`, or are `ignored`."""
    if not are_labels(labels):
        raise ValueError(
            f"y must be integer labels for the default loss, got {labels.dtype}: "
            "convert them, or name a loss such as loss='mse'"
        )
    classes = class_count(logits)
    labels = labels.long() if ignored is None else labels.long().where(labels.long() != ignored, 0)
    lowest, highest = map(int, labels.aminmax())
    if lowest < 0 or highest >= classes:
        raise ValueError(f"y must be labels from 0 to {classes - 1}, got {lowest} to {highest}")


def fit_labels(logits: Any, targets: Tensor) -> bool:
    """Whether these are several logits and one label for each row."""
    is_table = isinstance(logits, Tensor) and logits.ndim == 2 and not _is_binary(logits)
    return is_table and are_labels(targets) and targets.numel() == len(targets)


def check_class_count(classes: Sequence[Any], logits: Tensor) -> None:
    """Require a logit for each of `classes`."""
    if len(classes) > class_count(logits):
        raise ValueError(
            f"y has {len(classes)} classes, but the model's outputs tell only "
            f"{class_count(logits)} apart"
        )


def shaped(targets: Tensor, shape: Sequence[int]) -> Tensor:
    """`targets` in `shape`, from which theirs may differ only by axes of length 1."""
    if targets.shape == shape:
        return targets
    if targets.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(
            f"y must have shape {tuple(shape)} to match the outputs, got {tuple(targets.shape)}"
        )
    return targets.reshape(shape)


def cross_entropy(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """The mean negative log-likelihood of `labels`, which are int64."""
    labels = shaped(labels, label_shape(logits))
    if _is_binary(logits):
        return F.binary_cross_entropy_with_logits(
            logits, labels.reshape(logits.shape).to(logits.dtype), reduction=reduction
        )
    return F.cross_entropy(logits, labels, reduction=reduction)


def predicted_labels(logits: Tensor) -> Tensor:
    """The most likely class."""
    if _is_binary(logits):
        return (logits > 0).long().reshape(label_shape(logits))
    is_array = type(logits) is Tensor and logits.is_cpu and logits.dtype.itemsize >= 4
    if is_array and logits.ndim == 2:
        return torch.from_numpy(logits.numpy(force=True).argmax(1))  # which is vectorised
    return logits.max(1).indices  # `argmax` takes up to four times as long


def probabilities(logits: Tensor) -> Tensor:
    """Each class's probability, along axis 1."""
    if _is_binary(logits):
        positive = logits.reshape(label_shape(logits))
        return torch.stack((-positive, positive), 1).sigmoid()
    return logits.softmax(1)
