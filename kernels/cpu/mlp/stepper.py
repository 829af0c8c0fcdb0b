"""Holds a network in the kernel's layout, from one run of steps to the next."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.mlp.layout import UPDATED_UNITS, make_network, pairs, widest_strip
from mlfast.kernels.cpu.mlp.recipe import Batches, Outcome, Recipe
from mlfast.kernels.cpu.mlp.steps import take_steps
from mlfast.kernels.cpu.threads import team_size


class Stepper:
    """Trains a copy of `state`, on batches of up to `most_rows`.

    `state` is the layers' weights and biases in turn, and then such a list for each moment.
    """

    def __init__(self, state: Sequence[Sequence[Tensor]], recipe: Recipe, most_rows: int) -> None:
        weights, clips = state[0][::2], recipe.clip_norm < math.inf
        self._recipe, self._network = recipe, make_network(weights, most_rows, clips)
        self._pairs = [list(pairs(self._network, *group)) for group in enumerate(state)]
        self._gradient = Scratch(
            weights[0].dtype, (UPDATED_UNITS, widest_strip(self._network)), skew=0
        )
        self._members = team_size(4 * (most_rows + 8) * self._network.state.shape[1])
        self.load()

    def load(self) -> None:
        """Take up the present values of `state`."""
        for group in self._pairs:
            for own, packed in group:
                packed.copy_(own)

    def store(self) -> None:
        """Write the results of the steps to `state`."""
        for group in self._pairs:
            for own, packed in group:
                own.copy_(packed)

    def run(self, batches: Batches, rules: Tensor, seed: tuple[int, int] = (0, 0)) -> Outcome:
        """Take a step for each batch and row of `rules`. Rows and labels must be in range."""
        losses, hits = batches.x.new_empty(2, len(batches.rows))
        outcome = Outcome(losses, hits, torch.zeros(len(rules), dtype=torch.float64, device="cpu"))
        take_steps(
            self._members,
            self._network,
            self._recipe,
            batches,
            rules,
            seed,
            outcome,
            self._gradient,
        )
        return outcome
