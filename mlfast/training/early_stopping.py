"""When to stop training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mlfast.ops.checks import check_count

_MODES = dict.fromkeys(("loss", "reconstruction_error", "mae"), "min") | dict.fromkeys(
    ("accuracy", "sensitivity", "specificity", "precision", "f1", "roc_auc", "r2"), "max"
)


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
    def sign(self) -> int:
        """1 if lower values are better, and -1 if higher ones are."""
        return 1 if self._mode == "min" else -1

    @property
    def needs_validation(self) -> bool:
        """Whether the metric is measured on validation data."""
        return self.monitor.startswith("val_")

    def score(self, metrics: Mapping[str, float]) -> float:
        """The monitored value, such that lower is better and NaN is worst."""
        if self.monitor not in metrics:
            raise ValueError(f"monitor must be one of {', '.join(metrics)}, got {self.monitor!r}")
        value = metrics[self.monitor]
        return math.inf if math.isnan(value) else self.sign * value
