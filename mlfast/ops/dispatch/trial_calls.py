"""For each GPU kernel, a few small calls of public ops that between them reach its main parts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_ops = torch.ops.mlfast


class Draw:
    """The same small integers on any device, from a generator of its own.

    Their sums are exact in every precision, so no ReLU, pooling or sample hangs on a rounding.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.generator = torch.Generator("cpu").manual_seed(0)
        self._device, self._dtype = device, dtype

    def __call__(self, *shape: int) -> Tensor:
        return torch.randint(-2, 3, shape, generator=self.generator).to(self._device, self._dtype)

    def steps(self, count: int) -> Tensor:
        """1, 2 and so on, which keep eigenvalues apart."""
        return torch.arange(1, count + 1).to(self._device, self._dtype)


class Trial(NamedTuple):
    """A kernel's name, and a function that returns results to compare."""

    name: str
    call: Callable[[Draw], list[Tensor]]


def _convolution(draw: Draw) -> list[Tensor]:
    """Rows of 3 channels are read one by one and rows of 16 as vectors: once in each role."""
    operands = [t.requires_grad_() for t in (draw(2, 3, 9, 11), draw(16, 3, 3, 3), draw(16))]
    out = _ops.conv2d_relu(*operands, padding=1, pool="max")
    return [out, *torch.autograd.grad(out, operands, draw(*out.shape))]


def _covariance(draw: Draw) -> list[Tensor]:
    return [_ops.covariance(draw(2, 600, 20) + 10)]  # long enough to be cut into segments


def _gibbs(draw: Draw) -> list[Tensor]:
    model = draw(70, 9) / 4, draw(70) / 4, draw(9) / 4
    return list(_ops.gibbs(draw(5, 70).clamp(0, 1), *model, 2, generator=draw.generator))


def _eigh(draw: Draw) -> list[Tensor]:
    """One size each for a thread, for 4 lanes and for 8."""
    stacks = [draw(5, n, n) / 16 + draw.steps(n).diag() for n in (3, 12, 20)]
    return [result for a in stacks for result in (*_ops.eigh(a), _ops.eigvalsh(a))]


def _small_pca(draw: Draw) -> list[Tensor]:
    return list(_ops.pca(draw(5, 200, 3) * draw.steps(3) + 10, 2))


_CONVOLUTION, _EIGH = Trial("convolution", _convolution), Trial("eigh", _eigh)

#: By the name that an op gives to `choose_kernel`.
TRIALS = {
    "conv1d": _CONVOLUTION,
    "conv2d": _CONVOLUTION,
    "covariance": Trial("covariance", _covariance),
    "gibbs": Trial("Gibbs", _gibbs),
    "eigh": _EIGH,
    "eigvalsh": _EIGH,
    "pca": Trial("PCA", _small_pca),
}
