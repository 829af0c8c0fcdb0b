"""Results for each row, in the order of the rows and in no more memory than they take."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from mlfast.training.data import Data, InMemory
from mlfast.training.randomness import Randomness
from mlfast.training.sampling import EvenBatches

_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def check_order(data: Any) -> None:
    """Refuse a DataLoader whose results could not be matched to its rows."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return
    batches: Any = data.sampler if data.batch_sampler is None else data.batch_sampler
    sampler = getattr(batches, "sampler", batches)
    shuffles = isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", False) is True
    if shuffles or _varies(batches if type(batches) is not BatchSampler else sampler):
        raise ValueError(
            "the DataLoader shuffles, so its predictions could not be matched to its rows: pass "
            "its dataset, or a loader with shuffle=False"
        )
    if type(batches) is BatchSampler and batches.drop_last and len(sampler) % batches.batch_size:
        raise ValueError(
            "the DataLoader drops its last rows, which would get no prediction: pass its dataset, "
            "or a loader with drop_last=False"
        )


def _varies(sampler: Iterable[Any]) -> bool:
    """Whether two passes differ. An iterator has only one, which must be left for the loader."""

    def rows() -> list[Any]:
        return [item.tolist() if hasattr(item, "tolist") else item for item in sampler]

    with Randomness().kept():
        return not hasattr(sampler, "__next__") and rows() != rows()


def expected_rows(data: Data) -> int:
    """How many rows a pass should give, or 0 if nothing tells."""
    if isinstance(data.sampling, EvenBatches):
        return len(data.sampling.rows)
    batches = (data.sampling if isinstance(data, InMemory) else data.loader).batch_sampler
    sampler = getattr(batches, "sampler", None)
    return len(sampler) if hasattr(sampler, "__len__") and not data.is_stream else 0  # type: ignore[arg-type]


def joined(parts: Iterable[Tensor], rows: int) -> Tensor:
    """`torch.cat`, which holds the parts and the whole at once only if they are not `rows` long."""
    whole, filled, rest = None, 0, list[Tensor]()
    for part in parts:
        whole = part.new_empty(rows, *part.shape[1:]) if whole is None else whole
        if rest or whole[filled : filled + len(part)].shape != part.shape:
            rest.append(part)
        else:
            whole[filled : (filled := filled + len(part))] = part
    if whole is None:
        raise ValueError("data must have at least one batch, got none")
    return torch.cat([whole[:filled], *rest]) if rest or filled < rows else whole
