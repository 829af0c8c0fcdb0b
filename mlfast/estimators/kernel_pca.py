"""`KernelPCA`, with scikit-learn's interface."""

import math
from typing import Any, ClassVar, Self

import torch
from sklearn import decomposition
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.estimators import krylov
from mlfast.estimators.base import Transformer
from mlfast.ops.checks import check_fits
from mlfast.ops.pca import leading_pairs
from mlfast.tables import Table

_KERNELS = ("linear", "rbf", "poly")
_LARGEST_DIRECT = 2048  # with more rows, a few components are found faster by iteration
_OVERSAMPLES, _TOLERANCE = 10, 1e-10


class KernelPCA(Transformer):
    """PCA in a kernel's feature space, with scikit-learn's attributes and signs.

    It is computed in float64, in memory for two n x n matrices.

    Parameters
    ----------
    n_components : int, optional
        By default, all whose eigenvalue is not 0.
    kernel : {"linear", "rbf", "poly"}
        `x·y`, `exp(-gamma ‖x - y‖²)` or `(gamma x·y + coef0) ** degree`.
    gamma : float, optional
        By default 1 / n_features.
    degree, coef0 : float

    Examples
    --------
    >>> KernelPCA(2, kernel="rbf").fit_transform(torch.randn(50, 3)).shape
    torch.Size([50, 2])
    """

    _accepts_sparse = False
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        name: decomposition.KernelPCA._parameter_constraints[name]
        for name in ("n_components", "gamma", "degree", "coef0")
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: str = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0

    def _kernel_matrix(self, x: Tensor, fitted: Tensor) -> Tensor:
        gamma = 1 / x.shape[1] if self.gamma is None else self.gamma
        if self.kernel == "poly":
            return (x @ fitted.T).mul_(gamma).add_(self.coef0).pow_(self.degree)
        centre = fitted.mean(
            0
        )  # the other two do not depend on the origin, and lose digits far from it
        x, fitted = x - centre, fitted - centre
        if self.kernel == "linear":
            return x @ fitted.T
        distances = (
            (x @ fitted.T)
            .mul_(-2)
            .add_(x.square().sum(1, keepdim=True))
            .add_(fitted.square().sum(1))
        )
        return distances.clamp_(min=0).mul_(-gamma).exp_()

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of `X`, (samples, features). An error changes nothing."""
        self._validate_params()
        if self.kernel not in _KERNELS:
            raise ValueError(
                f"kernel must be one of {', '.join(map(repr, _KERNELS))}, got {self.kernel!r}"
            )
        table = Table(X, accept_sparse=False)
        x = table.dense().to(torch.float64, copy=True)
        check_fits(f"the kernel matrix of {table.n:,} rows", table.n**2, x)
        matrix = self._kernel_matrix(x, x)
        means, size = matrix.mean(0), matrix.diagonal().abs().max()
        table.require_finite(means)
        matrix.sub_(means).sub_(means[:, None]).add_(means.mean())

        k = min(self.n_components or table.n, table.n)
        if table.n > max(_LARGEST_DIRECT, 4 * krylov.MOST_BLOCKS * (k + _OVERSAMPLES)):
            start = torch.randn(table.n, k + _OVERSAMPLES, generator=torch.Generator()).to(matrix)
            values, rows = krylov.leading_pairs(matrix.matmul, start, k, _TOLERANCE)
        else:
            values, rows = leading_pairs(matrix, k)
        noise = math.sqrt(table.n) * torch.finfo(values.dtype).eps * 4 * size.maximum(values[0])
        values = torch.where(values > noise, values, 0)
        k = k if self.n_components else int((values > 0).sum())

        validate_data(self, X, skip_check_array=True)
        self.X_fit_, self._column_means = table.like(x), table.like(means)
        self.eigenvalues_, self.eigenvectors_ = (
            table.like(values[:k]),
            table.like(rows[:k].T.clone()),
        )
        return self

    def transform(self, X: Any) -> Any:
        """Project `X` onto the components."""
        check_is_fitted(self)
        table = Table(X, accept_sparse=False)
        validate_data(self, X, reset=False, skip_check_array=True)
        fitted, means, values, vectors = (
            as_tensor(name, getattr(self, name)).to(table.device)
            for name in ("X_fit_", "_column_means", "eigenvalues_", "eigenvectors_")
        )
        weights, scores = vectors * torch.where(values > 0, values.rsqrt(), 0), []
        for rows in (X if table.is_tensor else table.dense()).split(_LARGEST_DIRECT):
            matrix = self._kernel_matrix(rows.double(), fitted) - means
            row_means = matrix.mean(1, keepdim=True)
            table.require_finite(row_means + rows.sum())
            scores.append((matrix - row_means) @ weights)
        return table.like(torch.cat(scores).to(table.dtype))

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)
