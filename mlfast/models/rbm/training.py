"""An RBM's steps, for the epoch loop."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.models.rbm.chains import Chains
from mlfast.ops.rbm.ascent import Ascent
from mlfast.training.data import Batches, TensorBatches

_DEFAULT_LR = {"bernoulli": 0.05, "potts": 0.05, "gaussian": 0.005}  # Gaussian units are unbounded
_MEASURED_EVERY = 16  # batches: measuring costs as much as a step


def learning_rates(
    lr: float | Callable[[int], float] | None, epochs: int, units: str
) -> list[float]:
    """Each epoch's learning rate."""
    rates = (
        list(map(lr, range(epochs)))
        if callable(lr)
        else [_DEFAULT_LR[units] if lr is None else lr] * epochs
    )
    for rate in rates:
        if not 0 <= rate < math.inf:
            raise ValueError(f"lr must be finite and not negative, got {rate}")
    return rates


def with_weights(batches: Batches, sample_weight: Any, like: Tensor) -> TensorBatches:
    """Add a column of weights whose mean is 1."""
    if not isinstance(batches, TensorBatches):
        raise TypeError("sample_weight needs the data in an array or a tensor")
    (data,), weights = batches.columns, as_tensor("sample_weight", sample_weight).to(like)
    if weights.shape != data.shape[:1]:
        raise ValueError(
            f"sample_weight must have shape ({len(data)},), got {tuple(weights.shape)}"
        )
    if not (weights.min() >= 0 and 0 < weights.mean() < math.inf):
        raise ValueError("sample_weight must be finite, not negative and not all 0")
    return dataclasses.replace(batches, columns=[data, weights / weights.mean()])


@dataclasses.dataclass
class Run:
    """One call of `fit`."""

    ascent: Ascent
    chains: Chains
    rates: list[float]
    check: Callable[[Tensor], Tensor]  # returns valid visible states, or raises
    is_checked: bool  # whether all training rows have been through `check` already
    epoch: int = 0
    updates: int = 0

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.updates = epoch, 0

    def measure(self, rows: Tensor) -> dict[str, Tensor]:
        visible = self.check(rows.flatten(1))
        if not self.ascent.parameters[0].sum().isfinite():  # samples would still look fine
            raise FloatingPointError(
                "the weights are no longer finite: lower lr, or scale the data"
            )
        return {"reconstruction_error": F.mse_loss(self.ascent.run_chains(visible, 1)[0], visible)}

    def step(self, rows: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
        visible = (
            rows.flatten(1).to(self.ascent.parameters[0].dtype)
            if self.is_checked
            else self.check(rows.flatten(1))
        )
        negative = self.chains.advance(visible)
        self.ascent.step(
            visible, weights, negative, self.rates[self.epoch], self.chains.follows_rows
        )
        self.updates += 1
        return self.measure(rows) if self.updates % _MEASURED_EVERY == 1 else {}
