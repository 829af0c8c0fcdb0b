"""Where the negative phase of an RBM's gradient comes from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlfast.ops.checks import check_count
from mlfast.ops.rbm.ascent import Ascent


@dataclass
class Chains:
    """Contrastive divergence: the chains start from each batch."""

    follows_rows = True

    ascent: Ascent
    steps: int
    count: int
    temperatures: int
    states: Tensor | None = None

    def advance(self, batch: Tensor) -> Tensor:
        """Return samples to set against `batch`."""
        return self.ascent.run_chains(batch, self.steps)[0]

    def _resume(self, batch: Tensor, count: int) -> Tensor:
        return batch[torch.arange(count) % len(batch)] if self.states is None else self.states


class PersistentChains(Chains):
    """The chains start from the first batch, and then carry on."""

    follows_rows = False

    def advance(self, batch: Tensor) -> Tensor:
        self.states = super().advance(self._resume(batch, self.count))
        return self.states


class TemperedChains(PersistentChains):
    """Parallel tempering: each chain has hotter replicas, with which it trades states."""

    def advance(self, batch: Tensor) -> Tensor:
        betas = torch.arange(self.temperatures, 0, -1).to(batch) / self.temperatures
        start = self._resume(batch, self.temperatures * self.count)
        visible, hidden = self.ascent.run_chains(
            start, self.steps, betas.repeat_interleave(self.count)
        )
        energies = self.ascent.units.energy(visible, hidden, *self.ascent.parameters).view(
            self.temperatures, self.count
        )
        order = torch.arange(len(visible), device=visible.device).view_as(energies)
        for parity in (0, 1):
            cold, hot = slice(parity, -1, 2), slice(parity + 1, None, 2)
            gain = (betas[cold] - betas[hot])[:, None] * (energies[cold] - energies[hot])
            trades = torch.rand_like(gain).log() < gain
            for table in (energies, order):
                table[cold], table[hot] = (
                    table[hot].where(trades, table[cold]),
                    table[cold].where(trades, table[hot]),
                )
        self.states = visible[order.flatten()]
        return self.states[: self.count]


_METHODS = {"cd": Chains, "pcd": PersistentChains, "pt": TemperedChains}


def make_chains(
    method: str, ascent: Ascent, steps: int, count: int | None, batch_size: int, temperatures: int
) -> Chains:
    """Check the arguments of `RBM.fit` that describe the chains."""
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, _METHODS))}, got {method!r}")
    kind = _METHODS[method.lower()]
    if kind is Chains and count is not None:
        raise ValueError(f"chains must be None for method='cd', which has one per row, got {count}")
    count = check_count("chains", batch_size if count is None else count, 1)
    return kind(
        ascent, check_count("steps", steps, 1), count, check_count("temperatures", temperatures, 1)
    )
