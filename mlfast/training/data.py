"""Turns arrays, tensors, Datasets and DataLoaders into batches on the model's device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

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

from mlfast.arrays import as_tensor, check_finite
from mlfast.training import fingerprints
from mlfast.training.datasets import whole_columns
from mlfast.training.processes import ALONE, Processes
from mlfast.training.sampling import EvenBatches, SampledBatches, Sampling


class Columns(NamedTuple):
    """The parts of a row."""

    names: tuple[str, ...]
    prepare: Callable[..., Sequence[Tensor]]  # converts some rows' columns for the model, or raises

    def read(self, data: Any) -> Sequence[Tensor]:
        """Return the checked columns of `data`: a sequence of them, or the only one."""
        parts = data if isinstance(data, (tuple, list)) else (data,)
        if len(parts) != len(self.names) and not (len(self.names) == 1 and parts):  # unused labels
            raise ValueError(f"data must be ({', '.join(self.names)}), got {len(parts)} part(s)")
        columns = dict(zip(self.names, map(as_tensor, self.names, parts), strict=True))
        for name, column in columns.items():
            if column.ndim == 0 or len(column) == 0:
                raise ValueError(
                    f"{name} must have at least one row, got shape {tuple(column.shape)}"
                )
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"{' and '.join(lengths)} must have equal lengths, got {lengths}")
        return self.prepare(*columns.values())


def place(name: str, values: Tensor, like: Tensor) -> Tensor:
    """Move `values` to the device of `like` and, if they are floats, to its dtype."""
    values = values.to(like.device, like.dtype if values.is_floating_point() else None)
    check_finite(name, values)
    return row_major(values)


def row_major(values: Tensor) -> Tensor:
    """Copy `values` if they lie column by column, as a DataFrame's do: rows would gather slowly."""
    return values.contiguous() if 0 < values.stride(0) < max(values.stride()) else values


class Batch(NamedTuple):
    """This process's rows of one batch."""

    columns: Sequence[Tensor]
    share: float  # of the whole batch; 0 if another process counts these rows


@dataclass(frozen=True)
class InMemory:
    """Data that stays on the device, and is batched by index."""

    columns: Sequence[Tensor]
    sampling: Sampling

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
            yield Batch([column.index_select(0, index) for column in self.columns], share)

    def fingerprint(self) -> Any:
        """What tells this data from other data."""
        sampler = getattr(self.sampling, "batch_sampler", None)
        sizes = self.sampling.batch_size, len(self)
        return sizes, fingerprints.of_tensors(self.columns), fingerprints.of_selection(sampler)


@dataclass(frozen=True)
class OnDemand:
    """A DataLoader's batches, which are checked and moved to the device one by one."""

    loader: DataLoader[Any]
    columns: Columns
    sampling: Sampling | None  # in place of the loader's own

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
        if isinstance(sampler := _sampler(self.loader), DistributedSampler):
            sampler.set_epoch(epoch)
        elif self.sampling is not None or processes.count > 1:
            yield from self._planned(processes)
            return
        for batch in self.loader:
            yield Batch(self._checked(batch), 1 / processes.count)

    def read(self, **changes: Any) -> Iterator[Sequence[Tensor]]:
        """The batches of a loader like this one, but for its sampling and for `changes`."""
        kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator")
        settings = {name: getattr(self.loader, name) for name in (*kept, "multiprocessing_context")}
        return map(self._checked, DataLoader(self.loader.dataset, **settings | changes))

    def _checked(self, batch: Any) -> Sequence[Tensor]:
        if isinstance(batch, list) and self.loader.collate_fn is default_collate:
            # Collating turns rows that are lists into a list of columns.
            batch = [torch.stack(part, 1) if _are_tensors(part) else part for part in batch]
        return self.columns.read(batch)

    def _planned(self, processes: Processes) -> Iterator[Batch]:
        loader = self.loader
        if self.is_stream or not _has_stock_sampler(loader):
            raise ValueError(
                "several processes cannot share a stream or a custom sampler, which may be each "
                "one's own part: pass arrays, a Dataset, or a DataLoader with a DistributedSampler"
            )
        sampling = SampledBatches(loader.batch_sampler) if self.sampling is None else self.sampling
        shares = deque[float]()

        def batches() -> Iterator[list[int]]:  # lazy, so that it shuffles when a sampler would
            rows, sizes = processes.agree(sampling.draw())
            for batch in rows.split(sizes):
                part, share = processes.part(batch)
                shares.append(share)
                yield part.tolist()

        for columns in self.read(batch_sampler=batches()):
            yield Batch(columns, shares.popleft())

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
        )


Data: TypeAlias = InMemory | OnDemand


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


def _starts_with_an_array(data: Any) -> bool:
    return isinstance(data, tuple) and len(data) in (1, 2) and getattr(data[0], "ndim", 0) > 0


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
    elif len(columns.names) == 1 and not _starts_with_an_array(data):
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
