"""Where the negative phase of an RBM's gradient comes from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlfast.kernels.sizes import ceil_div
from mlfast.models.arguments import check_choice
from mlfast.ops.checks import check_count
from mlfast.ops.rbm.ascent import Ascent


@dataclass
class Chains:
    """Under "cd" they start from each batch. Under "pcd" and "pt" they start once, and persist."""

    method: str
    steps: int
    count: int
    temperatures: int
    states: Tensor | None = None  # by temperature, the coldest first

    def start(self, data: Tensor, rows: Tensor) -> None:
        """If chains that persist have no states yet, take them from these rows."""
        if self.method != "cd" and self.states is None:
            count = self.count * (self.temperatures if self.method == "pt" else 1)
            self.states = data[rows[torch.arange(count, device=rows.device) % len(rows)]]

    def temper(self, ascent: Ascent) -> Tensor:
        """Advance all replicas, let neighbours trade states, and return the coldest."""
        assert self.states is not None
        betas = torch.arange(self.temperatures, 0, -1).to(self.states) / self.temperatures
        visible, hidden = ascent.run_chains(
            self.states, self.steps, betas.repeat_interleave(self.count)
        )
        energies = ascent.units.energy(visible, hidden, *ascent.parameters).view(-1, self.count)
        order = torch.arange(len(visible), device=visible.device).view_as(energies)
        for parity in (0, 1):
            cold, hot = slice(parity, -1, 2), slice(parity + 1, None, 2)
            gain = (betas[cold] - betas[hot])[:, None] * (energies[cold] - energies[hot])
            trades = torch.empty_like(gain).uniform_(generator=ascent.generator).log() < gain
            for table in (energies, order):
                table[cold], table[hot] = (
                    table[hot].where(trades, table[cold]),
                    table[cold].where(trades, table[hot]),
                )
        self.states = visible[order.flatten()]
        return self.states[: self.count]


def make_chains(
    method: str, steps: int, count: int | None, batch_size: int, temperatures: int, processes: int
) -> Chains:
    """Check the arguments of `RBM.fit` that describe the chains, and take one process's share."""
    method = check_choice("method", method, ("cd", "pcd", "pt"))
    if method == "cd" and count is not None:
        raise ValueError(f"chains must be None for method='cd', which has one per row, got {count}")
    return Chains(
        method,
        check_count("steps", steps, 1),
        ceil_div(check_count("chains", batch_size if count is None else count, 1), processes),
        check_count("temperatures", temperatures, 1),
    )
