"""The epoch loop, and the `Trainer` that runs any module through it."""

from mlfast.training.callbacks import Step
from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.history import History
from mlfast.training.selection import select
from mlfast.training.splits import split
from mlfast.training.trainer import Trainer

__all__ = ["EarlyStopping", "History", "Step", "Trainer", "select", "split"]
