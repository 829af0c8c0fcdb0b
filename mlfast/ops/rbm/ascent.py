"""Gradient ascent on an RBM's likelihood, from data and from chains."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.philox import WORD
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp
from mlfast.ops.product import linear, product
from mlfast.ops.rbm.gibbs import gibbs
from mlfast.ops.rbm.units import Units

_CENTRE_RATE = 0.01  # how fast the centres follow the data's means
_BETWEEN_SIGNALS = 1 << 33  # rows times weights times passes over them: a fraction of a second


def _plan_steps(*arguments: Any) -> Plan:
    from mlfast.kernels.cpu.rbm.gibbs import Settings
    from mlfast.kernels.cpu.rbm.training import train
    from mlfast.kernels.cpu.recording import Recording

    def flat(*arguments: Any) -> tuple[Any, ...]:
        *tensors, parameters, velocities, size, steps, kind, n_states = arguments
        return Settings(steps, kind, n_states), size, *tensors, *parameters, *velocities

    recording = Recording(train, *flat(*arguments))

    def run(*arguments: Any) -> None:
        recording(*flat(*arguments))

    return run


_rbm_steps = KernelOp(
    "_rbm_steps",
    "(Tensor data, Tensor rows, Tensor weights, Tensor sizes, Tensor seeds, Tensor rule, "
    "Tensor(a!)? chains, Tensor(b!)[] parameters, Tensor(c!)[] velocities, int size, int steps, "
    "str units, int n_states) -> ()",
    cpu=_plan_steps,
    fake=lambda *_: None,
)


@planned
def _has_kernel(data: Tensor, parameters: tuple[Tensor, ...], is_plain: bool) -> Plan:
    obstacle = None if is_plain else "centred or shared gradients have no kernel"
    backend = choose_kernel("RBM update", data, *parameters, obstacle=obstacle)
    return lambda *_: backend is not None


@dataclass
class Ascent:
    """Updates parameters in place, as `torch.optim.SGD` would, but the biases do not decay."""

    parameters: tuple[Tensor, Tensor, Tensor]  # which must not require gradients
    units: Units
    momentum: float = 0.0
    weight_decay: float = 0.0
    centered: bool = False
    generator: torch.Generator | None = None
    velocities: list[Tensor] = field(init=False)
    centres: list[Tensor] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        if not 0 <= self.momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, got {self.momentum}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(
                f"weight_decay must be finite and not negative, got {self.weight_decay}"
            )
        self.velocities = list(map(torch.zeros_like, self.parameters if self.momentum else ()))

    def run_chains(
        self, start: Tensor, steps: int, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`gibbs` at the present parameters."""
        if not self.parameters[0].sum().isfinite():
            raise FloatingPointError(
                "the weights are no longer finite: lower lr, or scale the data"
            )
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

    def rows_at_once(self, batch_size: int, chains: Tensor | None, steps: int) -> int:
        """How many rows `run` should get, so that Ctrl-C is soon heard."""
        count = batch_size if chains is None else len(chains)
        step_cost = (self.parameters[0].numel() + 10_000) * (16 + batch_size + count * (1 + steps))
        return batch_size * (1 + _BETWEEN_SIGNALS // step_cost)

    def run(
        self,
        data: Tensor,
        weights: Tensor | None,
        rows: Tensor,
        sizes: list[int],
        chains: Tensor | None,
        steps: int,
        lr: float,
        combine: Callable[[list[Tensor]], None] | None = None,
    ) -> None:
        """Take a step for each batch: the next `sizes[i]` of `rows`, which index `data`.

        Before each, `chains` advance in place by `steps`, which may be 0. If they are None, a chain
        starts from each row instead. `weights` has one for each row of `data`, and a mean of 1.
        `combine` turns this process's sums into those of all.
        """
        if int(rows.min()) < 0 or int(rows.max()) >= len(data):
            raise IndexError(f"the sampler must give rows from 0 to {len(data) - 1}")
        weights = data.new_ones(len(rows)) if weights is None else weights[rows]
        if not _has_kernel(data, self.parameters, not (self.centered or combine)):
            for index, its_weights in zip(rows.split(sizes), weights.split(sizes), strict=True):
                self._step(data[index], its_weights, chains, steps, lr, combine or (lambda _: None))
            return
        seeds = rows.new_zeros(len(sizes), 2)
        if steps:  # the keys that one `gibbs` for each batch would draw
            seeds.random_(WORD + 1, generator=self.generator)
        rule = data.new_tensor([lr, self.momentum, self.weight_decay])
        state = chains, self.parameters, self.velocities
        _rbm_steps(
            data,
            rows,
            weights,
            rows.new_tensor(sizes),
            seeds,
            rule,
            *state,
            max(sizes),
            steps,
            *self.units,
            "numba",
        )

    def _step(
        self,
        data: Tensor,
        weights: Tensor,
        chains: Tensor | None,
        steps: int,
        lr: float,
        combine: Callable[[list[Tensor]], None],
    ) -> None:
        # Each phase is a mean over its own rows, and the rows' weights scale both.
        if chains is None:
            chains, chain_rates = self.run_chains(data, steps)[0], weights / len(data)
        else:
            chain_rates = (weights.mean() / len(chains)).expand(len(chains))
            if steps:
                chains.copy_(self.run_chains(chains, steps)[0])
        weight, _, hidden_bias = self.parameters
        visible, rates = torch.cat((data, chains)), torch.cat((weights / len(data), -chain_rates))
        hidden = linear(visible, weight.T, hidden_bias).sigmoid_()
        slopes = [product(visible.T, hidden * rates[:, None]), rates @ visible, rates @ hidden]
        means = [data.mean(0), hidden[: len(data)].mean(0)] if self.centered else []
        combine(slopes + means)
        if self.centered:
            self._centre(slopes, means)
        slopes[0].sub_(weight, alpha=self.weight_decay)
        for velocity, slope in zip(self.velocities, slopes, strict=False):
            velocity.mul_(self.momentum).add_(slope)
        for parameter, change in zip(self.parameters, self.velocities or slopes, strict=True):
            parameter.add_(change, alpha=lr)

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
