"""When to stop training."""

import math
from dataclasses import dataclass

from mlfast.ops.checks import check_count
from mlfast.training.history import History

_MODES = {"loss": "min", "reconstruction_error": "min", "accuracy": "max"}


@dataclass(frozen=True)
class EarlyStopping:
    """Stop when a metric no longer improves. The best epoch's weights are always restored.

    It holds no state, so one instance serves any number of runs.

    Parameters
    ----------
    patience : int
        Stop after this many epochs in a row without improvement.
    monitor : str
        A key of `History`.
    min_delta : float
        Smaller changes do not count as improvement.
    mode : {"min", "max"}, optional
        Which way is better. Needed for metrics that mlfast does not know.
    """

    patience: int = 5
    monitor: str = "val_loss"
    min_delta: float = 0.0
    mode: str | None = None

    def __post_init__(self) -> None:
        check_count("patience", self.patience, 1)
        if not self.min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, got {self.min_delta}")
        if self._mode not in ("min", "max"):
            raise ValueError(
                f"mode must be 'min' or 'max' to monitor {self.monitor!r}, got {self.mode!r}"
            )

    @property
    def _mode(self) -> str | None:
        return self.mode or _MODES.get(self.monitor.removeprefix("val_"))

    @property
    def needs_validation(self) -> bool:
        """Whether the metric is measured on validation data."""
        return self.monitor.startswith("val_")

    def _scores(self, history: History) -> list[float]:
        """The monitored values, such that lower is better and NaN is worst."""
        if self.monitor not in history:
            raise ValueError(f"monitor must be one of {', '.join(history)}, got {self.monitor!r}")
        sign = 1 if self._mode == "min" else -1
        return [math.inf if math.isnan(value) else sign * value for value in history[self.monitor]]

    def best_epoch(self, history: History) -> int | None:
        """The index of the first epoch with the best value, if any has a finite one."""
        scores = self._scores(history)
        return scores.index(min(scores)) if min(scores) < math.inf else None

    def should_stop(self, history: History) -> bool:
        """Whether the last `patience` epochs brought no improvement."""
        to_beat, waited = math.inf, 0
        for score in self._scores(history):
            to_beat, waited = (
                (score, 0) if score < to_beat - self.min_delta else (to_beat, waited + 1)
            )
        return waited >= self.patience
