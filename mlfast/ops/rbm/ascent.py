"""Gradient ascent on an RBM's likelihood, from data and from chains."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.ops.backends import runs_kernel
from mlfast.ops.rbm.gibbs import draw_seed, gibbs
from mlfast.ops.rbm.units import Units

_CENTRE_RATE = 0.01  # how fast the centres follow the data's means


class Rule(NamedTuple):
    """How a gradient becomes a step: as in `torch.optim.SGD`, but the biases do not decay."""

    momentum: float
    weight_decay: float
    centered: bool


def _rates(like: Tensor, rows: int, weights: Tensor | None, chains: int) -> Tensor:
    """Each phase is a mean over its own rows. Weights, whose overall mean is 1, scale both."""
    if weights is None:
        return torch.cat((like.new_full((rows,), 1 / rows), like.new_full((chains,), -1 / chains)))
    return torch.cat((weights / rows, (-weights.mean() / chains).expand(chains)))


class Ascent:
    """Updates parameters in place. Nothing else may change them while it is in use."""

    def __init__(self, parameters: tuple[Tensor, Tensor, Tensor], units: Units, rule: Rule) -> None:
        self.parameters, self.units, self.rule = parameters, units, rule
        self.velocities = [torch.zeros_like(parameter) for parameter in parameters]
        self.generator: torch.Generator | None = None
        self.centres: list[Tensor] = []

    def run_chains(
        self, start: Tensor, steps: int, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`gibbs` at the present parameters."""
        kind, n_states = self.units
        return gibbs(
            start,
            *self.parameters,
            steps,
            units=kind,
            n_states=n_states if kind == "potts" else None,
            beta=beta,
            generator=self.generator,
        )

    def step(
        self, data: Tensor, weights: Tensor | None, chains: Tensor, lr: float, per_row: bool
    ) -> None:
        """Take one step. With `per_row`, each chain takes the weight of the row it came from."""
        weight, _, hidden_bias = self.parameters
        visible = torch.cat((data, chains))
        rates = self._signed_rates(data, weights, chains, per_row)
        hidden = torch.addmm(hidden_bias, visible, weight).sigmoid_()
        slopes = [visible.T @ (hidden * rates[:, None]), rates @ visible, rates @ hidden]
        if self.rule.centered:
            self._centre(slopes, [data.mean(0), hidden[: len(data)].mean(0)])
        slopes[0].sub_(weight, alpha=self.rule.weight_decay)
        for parameter, velocity, slope in zip(
            self.parameters, self.velocities, slopes, strict=True
        ):
            parameter.add_(velocity.mul_(self.rule.momentum).add_(slope), alpha=lr)

    def _signed_rates(
        self, data: Tensor, weights: Tensor | None, chains: Tensor, per_row: bool
    ) -> Tensor:
        if per_row and weights is not None:
            return torch.cat((weights, -weights)) / len(data)
        return _rates(data, len(data), weights, len(chains))

    def _centre(self, slopes: list[Tensor], means: list[Tensor]) -> None:
        """Turn `slopes` into the gradient for units that are measured from their means."""
        self.centres = [
            old.lerp(new, _CENTRE_RATE)
            for old, new in zip(self.centres or means, means, strict=True)
        ]
        (d_weight, d_visible, d_hidden), (visible, hidden) = slopes, self.centres
        d_weight.addr_(visible, d_hidden, alpha=-1).addr_(d_visible, hidden, alpha=-1)
        d_visible.sub_(d_weight @ hidden)
        d_hidden.sub_(visible @ d_weight)


class _FusedAscent(Ascent):
    """The same on the kernels, whose update leaves the weights packed for the next chains."""

    def __init__(self, parameters: tuple[Tensor, Tensor, Tensor], units: Units, rule: Rule) -> None:
        from mlfast.kernels.cpu.rbm import fields, gibbs, update

        super().__init__(parameters, units, rule)
        self.gibbs, self.update, self.group = gibbs, update.update, fields.GROUP
        torch.autograd.graph.increment_version(parameters)  # autograd cannot see a kernel's writes
        weight, visible_bias, hidden_bias = parameters
        self.packed = (
            *fields.connections(weight.T, fields.padded_bias(visible_bias).clone()),
            *fields.connections(weight, fields.padded_bias(hidden_bias).clone()),
        )
        self.settings, self.lr = weight.new_tensor([0, rule.momentum, rule.weight_decay]), 0.0
        self.model = (
            *parameters,
            *self.packed,
            *map(torch.zeros_like, self.packed[1:]),
            self.settings,
        )
        self.plain_rates = functools.cache(
            lambda rows, chains: self._padded(_rates(weight, rows, None, chains))
        )

    def _padded(self, rates: Tensor) -> Tensor:
        return torch.nn.functional.pad(rates, (0, -len(rates) % self.group))

    def run_chains(
        self, start: Tensor, steps: int, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        outputs = (
            start.new_empty(start.shape),
            start.new_empty(start.shape[0], self.parameters[2].shape[0]),
        )
        self.gibbs.run_chains(
            start,
            None,
            beta,
            draw_seed(start, self.generator),
            self.gibbs.Settings(steps, *self.units),
            *outputs,
            *self.packed,
        )
        return outputs

    def step(
        self, data: Tensor, weights: Tensor | None, chains: Tensor, lr: float, per_row: bool
    ) -> None:
        if lr != self.lr:
            self.settings[0] = self.lr = lr
        if weights is None:
            rates = self.plain_rates(data.shape[0], chains.shape[0])
        else:
            rates = self._padded(self._signed_rates(data, weights, chains, per_row))
        self.update(torch.cat((data, chains)), rates, *self.model)


def start_ascent(parameters: tuple[Tensor, Tensor, Tensor], units: Units, rule: Rule) -> Ascent:
    """Return the fastest `Ascent` for these parameters, which must not require gradients."""
    if not 0 <= rule.momentum < 1:
        raise ValueError(f"momentum must be at least 0 and below 1, got {rule.momentum}")
    if not 0 <= rule.weight_decay < math.inf:
        raise ValueError(f"weight_decay must be finite and not negative, got {rule.weight_decay}")
    obstacle = "centred gradients have no kernel" if rule.centered else None
    is_fused = runs_kernel("RBM update", *parameters, obstacle=obstacle)
    return (_FusedAscent if is_fused else Ascent)(parameters, units, rule)
