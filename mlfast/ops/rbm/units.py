"""The kinds of visible unit, in plain torch. A unit's field is its bias plus its weighted input."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.kernels.gibbs_noise import DRAW, NOISE_LEVELS
from mlfast.ops.checks import check_count, check_values, read_scalars

KINDS = ("bernoulli", "gaussian", "potts")
_LINEAR_ABOVE = 40  # where softplus(x) = x in float64; torch's default of 20 suits float32 only
_ROUNDING = 1e-3  # past [0, 1]; a float32 scaler leaves this of a column far from 0


def softplus(x: Tensor) -> Tensor:
    """ln(1 + e^x)."""
    return F.softplus(x, threshold=_LINEAR_ABOVE)


def check_kind(units: str) -> str:
    """Require one of `KINDS`, in any letter case."""
    if not isinstance(units, str) or units.lower() not in KINDS:
        raise ValueError(f"units must be one of {', '.join(map(repr, KINDS))}, got {units!r}")
    return units.lower()


class Units(NamedTuple):
    """Bernoulli units, Gaussian units of variance 1, or Potts units: one-hot groups."""

    kind: str
    n_states: int = 1

    def groups(self, values: Tensor) -> Tensor:
        """Split the last axis into Potts groups."""
        return values.unflatten(-1, (-1, self.n_states))

    def check_values(self, name: str, values: Tensor) -> None:
        """Require values that these units can take, or have as their means."""
        if values.numel() == 0:
            return
        lowest, highest = read_scalars(*torch.aminmax(values.detach()))
        if self.kind == "gaussian":
            check_values((lowest > -math.inf) & (highest < math.inf), f"{name} must be finite")
        elif self.kind == "potts":
            (error,) = read_scalars((self.groups(values.detach()).sum(-1) - 1).abs().amax())
            is_one_hot = (lowest >= -_ROUNDING) & (error < 1e-2)
            check_values(
                is_one_hot, f"{name} must be one-hot in groups of n_states for Potts units"
            )
        else:
            check_values(
                (lowest >= -_ROUNDING) & (highest <= 1 + _ROUNDING),
                f"{name} must lie in [0, 1], without NaN, for Bernoulli units: "
                "scale it (8-bit pixels by 1 / 255), or use units='gaussian'",
            )

    def means(self, fields: Tensor) -> Tensor:
        """The units' expected values."""
        if self.kind == "potts":
            return self.groups(fields).softmax(-1).flatten(-2)
        return fields.sigmoid() if self.kind == "bernoulli" else fields

    def fields_for(self, means: Tensor) -> Tensor:
        """The inverse of `means`, kept finite."""
        if self.kind == "gaussian":
            return means
        return means.logit(1e-4) if self.kind == "bernoulli" else means.clamp(min=1e-4).log()

    def bias_energy(self, values: Tensor, bias: Tensor) -> Tensor:
        """The part of the energy that involves no hidden unit."""
        return (
            0.5 * (values - bias).square().sum(-1) if self.kind == "gaussian" else -(values @ bias)
        )

    def energy(
        self,
        visible: Tensor,
        hidden: Tensor,
        weight: Tensor,
        visible_bias: Tensor,
        hidden_bias: Tensor,
    ) -> Tensor:
        """The energy of joint states."""
        return self.bias_energy(visible, visible_bias) - (
            (visible @ weight + hidden_bias) * hidden
        ).sum(-1)

    def log_partition(self, bias: Tensor, inputs: Tensor) -> Tensor:
        """ln Σ exp(v · inputs - `bias_energy`) over all values v, or its integral."""
        if self.kind == "gaussian":
            return ((bias + inputs / 2) * inputs + math.log(2 * math.pi) / 2).sum(-1)
        fields = bias + inputs
        return (
            self.groups(fields).logsumexp(-1) if self.kind == "potts" else softplus(fields)
        ).sum(-1)

    def sample(self, fields: Tensor, beta: Tensor | float, levels: Tensor) -> Tensor:
        """Sample as `mlfast.kernels.gibbs_noise` says, given each unit's k, in whole draws."""
        count = fields.shape[1]
        if self.kind == "bernoulli":
            k = levels[:, :count].to(fields.dtype)
            return ((k + 0.5) * torch.exp(-beta * fields) < (NOISE_LEVELS - k) - 0.5).to(
                fields.dtype
            )
        uniform = (levels.double() + 0.5) / NOISE_LEVELS
        if self.kind == "potts":
            keys = self.groups(beta * fields - uniform[:, :count].log().neg().log())
            states = torch.arange(self.n_states, device=fields.device)
            return (keys.argmax(-1, keepdim=True) == states).flatten(1).to(fields.dtype)
        for_radius, for_angle = uniform.unflatten(1, (-1, 2, DRAW // 2)).unbind(2)
        radius, angle = (-2 * for_radius.log()).sqrt(), 2 * math.pi * (for_angle - 0.5)
        normal = torch.stack((radius * angle.cos(), radius * angle.sin()), 2).flatten(1)[:, :count]
        return fields + normal.to(fields.dtype) / beta**0.5


BERNOULLI = Units("bernoulli")


def check_units(units: str, n_states: int | None, n_visible: int) -> Units:
    """Check the arguments that name a kind of unit."""
    kind = check_kind(units)
    if kind != "potts":
        if n_states is not None:
            raise ValueError(f"n_states must be None unless units='potts', got {n_states}")
        return Units(kind)
    n_states = check_count("n_states", n_states, 2)  # type: ignore[arg-type]
    if n_visible % n_states:
        raise ValueError(f"n_states must divide the {n_visible} visible units, got {n_states}")
    return Units(kind, n_states)
