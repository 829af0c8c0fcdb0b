"""`RBM`."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlfast import ops
from mlfast.arrays import as_tensor
from mlfast.models.rbm import likelihood
from mlfast.models.rbm.chains import make_chains
from mlfast.models.rbm.estimation import estimate_log_partition
from mlfast.models.rbm.likelihood import LogPartition
from mlfast.models.rbm.training import ContrastiveDivergence, learning_rates
from mlfast.ops.checks import check_count
from mlfast.ops.precision import working_dtype
from mlfast.ops.product import linear
from mlfast.ops.rbm.ascent import Ascent
from mlfast.ops.rbm.gibbs import draw_seed, sample
from mlfast.ops.rbm.units import BERNOULLI, Units, check_units
from mlfast.training import EarlyStopping, History, frames, notes
from mlfast.training.columns import Columns, row_major
from mlfast.training.loop import Callback, Loop
from mlfast.training.processes import ALONE, join

INITIAL_SPREAD = 0.01  # of the weights: small, so that no unit starts saturated


class RBM(nn.Module):
    """A restricted Boltzmann machine with binary hidden units and energy `-v·b - h·c - vᵀWh`.

    Methods take states as arrays or tensors of shape (..., n_visible) or (..., n_hidden).

    Parameters
    ----------
    n_visible, n_hidden : int
    units, n_states
        The kind of visible unit, as in `ops.gibbs`. Standardise data for Gaussian units.

    Attributes
    ----------
    weight : Parameter of shape (n_visible, n_hidden)
    visible_bias, hidden_bias : Parameter

    Examples
    --------
    >>> data = torch.eye(6).repeat(20, 1)
    >>> rbm = RBM(6, 4)
    >>> history = rbm.fit(data, epochs=2, progress=False)
    >>> rbm.transform(data).shape
    torch.Size([120, 4])
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        units: str = "bernoulli",
        n_states: int | None = None,
    ) -> None:
        super().__init__()
        self.n_visible = check_count("n_visible", n_visible, 1)
        self.n_hidden = check_count("n_hidden", n_hidden, 1)
        self._units = check_units(units, n_states, self.n_visible)
        self.units, self.n_states = self._units.kind, n_states
        self.config = {
            "n_visible": self.n_visible,
            "n_hidden": self.n_hidden,
            "units": self.units,
            "n_states": n_states,
        }
        self.weight = nn.Parameter(INITIAL_SPREAD * torch.randn(n_visible, n_hidden))
        self.visible_bias = nn.Parameter(torch.zeros(n_visible))
        self.hidden_bias = nn.Parameter(torch.zeros(n_hidden))

    def extra_repr(self) -> str:
        return f"{self.n_visible}, {self.n_hidden}, units={self.units!r}"

    # Conditionals and samples

    def forward(self, visible: Any) -> Tensor:
        """Return the probability that each hidden unit is on."""
        return self._hidden_fields(self._visible(visible)).sigmoid()

    @torch.no_grad()
    def transform(self, visible: Any) -> Tensor:
        """`forward`, without a gradient."""
        return self(visible)

    @torch.no_grad()
    def reconstruct(self, visible: Any) -> Tensor:
        """Return the visible units' means, given the hidden units' means."""
        return self._units.means(self._visible_fields(self(visible)))

    def sample_hidden(
        self, visible: Any, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden units' probabilities, and a sample of them."""
        return _means_and_sample(BERNOULLI, self._hidden_fields(self._visible(visible)), generator)

    def sample_visible(
        self, hidden: Any, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the visible units' probabilities or means, and a sample of them."""
        return _means_and_sample(self._units, self._visible_fields(self._hidden(hidden)), generator)

    def sample(
        self, n_samples: int, steps: int = 1000, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the visible states of independent chains after `steps` Gibbs steps."""
        start = self._units.means(self.visible_bias).expand(
            check_count("n_samples", n_samples, 0), -1
        )
        return ops.gibbs(
            start,
            *self._tensors(),
            steps,
            units=self.units,
            n_states=self.n_states,
            generator=generator,
        )[0]

    # Energies and likelihoods

    def energy(self, visible: Any, hidden: Any) -> Tensor:
        """Return `-ln p(visible, hidden)`, up to ln Z."""
        return self._units.energy(self._visible(visible), self._hidden(hidden), *self._tensors())

    def free_energy(self, visible: Any) -> Tensor:
        """Return `-ln p(visible)`, up to ln Z."""
        return ops.free_energy(self._visible(visible), *self._tensors(), units=self.units)

    def pseudo_likelihood(self, visible: Any) -> Tensor:
        """Return Σ ln p(a unit or Potts group | all the others), exactly, for discrete units."""
        if self.units == "gaussian":
            raise ValueError("the pseudo-likelihood of Gaussian units has no closed form")
        states = self._visible(visible).detach()
        values = likelihood.pseudo_likelihood(
            self._in_float64(), states.reshape(-1, self.n_visible).double()
        )
        return values.view(states.shape[:-1]).to(states.dtype)

    def log_partition(
        self,
        data: Any = None,
        *,
        runs: int = 100,
        temperatures: int = 14_500,
        generator: torch.Generator | None = None,
    ) -> LogPartition:
        """Return ln Z as `(value, error)`.

        It is exact if a layer has at most 2²⁵ states. Otherwise it comes from `runs` runs of
        annealed importance sampling, which start from broad distributions and from the modes that
        Gibbs chains find. Rows of `data` help to place both. The error is a standard error, widened
        by what annealing back shows the runs to have missed.
        """
        rbm = self._in_float64()
        if min(rbm.state_counts()) <= likelihood.MOST_STATES:
            return likelihood.exact_log_partition(rbm)
        runs = check_count("runs", runs, 2)
        temperatures = check_count("temperatures", temperatures, 1)
        rows = None if data is None else self._visible(data).detach().reshape(-1, self.n_visible)
        rows = rows if rows is not None and len(rows) else None
        return estimate_log_partition(rbm, rows, runs, temperatures, generator)

    def log_likelihood(
        self, visible: Any, log_partition: LogPartition | float | None = None
    ) -> Tensor:
        """Return ln p(visible). ln Z is computed unless it is given."""
        known = self.log_partition(visible) if log_partition is None else log_partition
        return -self.free_energy(visible).detach() - (
            known.value if isinstance(known, LogPartition) else known
        )

    # Training

    def fit(
        self,
        data: Any,
        validation: Any = None,
        *,
        epochs: int = 10,
        batch_size: int = 64,
        lr: float | Callable[[int], float] | None = None,
        method: str = "cd",
        steps: int = 1,
        chains: int | None = None,
        temperatures: int = 10,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        centered: bool = False,
        sample_weight: Any = None,
        early_stopping: EarlyStopping | None = None,
        callbacks: Sequence[Callback] = (),
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = True,
        progress: bool = True,
    ) -> History:
        """Train by stochastic gradient ascent on the likelihood.

        Parameters
        ----------
        data, validation : array, tensor, Dataset or DataLoader
            Rows of `n_visible` values, which may have any shape. Labels are ignored.
        lr : float or callable, optional
            A callable gives the rate for an epoch's index. By default 0.05, or 0.005 for Gaussian
            units.
        method : {"cd", "pcd", "pt"}
            Chains start from each batch, persist, or persist at `temperatures` temperatures.
        steps : int
            Gibbs steps per update.
        chains : int, optional
            How many chains persist. By default `batch_size`.
        momentum, weight_decay : float
            As in `torch.optim.SGD`. The biases do not decay.
        centered : bool
            Take the gradient with units measured from their means, which often learns faster.
        sample_weight : array of shape (rows,), optional
            Only the ratios matter.
        early_stopping, callbacks, checkpoint, distributed, progress
            As in `Trainer`. A checkpoint holds the chains too.

        Returns
        -------
        History
            With `"reconstruction_error"`: the mean squared difference between a row and one
            Gibbs step from it, in training on one row in 32.
        """
        if not all(tensor.requires_grad for tensor in self._tensors()):
            raise ValueError("fit trains all three parameters, so none may be frozen")
        if early_stopping is not None and getattr(early_stopping, "monitor", None) == "val_loss":
            early_stopping = dataclasses.replace(early_stopping, monitor="val_reconstruction_error")
        loop = Loop(epochs, batch_size, early_stopping, callbacks, checkpoint, progress)
        processes = join(self) if distributed else ALONE
        weight, visible_bias, hidden_bias = (tensor.detach() for tensor in self._tensors())
        learner = ContrastiveDivergence(
            self,
            Ascent(
                (weight, visible_bias, hidden_bias), self._units, momentum, weight_decay, centered
            ),
            make_chains(method, steps, chains, batch_size, temperatures, processes.count),
            learning_rates(lr, epochs, self.units),
            processes,
        )
        with notes.kept_if_untrained(self, history := History()):
            frames.learn_columns(self, data)
            sets = frames.by_names(data, self), frames.by_names(validation, self)
            sets = loop.open(Columns(("data",), self._rows), *sets, sample_weight, weight)
            loop.run(learner, *sets, history)
        return history

    def _rows(self, data: Tensor) -> tuple[Tensor]:
        return (row_major(self._visible(data.flatten(1) if data.ndim > 1 else data[:, None])),)

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight, self.visible_bias, self.hidden_bias

    def _in_float64(self) -> likelihood.Parameters:
        weight, visible_bias, hidden_bias = (tensor.detach().double() for tensor in self._tensors())
        return likelihood.Parameters(weight, visible_bias, hidden_bias, self._units)

    def _hidden_fields(self, visible: Tensor) -> Tensor:
        return linear(visible, self.weight.T, self.hidden_bias)

    def _visible_fields(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight, self.visible_bias)

    def _visible(self, values: Any) -> Tensor:
        return self._states("visible", frames.by_names(values, self), self.n_visible, self._units)

    def _hidden(self, values: Any) -> Tensor:
        return self._states("hidden", values, self.n_hidden, BERNOULLI)

    def _states(self, name: str, values: Any, width: int, units: Units) -> Tensor:
        states = (values if isinstance(values, Tensor) else as_tensor(name, values)).to(self.weight)
        if states.shape[-1:] != (width,):
            raise ValueError(f"{name} must be (..., {width}), got {tuple(states.shape)}")
        units.check_values(name, states)
        return states


def _means_and_sample(
    units: Units, fields: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    rows = fields.detach().reshape(-1, fields.shape[-1]).to(working_dtype(fields))
    return units.means(fields), sample(units, rows, 1.0, draw_seed(rows, generator), 0).view(
        fields.shape
    ).to(fields.dtype)
