"""Turns arrays, tensors, Datasets and DataLoaders into batches on the model's device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from mlfast.arrays import as_tensor, check_finite

Batch: TypeAlias = Sequence[Tensor]

_HELD_OUT = 0.1


def place(values: Tensor, model: nn.Module) -> Tensor:
    """Move `values` to the model's device and, if they are floats, to its dtype."""
    like = next((p for p in model.parameters() if p.is_floating_point()), values)
    return values.to(like.device, like.dtype if values.is_floating_point() else None)


@dataclass
class TensorBatches:
    """In-memory data, kept on the device and batched by index."""

    columns: Batch
    batch_size: int
    shuffle: bool
    rows: Tensor | None = None  # the rows to use, if not all

    def __len__(self) -> int:
        return len(self._sizes())

    def _sizes(self) -> list[int]:
        whole, rest = divmod(
            len(self.columns[0] if self.rows is None else self.rows), self.batch_size
        )
        sizes = [self.batch_size] * whole + [rest] * (rest > 0)
        if self.shuffle and whole and rest == 1:  # BatchNorm cannot train on one row
            sizes[-2:] = [self.batch_size + 1]
        return sizes

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows
        if self.shuffle:
            order = torch.randperm(sum(self._sizes()))
            rows = order if rows is None else rows[order]
        if rows is None:
            yield from zip(*(column.split(self._sizes()) for column in self.columns), strict=True)
        else:
            for index in rows.to(self.columns[0].device).split(self._sizes()):
                yield [column.index_select(0, index) for column in self.columns]


@dataclass
class LoaderBatches:
    """A DataLoader's batches, moved to the device one by one."""

    loader: DataLoader[Any]
    names: Sequence[str]
    model: nn.Module

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            columns = _leading_columns(batch, self.names)
            yield [place(column, self.model) for column in columns]


Batches: TypeAlias = TensorBatches | LoaderBatches


def _leading_columns(batch: Any, names: Sequence[str]) -> Sequence[Any]:
    columns = batch if isinstance(batch, (tuple, list)) else (batch,)
    if len(columns) != len(names) and not (len(names) == 1 and columns):  # labels may go unused
        raise ValueError(f"data must be ({', '.join(names)}), got {len(columns)} part(s)")
    return columns[: len(names)]


def _in_memory(data: Any, names: Sequence[str], model: nn.Module) -> list[Tensor]:
    if len(names) == 1 and not isinstance(data, tuple):
        data = (data,)  # a list is then rows, not columns
    columns = [as_tensor(*pair) for pair in zip(names, _leading_columns(data, names), strict=True)]
    lengths = {
        name: len(torch.atleast_1d(column)) for name, column in zip(names, columns, strict=True)
    }
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{' and '.join(names)} must have equal lengths, got {lengths}")
    if columns[0].ndim == 0 or len(columns[0]) == 0:
        raise ValueError(
            f"{names[0]} must have at least one row, got shape {tuple(columns[0].shape)}"
        )
    columns = [place(column, model) for column in columns]
    for name, column in zip(names, columns, strict=True):
        check_finite(name, column)
    return columns


def make_batches(
    data: Any, names: Sequence[str], model: nn.Module, batch_size: int, shuffle: bool
) -> Batches:
    """Batch `data`, whose rows have the parts `names`. A DataLoader keeps its own settings."""
    if type(data) is TensorDataset:
        data = data.tensors
    elif isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size)
    elif isinstance(data, Dataset):
        rows = len(data)  # type: ignore[arg-type]
        if rows == 0:
            raise ValueError("data must have at least one row, got an empty Dataset")
        lone_row = shuffle and rows > batch_size and rows % batch_size == 1
        data = DataLoader(data, batch_size, shuffle, drop_last=lone_row)
    if isinstance(data, DataLoader):
        return LoaderBatches(data, names, model)
    return TensorBatches(_in_memory(data, names, model), batch_size, shuffle)


def hold_out(
    data: Any, names: Sequence[str], model: nn.Module, batch_size: int
) -> tuple[Batches, Batches]:
    """Split `data` at random into batches for training and, with a tenth of it, for validation."""
    if isinstance(data, (DataLoader, IterableDataset)):
        raise ValueError(
            "early stopping cannot hold out part of a DataLoader or a stream: pass validation data"
        )
    batches = make_batches(data, names, model, batch_size, shuffle=True)
    count = len(batches.columns[0] if isinstance(batches, TensorBatches) else data)
    if count < 2:
        raise ValueError(f"early stopping needs at least 2 rows to hold some out, got {count}")
    held, kept = torch.randperm(count).tensor_split([max(1, round(_HELD_OUT * count))])
    if isinstance(batches, TensorBatches):
        return replace(batches, rows=kept), replace(batches, rows=held, shuffle=False)
    return (
        make_batches(Subset(data, kept.tolist()), names, model, batch_size, shuffle=True),
        make_batches(Subset(data, held.tolist()), names, model, batch_size, shuffle=False),
    )
