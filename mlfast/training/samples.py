"""A few rows of some data, which are the same whenever the data is."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from mlfast.arrays import as_tensor
from mlfast.training import fingerprints
from mlfast.training.data import Data, InMemory, OnDemand
from mlfast.training.randomness import Randomness

_ROWS, _ROWS_AT_ONCE = 64, 16


class Sample(NamedTuple):
    """What could be learnt of some data. Nothing, if reading it failed: training will say why."""

    batch: Sequence[Tensor] = ()  # with zeros for a column that differs from reading to reading
    fingerprint: Any = None


def take(data: Data) -> Sample:
    """Read the rows with the global generators fixed, and twice, as a Dataset may have its own."""
    if isinstance(data, InMemory):  # whose own fingerprint covers every value
        rows = _chosen_batches(len(data.columns[0]), data.batch_size)[0]
        return Sample([column[rows] for column in data.columns])
    try:
        first, second = (list(zip(*_read(data), strict=True)) for _ in range(2))
        summaries = [
            [list(map(fingerprints.of_values, column)) for column in reading]
            for reading in (first, second)
        ]
        name, *target = data.columns.names
        names = [name, *(f"input {i}" for i in range(1, len(first) - len(target))), *target]
        steady = {
            name: summary
            for name, summary, again in zip(names, *summaries, strict=True)
            if fingerprints.agree(summary, again)
        }
    except Exception:
        return Sample()
    batch = [
        column[0] if name in steady else torch.zeros_like(column[0])
        for name, column in zip(names, first, strict=True)
    ]
    if len(batch) > 1 and (labels := _listed_labels(data.loader.dataset)):
        steady["listed labels"] = labels
    return Sample(batch, steady or None)


def _chosen_batches(count: int, batch_size: int) -> list[list[int]]:
    """At random, as evenly spaced rows could miss a pattern. NumPy never changes this stream."""
    random = np.random.RandomState(0)
    rows = random.permutation(count) if count <= _ROWS else random.randint(count, size=_ROWS)
    size = min(batch_size, _ROWS_AT_ONCE)
    return [rows[start : start + size].tolist() for start in range(0, len(rows), size)]


def _start_worker(users_own: Callable[[int], None] | None, worker: int) -> None:
    if users_own is not None:
        users_own(worker)
    Randomness().seed()


def _read(data: OnDemand) -> list[Sequence[Tensor]]:
    loader = data.loader
    # A Dataset that opens files on first use must not do so in the process that forks its workers.
    settings: dict[str, Any] = {
        "num_workers": min(loader.num_workers, 1),
        "worker_init_fn": functools.partial(_start_worker, loader.worker_init_fn),
        "generator": torch.Generator(),
    }
    if data.is_stream:
        settings["batch_size"] = loader.batch_size and min(loader.batch_size, _ROWS_AT_ONCE)
    else:
        chosen = _chosen_batches(len(loader.dataset), data.batch_size)  # type: ignore[arg-type]
        if loader.batch_sampler is None:  # each item is a batch already
            settings |= {"batch_size": None, "sampler": chosen[0][: _ROWS // _ROWS_AT_ONCE]}
        else:
            settings["batch_sampler"] = chosen
    with Randomness().fixed():
        return list(itertools.islice(data.read(**settings), 1 if data.is_stream else None))


def _listed_labels(dataset: Any) -> list[int]:
    """Checksums of the labels that a Dataset lists, in which one corrected label shows."""
    if isinstance(dataset, Subset):
        return _listed_labels(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [checksum for part in dataset.datasets for checksum in _listed_labels(part)]
    checksums = []
    for name in ("targets", "labels", "y"):
        with contextlib.suppress(AttributeError, TypeError, ValueError, StopIteration):
            labels = getattr(dataset, name)
            if len(labels) == len(dataset) and np.ndim(next(iter(labels))) == 0:
                checksums.append(fingerprints.of_tensors([as_tensor(name, labels).double()]))
    return checksums
