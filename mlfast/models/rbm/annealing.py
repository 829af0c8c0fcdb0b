"""Annealing between an RBM and a mixture of distributions whose units are independent.

At inverse temperature β, a start k and a state x = (v, h) have the unnormalised probability
shareₖ qₖ(x)^(1 - β) p*(x)^β. These sum to 1 at β = 0, and to Z at β = 1. A run draws its start
anew at each step, so a mode is counted once however many starts lead to it.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.gibbs_noise import DRAW, NOISE_LEVELS
from mlfast.kernels.sizes import round_up
from mlfast.models.rbm.likelihood import Parameters
from mlfast.ops.product import linear
from mlfast.ops.rbm.units import BERNOULLI, Units

# Hidden units that a step samples by `collapsed_sweep`. Gaussian visible units echo them more
# strongly, and take no logarithms to sum out.
_COLLAPSED = {"bernoulli": 1, "potts": 1, "gaussian": 6}


class Starts(NamedTuple):
    """Distributions of independent units. Each is a row of fields for either layer."""

    visible: Tensor
    hidden: Tensor


class Runs(NamedTuple):
    """Where runs ended, and their importance weights, each of which is an estimate of Z."""

    visible: Tensor
    hidden: Tensor
    log_weights: Tensor


class _State(NamedTuple):
    visible: Tensor
    hidden: Tensor
    fields: Tensor  # of the RBM's visible units


def draw(units: Units, fields: Tensor, generator: torch.Generator) -> Tensor:
    """Sample units whose fields differ from row to row, which `ops.gibbs` does not offer."""
    levels = fields.new_empty(len(fields), round_up(fields.shape[1], DRAW), dtype=torch.int32)
    return units.sample(fields, 1.0, levels.random_(NOISE_LEVELS, generator=generator))


def collapsed_sweep(
    units: Units,
    hidden: Tensor,
    weight: Tensor,
    hidden_bias: Tensor,
    visible_fields: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Sample these hidden units in turn with the visible layer summed out. Returns their changes.

    Block Gibbs sampling never flips a unit with large weights, as the visible layer echoes it.
    `visible_fields` follow in place, and `hidden_bias` may have a row for each chain.
    """
    zero, changes = weight.new_zeros(()), 1 - 2 * hidden
    log_mass = units.log_partition(zero, visible_fields)
    for change, weights, bias in zip(changes.T, weight.T, hidden_bias.unbind(-1), strict=True):
        flipped = units.log_partition(zero, visible_fields.addr(change, weights))
        flips = (change * bias + flipped - log_mass).sigmoid().bernoulli(generator=generator)
        visible_fields.addr_(change.mul_(flips), weights)
        log_mass = log_mass.lerp(flipped, flips)
    return changes


class Path:
    """The distributions between `rbm` and the mixture of `starts` that has `counts` runs each."""

    def __init__(
        self,
        rbm: Parameters,
        starts: Starts,
        counts: Tensor,
        temperatures: int,
        generator: torch.Generator,
    ) -> None:
        self.rbm, self.generator, self.counts = rbm, generator, counts[counts > 0]
        self.starts = Starts(*(fields[counts > 0] for fields in starts))
        self.log_shares = (self.counts.double() / counts.sum()).log()
        zero = rbm.weight.new_zeros(())
        self.log_normalizers = rbm.units.log_partition(
            zero, self.starts.visible
        ) + BERNOULLI.log_partition(zero, self.starts.hidden)
        # The schedule slows towards 1, where the model's modes separate and the starts merge.
        remaining = torch.linspace(1, 0, temperatures + 1, dtype=torch.float64, device="cpu")
        self.betas = (1 - remaining**2).tolist()

    def forward(self) -> Runs:
        """Anneal from the starts to the RBM. The runs come in the order of their starts."""
        visible, hidden = (
            draw(units, fields.repeat_interleave(self.counts, 0), self.generator)
            for units, fields in zip((self.rbm.units, BERNOULLI), self.starts, strict=True)
        )
        return self._anneal(visible, hidden, direction=1)

    def backward(self, visible: Tensor, hidden: Tensor) -> Tensor:
        """Anneal from samples of the RBM to the starts. Returns each path's forward log-weight."""
        return -self._anneal(visible, hidden, direction=-1).log_weights

    def are_alone(self) -> Tensor:
        """Whether each start has most of the density at its own means. Two alike have half each."""
        means = self.rbm.units.means(self.starts.visible), self.starts.hidden.sigmoid()
        return self._log_q(*means).softmax(1).diagonal() > 2 / 3

    def _log_q(self, visible: Tensor, hidden: Tensor) -> Tensor:
        """Each state's log-density under each start."""
        sums = visible @ self.starts.visible.T + hidden @ self.starts.hidden.T
        return sums - self.log_normalizers

    def _anneal(self, visible: Tensor, hidden: Tensor, direction: int) -> Runs:
        weight, visible_bias, hidden_bias, units = self.rbm
        state = _State(visible, hidden, linear(hidden, weight, visible_bias))
        log_weights = weight.new_zeros(len(visible))
        # Both densities leave out the -½‖v‖² of Gaussian units, which is the same at every β.
        constant = -units.bias_energy(torch.zeros_like(visible_bias), visible_bias)
        for before, beta in itertools.pairwise(self.betas[::direction]):
            log_p = (state.visible * state.fields).sum(1) + state.hidden @ hidden_bias + constant
            log_q = self._log_q(state.visible, state.hidden)
            old, new = (self.log_shares + (1 - b) * log_q for b in (before, beta))
            log_weights += (beta - before) * log_p + new.logsumexp(1) - old.logsumexp(1)

            start = new.softmax(1).multinomial(1, generator=self.generator)[:, 0]
            for move in (self._move_visible, self._move_hidden)[::direction]:
                state = move(state, start, beta)
        return Runs(state.visible, state.hidden, log_weights)

    def _move_visible(self, state: _State, start: Tensor, beta: float) -> _State:
        """Sample a few hidden units with the visible layer summed out, and then that layer."""
        (weight, _, hidden_bias, units), generator = self.rbm, self.generator
        order = torch.randperm(len(hidden_bias), generator=generator, device=weight.device)
        some = order[: _COLLAPSED[units.kind]]
        fields, weight = self.starts.visible[start].lerp_(state.fields, beta), weight[:, some]
        bias = self.starts.hidden[:, some][start].lerp_(hidden_bias[some], beta)
        changes = collapsed_sweep(
            units, state.hidden[:, some], beta * weight, bias, fields, generator
        )
        hidden = state.hidden.index_add(1, some, changes)
        return _State(
            draw(units, fields, generator), hidden, state.fields.addmm_(changes, weight.T)
        )

    def _move_hidden(self, state: _State, start: Tensor, beta: float) -> _State:
        weight, visible_bias, hidden_bias, _ = self.rbm
        fields = linear(state.visible, weight.T, hidden_bias)
        tempered = self.starts.hidden[start].lerp_(fields, beta)
        hidden = draw(BERNOULLI, tempered, self.generator)
        return _State(state.visible, hidden, linear(hidden, weight, visible_bias))
