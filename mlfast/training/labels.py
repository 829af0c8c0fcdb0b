"""Class labels that are text or categories, and the numbers that stand for them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mlfast.training.randomness import Randomness
from mlfast.training.splits import dataset_targets

_ROWS_AT_ONCE = 64


def _categories(y: Any) -> list[Any] | None:
    dtype = (
        y.dtypes.iloc[0] if hasattr(y, "columns") and y.shape[1] == 1 else getattr(y, "dtype", 0)
    )
    return dtype.categories.tolist() if hasattr(dtype, "categories") else None


def are_names(y: Any, classifies: bool = True) -> bool:
    """Whether `y` is text or categories.

    Categories that are numbers stay numbers, unless a classifier has others than 0, 1, 2 and so on.
    """
    if isinstance(y, Tensor):
        return False
    if (categories := _categories(y)) is not None:
        are_numbers = all(isinstance(category, (int, float)) for category in categories)
        return not are_numbers or (classifies and set(categories) != set(range(len(categories))))
    values = np.asarray(y)
    if values.dtype.hasobject:
        return any(isinstance(value, (str, bytes)) for value in values.flat)
    return values.dtype.kind in "SUT"


def _listed(y: Any) -> list[Any]:
    values = np.asarray(y, dtype=object)
    if values.size != len(values):
        raise ValueError(f"y must have one label in each row, got shape {values.shape}")
    return values.ravel().tolist()


def _classes_in(y: Any) -> list[Any]:
    if (categories := _categories(y)) is not None:
        return categories
    found = {label for label in _listed(y) if isinstance(label, (str, bytes))}
    return sorted(label.item() if isinstance(label, np.generic) else label for label in found)


def _all_targets(data: Any, targets_in: Callable[[Any], Any]) -> Iterator[Any]:
    """A Dataset that does not list its labels is read once, for them alone."""
    if not isinstance(data, (Dataset, DataLoader)):
        yield targets_in(data)
        return
    loader = data if isinstance(data, DataLoader) else DataLoader(data)
    if isinstance(loader.dataset, IterableDataset):
        raise ValueError("a stream cannot be searched for its labels: list them in model.classes_")
    if (listed := dataset_targets(loader.dataset)) is not None and are_names(listed):
        yield listed
        return
    batch_size = None if loader.batch_sampler is None else _ROWS_AT_ONCE
    kept = "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context"
    settings = {name: getattr(loader, name) for name in kept}
    with Randomness().kept():
        yield from map(targets_in, DataLoader(loader.dataset, batch_size, **settings))


def find_classes(data: Any, targets_in: Callable[[Any], Any], known: list[Any] | None) -> list[Any]:
    """The classes of the training data. Those that the model has stand, if they cover it."""
    if known is not None and isinstance(getattr(data, "dataset", data), IterableDataset):
        return known
    parts = [_classes_in(y) for y in _all_targets(data, targets_in)]
    found = parts[0] if len(parts) == 1 else sorted(set().union(*parts))
    return known if known is not None and set(found) <= set(known) else found


def encode(y: Any, classes: list[Any]) -> Tensor:
    """Each label's position in `classes`."""
    labels, positions = _listed(y), {label: index for index, label in enumerate(classes)}
    codes = np.fromiter((positions.get(label, -1) for label in labels), np.int64, len(labels))
    if (codes < 0).any():
        row = int(codes.argmin())
        raise ValueError(
            f"y must be one of the classes of training, {classes}, got {labels[row]!r} in row {row}"
        )
    return torch.from_numpy(codes)


def decode(codes: Tensor, classes: list[Any]) -> np.ndarray:
    """The inverse of `encode`."""
    return np.asarray(classes).take(codes.cpu().numpy(), mode="clip")  # one class has no rival
