"""Principal components, with what is known of their errors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.ops.resolution import ACCURACY, ERROR_IN_EPS, is_resolved, largest_rank, summing_error


class Columns(NamedTuple):
    """A table's columns, as they were decomposed."""

    rows: int
    mean: Tensor
    variances: Tensor  # unbiased, and after dividing by `scale`
    scale: Tensor | None  # their standard deviations, if they were standardised
    dtype: torch.dtype
    rounding: Tensor | None = None  # of `variances`, if they come from summed products

    def noise(self) -> Tensor:
        """The variance that each gets from being stored in `dtype`, and from the arithmetic."""
        n, d, variances = self.rows, len(self.mean), self.variances
        mean = self.mean if self.scale is None else self.mean / self.scale
        # Over few rows, the noise of many columns adds up in each component.
        stored = torch.finfo(self.dtype).eps ** 2 * max(d / n, 1)
        computed = ERROR_IN_EPS * max(n, d) * torch.finfo(torch.float64).eps ** 2
        noise = (variances * (stored + computed)).addcmul_(
            mean, mean * (variances > 0), value=stored
        )
        return noise if self.rounding is None else noise.add_(self.rounding, alpha=4 * d**0.5)


class Solution(NamedTuple):
    """At least as many components, in rows, as were asked for."""

    components: Tensor
    variances: Tensor
    columns: Columns
    error: Tensor | float = 0.0  # of any variance, from solving a matrix of squares
    rest: Tensor | None = None  # the variance beyond the components, if it was measured

    def rest_after(self, k: int) -> float:
        """The variance that the first k components leave."""
        if len(self.variances) >= min(self.columns.rows, len(self.columns.mean)):
            return float(self.variances[k:].sum())
        if self.rest is not None:
            return float(self.variances[k:].sum()) + float(self.rest)
        return float(self.columns.variances.sum()) - float(self.variances[:k].sum())

    def resolves(self, k: int) -> bool:
        """Whether the first k variances, and what they leave, are accurate."""
        (rows, _, columns, _, dtype, rounding), error = self.columns, float(self.error)
        error += 0 if rounding is None else summing_error(rounding)
        wanted = [*self.variances[:k].tolist(), self.rest_after(k)][: len(columns)]
        if ACCURACY * min(wanted) >= error:
            return True
        return bool(is_resolved(columns.new_tensor(wanted), error, rows, columns, dtype).all())

    def signal(self, k: int) -> tuple[Tensor, float]:
        """The first k variances and what they leave, each as 0 if it is only rounding error."""
        variances, rest, noise = self.variances[:k], self.rest_after(k), self.columns.noise()
        rank = int(largest_rank(self.columns.rows, self.columns.variances))
        error, rest = float(self.error), rest if k < rank else 0.0
        if k <= rank and min([*variances.tolist(), rest or math.inf]) > float(noise.sum()) + error:
            return variances, rest
        squares = self.components[:k].square().to(noise)
        variances = variances.where(variances > squares @ noise + error, 0)
        variances[rank:] = 0
        return variances, rest if rest > (1 - squares.sum(0)).clamp(min=0) @ noise + error else 0.0
