"""Turns arrays, tensors, Datasets and DataLoaders into batches on the model's device."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)
from torch.utils.data.dataloader import default_collate

from mlfast.training import fingerprints
from mlfast.training.columns import Columns
from mlfast.training.datasets import whole_columns
from mlfast.training.processes import ALONE, Processes
from mlfast.training.sampling import EvenBatches, SampledBatches, Sampling


class Batch(NamedTuple):
    """This process's rows of one batch."""

    columns: Sequence[Tensor]
    share: float  # of the whole batch; 0 if another process counts these rows
    weights: Tensor | None = None


@dataclass(frozen=True)
class InMemory:
    """Data that stays on the device, and is batched by index."""

    columns: Sequence[Tensor]
    sampling: Sampling
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.sampling)

    is_stream = False

    @property
    def batch_size(self) -> int:
        """The usual number of rows in a batch."""
        return self.sampling.batch_size

    @property
    def order(self) -> str:
        """How the rows are chosen."""
        return _order(self.sampling)

    def batches(self, processes: Processes = ALONE, epoch: int = 0) -> Iterator[Batch]:
        """Go through the data once."""
        rows, sizes = processes.agree(self.sampling.draw())
        # Even rows in order are copied, as a model may change its input in place.
        for batch in rows.to(self.columns[0].device).split(sizes):
            index, share = processes.part(batch)
            columns = [column.index_select(0, index) for column in self.columns]
            yield Batch(columns, share, _weights_of(self, index))

    def fingerprint(self) -> Any:
        """What tells this data from other data."""
        sampler = getattr(self.sampling, "batch_sampler", None)
        sizes = self.sampling.batch_size, len(self)
        values = fingerprints.of_tensors([*self.columns, *_listed_weights(self)])
        return sizes, values, fingerprints.of_selection(sampler)


@dataclass(frozen=True)
class OnDemand:
    """A DataLoader's batches, which are checked and moved to the device one by one."""

    loader: DataLoader[Any]
    columns: Columns
    sampling: Sampling | None  # in place of the loader's own
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.loader if self.sampling is None else self.sampling)

    @property
    def is_stream(self) -> bool:
        """Whether its rows can only be read in turn."""
        return isinstance(self.loader.dataset, IterableDataset)

    @property
    def batch_size(self) -> int:
        """The usual number of rows in a batch, or 1 if that is not known."""
        return getattr(self.sampling or self.loader.batch_sampler, "batch_size", None) or 1

    @property
    def order(self) -> str:
        """How the rows are chosen."""
        return _order(self.sampling or self.loader)

    def batches(self, processes: Processes = ALONE, epoch: int = 0) -> Iterator[Batch]:
        """Go through the data once."""
        is_own_part = isinstance(sampler := _sampler(self.loader), DistributedSampler)
        if is_own_part:
            sampler.set_epoch(epoch)
        elif processes.count > 1 and (self.is_stream or not _has_stock_sampler(self.loader)):
            raise ValueError(
                "several processes cannot share a stream or a custom sampler, which may be each "
                "one's own part: pass arrays, a Dataset, or a DataLoader with a DistributedSampler"
            )
        sharing = ALONE if is_own_part else processes
        if self.sampling is None and self.weights is None and sharing.count == 1:
            batches = (Batch(self._checked(batch), 1.0) for batch in self.loader)
        else:
            batches = self._planned(sharing)
        for batch in batches:
            yield batch._replace(share=1 / processes.count) if is_own_part else batch

    def read(self, **changes: Any) -> Iterator[Sequence[Tensor]]:
        """The batches of a loader like this one, but for its sampling and for `changes`."""
        kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator")
        settings = {name: getattr(self.loader, name) for name in (*kept, "multiprocessing_context")}
        return map(self._checked, DataLoader(self.loader.dataset, **settings | changes))

    def _checked(self, batch: Any) -> Sequence[Tensor]:
        if isinstance(batch, list) and self.loader.collate_fn is default_collate:
            # Collating turns rows that are lists into a list of columns.
            batch = [self._joined(part) if _are_tensors(part) else part for part in batch]
        elif isinstance(batch, dict) and self.loader.collate_fn is default_collate:
            batch = {k: torch.stack(v, 1) if _are_tensors(v) else v for k, v in batch.items()}
        return self.columns.read(batch)

    def _joined(self, collated: list[Tensor]) -> Any:
        return tuple(collated) if self.columns.are_inputs(collated) else torch.stack(collated, 1)

    def _planned(self, processes: Processes) -> Generator[Batch, None, None]:
        loader = self.loader
        sampling = SampledBatches(loader.batch_sampler) if self.sampling is None else self.sampling
        parts = deque[tuple[Tensor, float]]()

        def batches() -> Iterator[list[int]]:  # lazy, so that it shuffles when a sampler would
            rows, sizes = processes.agree(sampling.draw())
            for batch in rows.split(sizes):
                parts.append(processes.part(batch))
                yield parts[-1][0].tolist()

        for columns in self.read(batch_sampler=batches()):
            index, share = parts.popleft()
            yield Batch(columns, share, _weights_of(self, index))

    def fingerprint(self) -> Any:
        """What tells this data from other data, without reading it."""
        dataset: Any = self.loader.dataset
        if self.is_stream:
            return None
        subset = dataset if isinstance(dataset, Subset) else None
        return (
            len(self),
            len(dataset),
            *map(fingerprints.of_selection, (subset, self.loader.batch_sampler)),
            *(fingerprints.of_tensors([weights]) for weights in _listed_weights(self)),
        )


type Data = InMemory | OnDemand


def _weights_of(data: Data, rows: Tensor) -> Tensor | None:
    return None if data.weights is None else data.weights[rows]


def _listed_weights(data: Data) -> list[Tensor]:
    return [] if data.weights is None else [data.weights]


def _are_tensors(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and all(isinstance(p, Tensor) for p in part)


def _sampler(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", getattr(loader, "sampler", None))


def _order(owner: Any) -> str:
    """The name of the sampler of a loader or a `Sampling`, or of one that does the same."""
    if isinstance(owner, EvenBatches):
        return (RandomSampler if owner.shuffle else SequentialSampler).__name__
    sampler = _sampler(owner)
    return "list" if isinstance(sampler, Sequence) else type(sampler).__name__


def _has_stock_sampler(loader: DataLoader[Any]) -> bool:
    """Whether it is a list of rows, or one of torch's that know nothing of processes."""
    sampler = _sampler(loader)
    is_stock = isinstance(sampler, Sequence) or type(sampler).__module__ == BatchSampler.__module__
    return is_stock and type(loader.batch_sampler) is BatchSampler


def _only_indexes(loader: DataLoader[Any]) -> bool:
    return (
        type(loader) is DataLoader
        and loader.collate_fn is default_collate
        and _has_stock_sampler(loader)
    )


def open_data(data: Any, columns: Columns, batch_size: int, shuffle: bool) -> Data:
    """Check `data`, as far as it is in memory. A DataLoader keeps its own batches and order."""

    def evenly(count: int) -> EvenBatches:
        return EvenBatches(torch.arange(count, device="cpu"), min(batch_size, count), shuffle)

    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size)
    if isinstance(data, DataLoader):
        if _only_indexes(data) and (tensors := whole_columns(data.dataset)) is not None:
            return InMemory(columns.read(tensors), SampledBatches(data.batch_sampler))
        return OnDemand(data, columns, None)
    if isinstance(data, Dataset):
        if (count := len(data)) == 0:  # type: ignore[arg-type]
            raise ValueError("data must have at least one row, got an empty Dataset")
        if (tensors := whole_columns(data)) is None:
            return OnDemand(DataLoader(data), columns, evenly(count))
        data = tuple(tensors)
    elif not columns.are_columns(data):
        data = (data,)  # a list or a tuple of rows, not of columns
    tensors = columns.read(data)
    return InMemory(tensors, evenly(len(tensors[0])))


def hold_out(data: Data, choose: Callable[[int], Sequence[Tensor]]) -> tuple[Data, Data]:
    """Split into data for training and for validation. `choose` divides the rows' positions."""
    if not isinstance(data.sampling, EvenBatches):
        raise ValueError("cannot hold out part of a DataLoader or a stream: pass validation data")
    if (count := len(data.sampling.rows)) < 2:
        raise ValueError(f"holding rows out for validation needs at least 2, got {count}")
    kept, held = choose(count)
    return (
        replace(data, sampling=replace(data.sampling, rows=kept)),
        replace(data, sampling=replace(data.sampling, rows=held, shuffle=False)),
    )
