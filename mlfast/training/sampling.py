"""Which rows make up each batch of an epoch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


def even_sizes(rows: int, batch_size: int) -> list[int]:
    """Whole batches, and then the rest."""
    whole, rest = divmod(rows, batch_size)
    return [batch_size] * whole + [rest] * (rest > 0)


class Plan(NamedTuple):
    """Batches, as the positions of their rows end to end."""

    rows: Tensor
    sizes: list[int]

    def joined(self, count: int) -> "Plan":
        """With every `count` batches as one."""
        if count == 1:
            return self
        starts = range(0, len(self.sizes), count)
        return Plan(self.rows, [sum(self.sizes[start : start + count]) for start in starts])

    def stretches(self, most_rows: int) -> Iterator["Plan"]:
        """Cut into runs of whole batches, each of about `most_rows` rows or fewer."""
        batches, start = max(1, most_rows // max(self.sizes, default=1)), 0
        for first in range(0, len(self.sizes), batches):
            sizes = self.sizes[first : first + batches]
            yield Plan(self.rows[start : (start := start + sum(sizes))], sizes)


@dataclass(frozen=True)
class EvenBatches:
    """Batches of one size, but for the last."""

    rows: Tensor
    batch_size: int
    shuffle: bool

    def __len__(self) -> int:
        return len(self._sizes())

    def _sizes(self) -> list[int]:
        sizes = even_sizes(len(self.rows), self.batch_size)
        if (
            self.shuffle and len(sizes) > 1 and sizes[-1] == 1 < self.batch_size
        ):  # BatchNorm cannot train on one row
            sizes[-2:] = [self.batch_size + 1]
        return sizes

    def draw(self) -> Plan:
        """Plan one epoch."""
        if self.shuffle and len(self.rows) > self.batch_size:
            return Plan(self.rows[torch.randperm(len(self.rows), device="cpu")], self._sizes())
        return Plan(self.rows, self._sizes())


@dataclass(frozen=True)
class SampledBatches:
    """The batches of a DataLoader's `batch_sampler`."""

    batch_sampler: Any

    def __len__(self) -> int:
        return len(self.batch_sampler)

    @property
    def batch_size(self) -> int:
        """The usual size."""
        return self.batch_sampler.batch_size

    def draw(self) -> Plan:
        """Plan one epoch."""
        batches = list(self.batch_sampler)
        rows = list(itertools.chain.from_iterable(batches))
        return Plan(torch.tensor(rows, dtype=torch.int64, device="cpu"), list(map(len, batches)))


type Sampling = EvenBatches | SampledBatches
