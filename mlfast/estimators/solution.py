"""Principal components, with what is known of their errors.

The checks that ordinary data passes are in Python and NumPy: a small fit is mostly calls to torch.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.resolution import ACCURACY, ERROR_IN_EPS, is_resolved, summing_error

_EPS64 = torch.finfo(torch.float64).eps


class Columns(NamedTuple):
    """A table's columns, as they were decomposed."""

    rows: int
    mean: Tensor
    variances: Tensor  # unbiased, and after dividing by `scale`
    scale: Tensor | None  # their standard deviations, if they were standardised
    dtype: torch.dtype
    rounding: Tensor | None = None  # of `variances`, if they come from summed products

    def total(self) -> float:
        """The variance of all."""
        return float(self.variances.sum())

    def noise(self) -> np.ndarray:
        """The variance that each gets from being stored in `dtype`, and from the arithmetic."""
        variances = self.variances.numpy(force=True)
        n, d = self.rows, len(variances)
        mean = (self.mean if self.scale is None else self.mean / self.scale).numpy(force=True)
        # Over few rows, the noise of many columns adds up in each component.
        stored = torch.finfo(self.dtype).eps ** 2 * max(d / n, 1)
        computed = ERROR_IN_EPS * max(n, d) * _EPS64**2
        noise = (stored + computed) * variances + np.square(stored**0.5 * mean * (variances > 0))
        if self.rounding is not None:
            noise += 4 * d**0.5 * self.rounding.numpy(force=True)
        return noise


class Solution(NamedTuple):
    """At least as many components, in rows, as were asked for."""

    components: Tensor
    variances: Tensor
    columns: Columns
    error: Tensor | float = 0.0  # of any variance, from solving a matrix of squares
    rest: Tensor | None = None  # the variance beyond the components, if it was measured

    def rest_after(self, k: int) -> float:
        """The variance that the first k components leave."""
        variances = self.variances.tolist()
        if len(variances) >= min(self.columns.rows, self.columns.mean.numel()):
            return math.fsum(variances[k:])
        if self.rest is not None:
            return math.fsum(variances[k:]) + float(self.rest)
        return self.columns.total() - math.fsum(variances[:k])

    def resolves(self, k: int) -> bool:
        """Whether the first k variances, and what they leave, are accurate."""
        (rows, _, columns, _, dtype, rounding), error = self.columns, float(self.error)
        error += 0 if rounding is None else summing_error(rounding)
        wanted = [*self.variances.tolist()[:k], self.rest_after(k)][: columns.numel()]
        if ACCURACY * min(wanted) >= error:
            return True
        return bool(is_resolved(columns.new_tensor(wanted), error, rows, columns, dtype).all())

    def signal(self, k: int) -> tuple[list[float], float]:
        """The first k variances and what they leave, each as 0 if it is only rounding error."""
        columns, kept, error = self.columns, self.variances.tolist()[:k], float(self.error)
        rank = min(int(columns.variances.count_nonzero()), columns.rows - 1)
        rest, noises = self.rest_after(k) if k < rank else 0.0, columns.noise()
        if k <= rank and min([*kept, rest or math.inf]) > noises.sum() + error:
            return kept, rest
        noise, variances = columns.variances.new_tensor(noises), self.variances[:k]
        squares = self.components[:k].square().to(noise)
        variances = variances.where(variances > squares @ noise + error, 0)
        variances[rank:] = 0
        is_signal = rest > (1 - squares.sum(0)).clamp(min=0) @ noise + error
        return variances.tolist(), rest if is_signal else 0.0
