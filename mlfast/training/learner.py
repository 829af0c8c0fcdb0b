"""What the epoch loop needs of a way to train a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

from torch import Tensor, nn

from mlfast.training.data import Data
from mlfast.training.processes import Processes


class Tally:
    """Running sums, which give means over rows and not over batches."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}

    def add(self, name: str, total: SupportsFloat, count: SupportsFloat) -> None:
        """Add the sum of `count` values."""
        old_total, old_count = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = old_total + float(total), old_count + float(count)

    def is_finite(self) -> bool:
        """Whether all values so far were."""
        return all(math.isfinite(total) for total, _ in self.sums.values())

    def means(self, processes: Processes) -> dict[str, float]:
        """The means over all processes."""
        overall = Tally()
        for sums in processes.gather(self.sums):
            for name, pair in sums.items():
                overall.add(name, *pair)
        if not overall.sums:
            raise ValueError("data must have at least one batch, got none")
        return {
            name: total / count if count else math.nan
            for name, (total, count) in overall.sums.items()
        }


class Learner(ABC):
    """One run's model, with the rule that changes it and the state of that rule."""

    model: nn.Module
    processes: Processes
    objective: str  # the metric that training lowers

    @abstractmethod
    def train(self, data: Data, epoch: int, tally: Tally) -> Iterator[int]:
        """Make one pass. Every so often, add to `tally` and yield how many batches that was."""

    @abstractmethod
    def measure(self, data: Data) -> dict[str, float]:
        """Return the metrics of `data`, over all processes."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What must be the same in a run that resumes this one."""

    def plan(self, epochs: int, batches: int) -> dict[str, Any]:
        """More `settings`, for what changes in the course of a run of this length."""
        return {}

    def behaviour(self, batch: Sequence[Tensor]) -> dict[str, Any]:
        """Fingerprints of what the learner now does with these rows, of which there may be none."""
        return {}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the model. Only what is under "own" differs by process."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back a `state_dict`."""

    def end_epoch(self, metrics: Mapping[str, float]) -> None:  # noqa: B027
        """React to an epoch's metrics."""
