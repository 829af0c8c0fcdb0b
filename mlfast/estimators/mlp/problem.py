"""One fit's data and objective, and the steps that lower it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse, special
from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.kernels.cpu.mlp import recipe as terms
from mlfast.kernels.cpu.mlp.recipe import Batches, Recipe, Rule, table_of
from mlfast.ops import mlp
from mlfast.training.columns import row_major

_MOST_DENSE_VALUES = 1 << 23  # of sparse rows at once


def tensor_of(x: Any) -> Tensor:
    """A checked array or sparse matrix, as a tensor of its own kind."""
    if not sparse.issparse(x):
        return as_tensor("X", x)
    x = x.tocoo()
    places = torch.from_numpy(np.stack((x.row, x.col))).long()
    return torch.sparse_coo_tensor(places, as_tensor("X", x.data), x.shape, check_invariants=False)


@dataclass(frozen=True)
class Problem:
    """The arrays have one dtype. A batch's objective is its weighted mean loss, and the penalty.

    That is `alpha / 2 * Σ weight²`, over the sum of the batch's row weights.
    """

    x: Any  # an array or a CSR matrix
    y: np.ndarray  # as in `Batches`
    weights: np.ndarray
    activation: int
    loss: int
    alpha: float

    def reported(self, losses: np.ndarray, rows: Any) -> np.ndarray:
        """The weighted losses of `rows`, with scikit-learn's constants."""
        if self.loss == terms.POISSON:
            y = self.y[rows]
            return losses + self.weights[rows] * (special.xlogy(y, y) - y).sum(1)
        return losses / self.y.shape[1] if self.loss == terms.SQUARED else losses


class Descent:
    """Takes steps on a `Problem`. `load` and `store` are those of its stepper."""

    def __init__(
        self,
        problem: Problem,
        state: Sequence[Sequence[Tensor]],
        method: int,
        batch_size: int,
        keeps_sparse: bool = False,
    ) -> None:
        x, self.problem = problem.x, problem
        values = batch_size * x.shape[1]
        self._is_sparse = sparse.issparse(x)
        stays_sparse = self._is_sparse and (keeps_sparse or values > _MOST_DENSE_VALUES)
        recipe = Recipe(problem.activation, problem.loss, method)
        self._stepper = mlp.stepper(state, recipe, batch_size, "X is sparse" * stays_sparse or None)
        self.load, self.store = self._stepper.load, self._stepper.store
        self.steps_at_once = 1 + mlp.WORK_AT_ONCE // (batch_size * sum(map(torch.numel, state[0])))
        self._densifies = self._is_sparse and not isinstance(self._stepper, mlp.PlainStepper)
        if self._is_sparse:
            most_steps = _MOST_DENSE_VALUES // values if self._densifies else 1
            self.steps_at_once = max(1, min(self.steps_at_once, most_steps))
        self._x = None if self._is_sparse else row_major(tensor_of(x))
        self._y, self._weights = as_tensor("y", problem.y), as_tensor("weights", problem.weights)

    def run(self, rows: np.ndarray, sizes: np.ndarray, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's weighted loss, and each step's `Σ weight²`."""
        rules, outcomes, start = table_of(rule, len(sizes)), [], 0
        for first in range(0, len(sizes), self.steps_at_once):
            steps = slice(first, first + self.steps_at_once)
            part = rows[start : (start := start + int(sizes[steps].sum()))]
            outcomes.append(self._stepper.run(self._batches(part, sizes[steps]), rules[steps]))
        losses = np.concatenate([outcome.losses.numpy() for outcome in outcomes], dtype=np.float64)
        return losses, np.concatenate([outcome.squares.numpy() for outcome in outcomes])

    def _batches(self, rows: np.ndarray, sizes: np.ndarray) -> Batches:
        index, counts = torch.from_numpy(rows), torch.from_numpy(sizes)
        if not self._is_sparse:
            return Batches(self._x, self._y, self._weights, index, counts)
        x = self.problem.x[rows]
        x = tensor_of(x.toarray() if self._densifies else x)
        in_order = torch.arange(len(rows), device="cpu")
        return Batches(x, self._y[index], self._weights[index], in_order, counts)
