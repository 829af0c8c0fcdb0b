"""The kernels of `KernelPCA`: a matrix of values between the rows of two tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sklearn.metrics import pairwise_kernels
from torch import Tensor

from mlfast.ops.product import product

_MOST_LOST = {torch.float32: 1e-5, torch.float64: 2e-10}  # of an exponent, by a subtraction


class Kernel(NamedTuple):
    """scikit-learn's parameters, with `gamma` settled."""

    name: str | Callable[..., float]
    gamma: float
    degree: float
    coef0: float
    parameters: dict[str, Any] | None

    def __call__(self, x: Tensor, fitted: Tensor) -> Tensor:
        """A new matrix. With "precomputed", `x` holds it already."""
        if callable(self.name):
            rows = x.detach().cpu().numpy(), fitted.cpu().numpy()
            matrix = pairwise_kernels(*rows, metric=self.name, **self.parameters or {})
            return torch.from_numpy(matrix).to(x)
        if self.name == "precomputed":
            return x.clone(memory_format=torch.contiguous_format)
        if self.name == "rbf":
            return _rbf(x, fitted, self.gamma)
        if self.name == "cosine":
            return product(_unit_rows(x), _unit_rows(fitted).T)
        matrix = product(x, fitted.T)
        if self.name == "linear":
            return matrix
        matrix = matrix.mul_(self.gamma).add_(self.coef0)
        return matrix.pow_(self.degree) if self.name == "poly" else matrix.tanh_()

    def centred(self, x: Tensor, fitted: Tensor) -> Tensor:
        """The kernel up to what centring removes. The linear one loses digits far from 0."""
        if self.name != "linear":
            return self(x, fitted)
        centre = fitted.mean(0)
        return self(x - centre, fitted - centre)

    def loses_digits(self, x: Tensor) -> bool:
        """Whether distances between these rows drown in their norms."""
        return self.name == "rbf" and _cancels((x - x.mean(0)).square().sum(1), self.gamma)


def _unit_rows(x: Tensor) -> Tensor:
    x = x / x.detach().abs().amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return torch.nn.functional.normalize(x, dim=1)


def _cancels(squares: Tensor, gamma: float) -> bool:
    return bool(gamma * squares.max() * torch.finfo(squares.dtype).eps > _MOST_LOST[squares.dtype])


def _rbf(x: Tensor, fitted: Tensor, gamma: float) -> Tensor:
    centre = fitted.mean(0)
    x, fitted = x - centre, fitted - centre
    squares = fitted.square().sum(1)
    if _cancels(squares, gamma):
        distances = torch.cdist(x, fitted, compute_mode="donot_use_mm_for_euclid_dist")
        return distances.square().mul_(-gamma).exp_()
    # Two more columns add the squared norms within the product.
    left = torch.column_stack((-2 * x, x.square().sum(1), x.new_ones(len(x))))
    right = torch.column_stack((fitted, x.new_ones(len(fitted)), squares))
    return product(-gamma * left, right.T).clamp_(max=0).exp_()
