"""An RBM's partition function and pseudo-likelihood, in float64."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast import ops
from mlfast.ops.product import linear
from mlfast.ops.rbm.gibbs import draw_seed, sample
from mlfast.ops.rbm.units import Units, softplus

MOST_STATES = 1 << 25  # that are summed over exactly
_CHUNK_VALUES = 1 << 20


class Parameters(NamedTuple):
    """An RBM, in float64."""

    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    units: Units

    def log_unnormalized(self, visible: Tensor) -> Tensor:
        return -ops.free_energy(visible, *self[:3], units=self.units.kind)

    def state_counts(self) -> tuple[float, int]:
        """How many states the visible layer has, and how many the hidden one."""
        (n_visible, n_hidden), (kind, n_states) = self.weight.shape, self.units
        return math.inf if kind == "gaussian" else max(n_states, 2) ** (
            n_visible // n_states
        ), 2**n_hidden


class LogPartition(NamedTuple):
    """ln Z, and its standard error, which is 0 if it is exact."""

    value: float
    error: float


def _all_digits(base: int, places: int, like: Tensor) -> Iterator[Tensor]:
    """Every row of `places` digits, a chunk at a time."""
    powers, size = (
        base ** torch.arange(places, device=like.device),
        1 + _CHUNK_VALUES // sum(like.shape),
    )
    for start in range(0, base**places, size):
        yield (
            torch.arange(start, min(start + size, base**places), device=like.device)[:, None]
            // powers
            % base
        )


def exact_log_partition(rbm: Parameters) -> LogPartition:
    """Sum over the layer with fewer states."""
    (weight, visible_bias, hidden_bias, units), (visible_states, hidden_states) = (
        rbm,
        rbm.state_counts(),
    )
    if hidden_states <= visible_states:
        states = (digits.double() for digits in _all_digits(2, len(hidden_bias), weight))
        terms = (h @ hidden_bias + units.log_partition(visible_bias, h @ weight.T) for h in states)
    elif units.kind == "potts":
        labels = _all_digits(units.n_states, len(visible_bias) // units.n_states, weight)
        terms = (
            rbm.log_unnormalized(torch.nn.functional.one_hot(x, units.n_states).flatten(1))
            for x in labels
        )
    else:
        terms = (rbm.log_unnormalized(v) for v in _all_digits(2, len(visible_bias), weight))
    return LogPartition(float(torch.stack([term.logsumexp(0) for term in terms]).logsumexp(0)), 0.0)


def annealed_log_partition(
    rbm: Parameters,
    base_bias: Tensor,
    runs: int,
    temperatures: int,
    generator: torch.Generator | None,
) -> LogPartition:
    """Annealed importance sampling from independent visible units with `base_bias`."""
    weight, visible_bias, hidden_bias, units = rbm
    n_states = units.n_states if units.kind == "potts" else None
    visible = sample(units, base_bias.expand(runs, -1), 1.0, draw_seed(weight, generator), 1)
    log_weights = weight.new_zeros(runs)

    def log_unnormalized(beta: float) -> Tensor:
        return softplus(beta * fields).sum(1) - units.bias_energy(
            visible, base_bias.lerp(visible_bias, beta)
        )

    # The schedule slows towards 1, where the model's modes separate.
    betas = (1 - torch.linspace(1, 0, temperatures + 1, dtype=torch.float64) ** 2).tolist()
    for before, beta in itertools.pairwise(betas):
        fields = linear(visible, weight.T, hidden_bias)
        log_weights += log_unnormalized(beta) - log_unnormalized(before)
        tempered = beta * weight, base_bias.lerp(visible_bias, beta), beta * hidden_bias
        visible, _ = ops.gibbs(
            visible, *tempered, units=units.kind, n_states=n_states, generator=generator
        )

    base = units.log_partition(base_bias, torch.zeros_like(base_bias)) + len(
        hidden_bias
    ) * math.log(2)
    log_mean = log_weights.logsumexp(0) - math.log(runs)
    return LogPartition(
        float(base + log_mean), float((log_weights - log_mean).exp().std()) / math.sqrt(runs)
    )


def pseudo_likelihood(rbm: Parameters, visible: Tensor) -> Tensor:
    """Σ ln p(one unit or Potts group | all the others), for each row of `visible`."""
    weight, visible_bias, hidden_bias, units = rbm
    if units.kind == "bernoulli":  # a Potts group of two, whose first state has no weights
        visible = torch.stack((1 - visible, visible), -1).flatten(1)
        weight, visible_bias = (
            torch.stack((torch.zeros_like(p), p), 1).flatten(0, 1) for p in (weight, visible_bias)
        )
        units = Units("potts", 2)
    choices, results = weight.unflatten(0, (-1, units.n_states)), []
    for rows in visible.split(1 + _CHUNK_VALUES // weight.numel()):
        own = torch.einsum("rgs,gsh->rgh", units.groups(rows), choices)
        others = (own.sum(1, keepdim=True) + hidden_bias) - own
        logits = softplus(others[:, :, None] + choices).sum(3) + units.groups(visible_bias)
        results.append((logits.log_softmax(2) * units.groups(rows)).sum((1, 2)))
    return torch.cat(results)
