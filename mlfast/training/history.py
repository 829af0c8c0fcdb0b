"""The record of a training run."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlfast import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(dict[str, list[float]]):
    """Each metric's value in every epoch, such as `history["val_loss"]`.

    Attributes
    ----------
    best_epoch : int or None
        The index of the epoch whose weights were restored, by early stopping or after divergence.
    """

    best_epoch: int | None = None

    @property
    def epochs(self) -> int:
        """How many epochs were finished."""
        return max(map(len, self.values()), default=0)

    def record(self, metrics: Mapping[str, float]) -> None:
        """Append one epoch. A metric that a resumed run did not have before is NaN until now."""
        earlier = self.epochs
        for name, value in metrics.items():
            self.setdefault(name, [math.nan] * earlier).append(value)

    def plot(self) -> "Figure":
        """Plot the learning curves."""
        return plots.learning_curves(self)
