"""An RBM's `Learner`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.models.rbm.chains import Chains
from mlfast.ops.rbm.ascent import Ascent
from mlfast.training.data import Data, InMemory
from mlfast.training.learner import Learner, Tally
from mlfast.training.processes import Processes
from mlfast.training.sampling import Plan

_DEFAULT_LR = {"bernoulli": 0.05, "potts": 0.05, "gaussian": 0.005}  # Gaussian units are unbounded
_MEASURED_EVERY = 32  # batches: measuring costs about as much as a step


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
    return list(map(float, rates))


class ContrastiveDivergence(Learner):
    """Each process has chains and random numbers of its own, and all share the gradient."""

    objective = "reconstruction_error"

    def __init__(
        self,
        model: nn.Module,
        ascent: Ascent,
        chains: Chains,
        rates: list[float],
        processes: Processes,
    ) -> None:
        self.model, self.processes = model, processes
        self.ascent, self.chains, self.rates = ascent, chains, rates
        seed = int(torch.randint(2**31, (), device="cpu")) + processes.rank
        self.generator = ascent.generator = torch.Generator(ascent.parameters[0].device)
        self.generator.manual_seed(seed)

    def train(self, data: Data, epoch: int, tally: Tally) -> Iterator[int]:
        self._follow_the_model()
        if isinstance(data, InMemory) and self.processes.count == 1 and self.chains.method != "pt":
            return self._by_stretches(data, self.rates[epoch], tally)
        return self._by_batches(data, epoch, tally)

    def measure(self, data: Data) -> dict[str, float]:
        self._follow_the_model()
        tally = Tally()
        for (visible,), share, _ in data.batches(self.processes):
            if share:
                self._add_error(visible, tally)
        return tally.means(self.processes)

    def settings(self) -> dict[str, Any]:
        ascent, chains = self.ascent, self.chains
        return {
            "lr": self.rates[0],
            "update rule": (*ascent.units, ascent.momentum, ascent.weight_decay, ascent.centered),
            "kind of chain": (chains.method, chains.steps, chains.count, chains.temperatures),
        }

    def plan(self, epochs: int, batches: int) -> dict[str, Any]:
        return {"schedule": dict(enumerate(self.rates))}

    def state_dict(self) -> dict[str, Any]:
        return {
            "velocities": self.ascent.velocities,
            "centres": self.ascent.centres,
            "own": (self.chains.states, self.generator.get_state()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        (states, random), device = state["own"], self.generator.device
        self.ascent.velocities = [velocity.to(device) for velocity in state["velocities"]]
        self.ascent.centres = [centre.to(device) for centre in state["centres"]]
        self.chains.states = None if states is None else states.to(device)
        self.generator.set_state(random)

    def _follow_the_model(self) -> None:
        """A callback may have given a parameter new memory."""
        model: Any = self.model
        self.ascent.parameters = (
            model.weight.detach(),
            model.visible_bias.detach(),
            model.hidden_bias.detach(),
        )

    def _by_stretches(self, data: InMemory, lr: float, tally: Tally) -> Iterator[int]:
        (visible,), weights = data.columns, data.weights
        chains, (rows, sizes) = self.chains, data.sampling.draw()
        plan = Plan(rows.to(visible.device), sizes)
        chains.start(visible, plan.rows)
        most_rows = self.ascent.rows_at_once(data.sampling.batch_size, chains.states, chains.steps)
        for rows, sizes in plan.stretches(most_rows):
            self._add_error(visible[rows[: max(sizes[0], len(rows) // _MEASURED_EVERY)]], tally)
            self.ascent.run(visible, weights, rows, sizes, chains.states, chains.steps, lr)
            yield len(sizes)

    def _by_batches(self, data: Data, epoch: int, tally: Tally) -> Iterator[int]:
        chains, processes = self.chains, self.processes
        for index, ((visible,), share, weights) in enumerate(data.batches(processes, epoch)):
            if index % _MEASURED_EVERY == 0 and share:
                self._add_error(visible, tally)
            rows = torch.arange(len(visible), device=visible.device)
            chains.start(visible, rows)
            is_tempered = chains.method == "pt"
            self.ascent.run(
                visible,
                weights,
                rows,
                [len(rows)],
                chains.temper(self.ascent) if is_tempered else chains.states,
                0 if is_tempered else chains.steps,
                self.rates[epoch],
                functools.partial(processes.add_up, share=share) if processes.count > 1 else None,
            )
            yield 1

    def _add_error(self, visible: Tensor, tally: Tally) -> None:
        error = F.mse_loss(self.ascent.run_chains(visible, 1)[0], visible)
        tally.add(self.objective, float(error) * len(visible), len(visible))
