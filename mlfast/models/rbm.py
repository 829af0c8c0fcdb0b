"""The restricted Boltzmann machine."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast import ops
from mlfast.arrays import as_tensor
from mlfast.ops.checks import check_count
from mlfast.ops.rbm_arguments import check_bernoulli_values
from mlfast.training import EarlyStopping, History
from mlfast.training.data import TensorBatches
from mlfast.training.loop import Loop

_INITIAL_SPREAD = 0.01  # of the weights: small, so that no unit starts saturated


class RBM(nn.Module):
    """Binary visible and hidden units with energy `-v·b - h·c - vᵀWh`.

    Methods take visible states as (..., n_visible) arrays or tensors with values in [0, 1].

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

    def __init__(self, n_visible: int, n_hidden: int) -> None:
        super().__init__()
        self.n_visible = check_count("n_visible", n_visible, 1)
        self.n_hidden = check_count("n_hidden", n_hidden, 1)
        self.weight = nn.Parameter(_INITIAL_SPREAD * torch.randn(n_visible, n_hidden))
        self.visible_bias = nn.Parameter(torch.zeros(n_visible))
        self.hidden_bias = nn.Parameter(torch.zeros(n_hidden))

    def extra_repr(self) -> str:
        return f"{self.n_visible}, {self.n_hidden}"

    def forward(self, visible: Any) -> Tensor:
        """Return the probability that each hidden unit is on."""
        return self._hidden_means(self._checked(visible))

    @torch.no_grad()
    def transform(self, visible: Any) -> Tensor:
        """`forward`, without a gradient."""
        return self(visible)

    @torch.no_grad()
    def reconstruct(self, visible: Any) -> Tensor:
        """Return the visible units' means, given the hidden units' means."""
        return F.linear(self(visible), self.weight, self.visible_bias).sigmoid()

    def free_energy(self, visible: Any) -> Tensor:
        """Return `-log p(visible)`, up to a constant."""
        return ops.free_energy(
            self._checked(visible), self.weight, self.visible_bias, self.hidden_bias
        )

    def sample(
        self, n_samples: int, steps: int = 1000, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the visible states of independent chains after `steps` Gibbs steps."""
        start = self.visible_bias.sigmoid().expand(check_count("n_samples", n_samples, 0), -1)
        return self._run_chains(start, steps, generator)

    def fit(
        self,
        data: Any,
        validation: Any = None,
        *,
        epochs: int = 10,
        batch_size: int = 64,
        lr: float = 0.05,
        method: str = "cd",
        steps: int = 1,
        early_stopping: EarlyStopping | None = None,
        progress: bool = True,
    ) -> History:
        """Train by stochastic gradient ascent on the likelihood.

        Parameters
        ----------
        data, validation : array, tensor, Dataset or DataLoader
            Rows of `n_visible` values, which may have any shape. Labels are ignored.
        method : {"cd", "pcd"}
            Whether chains start from each batch (contrastive divergence), or persist.
        steps : int
            Gibbs steps per update.

        Returns
        -------
        History
            With `"reconstruction_error"`: the mean squared difference between a row and one
            Gibbs step from it.
        """
        if method not in ("cd", "pcd"):
            raise ValueError(f"method must be 'cd' or 'pcd', got {method!r}")
        if not lr > 0:
            raise ValueError(f"lr must be positive, got {lr}")
        loop = Loop(epochs, batch_size, early_stopping, progress)
        train, validation = loop.batches(self, ("data",), data, validation)
        for batches in (train, validation):
            if isinstance(batches, TensorBatches):
                self._checked(batches.columns[0].flatten(1))
        chains: Tensor | None = None

        def measure(rows: Tensor) -> dict[str, Tensor]:
            visible = self._checked(rows.flatten(1))
            return {"reconstruction_error": F.mse_loss(self._run_chains(visible, 1), visible)}

        def step(rows: Tensor) -> dict[str, Tensor]:
            nonlocal chains
            visible = rows.flatten(1).to(self.weight.dtype)
            chains = self._run_chains(
                visible if chains is None or method == "cd" else chains, steps
            )
            if (method, steps) == ("cd", 1):
                metrics = {"reconstruction_error": F.mse_loss(chains, visible)}
            else:
                metrics = measure(rows)
            self._update(visible, chains, lr)
            return metrics

        with torch.no_grad():
            return loop.run(self, step, measure, train, validation)

    def _update(self, data: Tensor, chains: Tensor, lr: float) -> None:
        """Add `lr` times the data's statistics less the chains', each a mean over its own rows."""
        visible = torch.cat((data, chains))
        rates = visible.new_full((len(visible),), -lr / len(chains))
        rates[: len(data)] = lr / len(data)
        hidden = self._hidden_means(visible).mul_(rates[:, None])
        self.weight.addmm_(visible.T, hidden)
        self.visible_bias.addmv_(visible.T, rates)
        self.hidden_bias.add_(hidden.sum(0))

    def _hidden_means(self, visible: Tensor) -> Tensor:
        return F.linear(visible, self.weight.T, self.hidden_bias).sigmoid()

    def _run_chains(
        self, start: Tensor, steps: int, generator: torch.Generator | None = None
    ) -> Tensor:
        return ops.gibbs(
            start, self.weight, self.visible_bias, self.hidden_bias, steps, generator=generator
        )[0]

    def _checked(self, visible: Any) -> Tensor:
        states = (visible if isinstance(visible, Tensor) else as_tensor("visible", visible)).to(
            self.weight
        )
        if states.shape[-1:] != (self.n_visible,):
            raise ValueError(f"visible must be (..., {self.n_visible}), got {tuple(states.shape)}")
        check_bernoulli_values("visible", states)
        return states
