"""An RBM's exact partition function and pseudo-likelihood, in float64."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast import ops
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

    def log_unnormalized_hidden(self, hidden: Tensor) -> Tensor:
        inputs = hidden @ self.weight.T
        return hidden @ self.hidden_bias + self.units.log_partition(self.visible_bias, inputs)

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
        terms = (rbm.log_unnormalized_hidden(h) for h in states)
    elif units.kind == "potts":
        labels = _all_digits(units.n_states, len(visible_bias) // units.n_states, weight)
        terms = (
            rbm.log_unnormalized(torch.nn.functional.one_hot(x, units.n_states).flatten(1))
            for x in labels
        )
    else:
        terms = (rbm.log_unnormalized(v) for v in _all_digits(2, len(visible_bias), weight))
    return LogPartition(float(torch.stack([term.logsumexp(0) for term in terms]).logsumexp(0)), 0.0)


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
