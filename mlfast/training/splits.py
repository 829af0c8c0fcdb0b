"""Seeded, stratified splits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from mlfast.training.calling import TARGET_NAMES


def split_rows(count: int, shares: Sequence[float], strata: Any, seed: int) -> list[Tensor]:
    """Divide `range(count)` into one sorted part per share, after a first part for the rest.

    Each stratum is divided in those shares, to within a row or two.
    """
    sizes = [max(1, round(share * count)) if share else 0 for share in shares]
    if sum(sizes) >= count:
        raise ValueError(f"{count} row(s) are too few to split off shares of {list(shares)}")
    random = np.random.RandomState(seed)  # whose stream NumPy never changes
    rows = random.permutation(count)
    if strata is not None:
        _, first, stratum, counts = np.unique(strata[rows], True, True, True)
        rank = stratum.argsort(kind="stable").argsort() - (counts.cumsum() - counts)[stratum]
        # Each stratum spreads evenly from a random start, so any run of the order is a fair sample.
        place = (rank + random.rand(count)[first][stratum]) / counts[stratum]
        rows = rows[place.argsort(kind="stable")]
    return [part.sort()[0] for part in torch.from_numpy(rows).split([count - sum(sizes), *sizes])]


def class_labels(targets: Any) -> np.ndarray | None:
    """`targets` as a vector, if they are one class for each row: integers, booleans or text."""
    if isinstance(targets, Tensor):
        targets = targets.detach().cpu().to(torch.float64 if targets.is_floating_point() else None)
    if targets is None or (labels := np.asarray(targets)).size != len(labels):
        return None
    if labels.dtype.kind == "f":  # whole numbers are labels that went through a table of floats
        return labels.ravel() if (labels == labels.round()).all() else None
    return labels.ravel().astype(str) if labels.dtype.hasobject else labels.ravel()


def dataset_targets(dataset: Any) -> Any:
    """A Dataset's targets, if it lists them."""
    if isinstance(dataset, Subset):
        labels = class_labels(dataset_targets(dataset.dataset))
        return None if labels is None else labels[np.asarray(dataset.indices)]
    if isinstance(dataset, TensorDataset):
        return dataset.tensors[-1]
    targets = getattr(dataset, "targets", None)
    return targets if targets is not None and len(targets) == len(dataset) else None


def _lengths(column: Any) -> list[int]:
    if isinstance(column, Mapping):
        return [length for part in column.values() for length in _lengths(part)]
    return [len(column)]


def _take(column: Any, rows: Tensor) -> Any:
    if isinstance(column, Mapping):
        return {key: _take(part, rows) for key, part in column.items()}
    if isinstance(column, (list, tuple)):
        return [column[row] for row in rows.tolist()]
    return getattr(column, "iloc", column)[rows.numpy()]


def split(
    data: Any, *, validation: float = 0.1, test: float = 0.1, seed: int = 0, stratify: bool = True
) -> tuple[Any, Any, Any]:
    """Divide rows at random into (train, validation, test), each of the form that came in.

    Parameters
    ----------
    data : (x, y), (x1, x2, ..., y), dict or Dataset
        The parts are arrays, tensors, DataFrames, Series, lists, or dicts of those.
    validation, test : float
        Shares of the rows. A share of 0 gives None.
    seed : int
        One seed always gives one split.
    stratify : bool
        Keep each class's share the same in all parts. Classes are read from y or from a Dataset's
        `targets`, if those hold one label for each row.

    Examples
    --------
    >>> train, validation, test = split((torch.rand(100, 4), torch.arange(100) % 2), test=0.2)
    >>> [part[1].bincount().tolist() for part in (train, validation, test)]
    [[35, 35], [5, 5], [10, 10]]
    """
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise ValueError(
            f"validation and test must be shares that sum to less than 1, got {validation}, {test}"
        )
    if isinstance(data, Dataset):
        count, targets = len(data), dataset_targets(data)  # type: ignore[arg-type]
    elif isinstance(data, Mapping) or (isinstance(data, (tuple, list)) and len(data) > 1):
        parts = data if isinstance(data, Mapping) else dict(enumerate(data))
        count, *others = _lengths(parts)
        if others := [length for length in others if length != count]:
            raise ValueError(f"x and y must have equal lengths, got {count} and {others[0]}")
        keys = TARGET_NAMES if isinstance(data, Mapping) else [len(data) - 1]
        targets = next((parts[key] for key in keys if key in parts), None)
    else:
        raise TypeError(f"data must be (x, y), a dict or a Dataset, got {type(data).__name__}")

    def part(rows: Tensor) -> Any:
        if isinstance(data, Dataset):
            return Subset(data, rows.tolist())
        if isinstance(data, Mapping):
            return _take(data, rows)
        return tuple(_take(column, rows) for column in data)

    sets = split_rows(count, (validation, test), class_labels(targets) if stratify else None, seed)
    train, validating, testing = (part(rows) if len(rows) else None for rows in sets)
    return train, validating, testing
