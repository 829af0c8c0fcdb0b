"""What callbacks are given, and what their answers mean."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Step(NamedTuple):
    """One update of the weights.

    Attributes
    ----------
    number : int
        How many the run has made, with this one and with those before it resumed.
    epoch : int
        The index of its epoch.
    loss : float
        Of its rows in this process, before the update.
    """

    number: int
    epoch: int
    loss: float


#: Called after each step. Returning True ends the run.
type StepCallback = Callable[[Step], Any]


class StoppedError(Exception):
    """A callback has ended the run within an epoch."""


def asks_to_stop(result: Any) -> bool:
    """A callback's other results, such as a figure or a count of bytes written, mean nothing."""
    return isinstance(result, (bool, np.bool_, torch.BoolTensor)) and bool(result)


def check_callbacks(name: str, callbacks: Any) -> None:
    """Require a list of functions."""
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"{name} must be a list of functions, got {callbacks!r}")
