"""`KernelPCA`, with scikit-learn's interface."""

import contextlib
import math
from typing import Any, ClassVar, Self

import torch
from sklearn import decomposition
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.estimators import krylov
from mlfast.estimators.base import Transformer
from mlfast.estimators.moments import EPS64
from mlfast.estimators.solution import Columns, Solution
from mlfast.ops.checks import check_fits
from mlfast.ops.covariance import Observations
from mlfast.ops.dispatch.registry import needs_gradient
from mlfast.ops.eigh import leading_signs
from mlfast.ops.pca import leading_pairs
from mlfast.ops.product import product
from mlfast.ops.resolution import graded_svd, is_resolved
from mlfast.sklearn_internals import constraints_of
from mlfast.tables import Table

_KERNELS = ("linear", "rbf", "poly")
_BLOCK_ROWS = 2048  # transformed at a time
_LARGEST_DIRECT = 2048  # with more rows, a direct solution is the last resort
_OVERSAMPLES, _TOLERANCE = 2, 1e-12
_LARGEST_EXPONENT = 1e6  # from which a small one can be left by subtraction, with ten digits


def _affordable_products(n: int, width: int) -> int:
    """How many products with `width` vectors to try before solving directly."""
    if n > _LARGEST_DIRECT:
        return krylov.MOST_PRODUCTS if n > 4 * krylov.MOST_BLOCKS * width else 0
    return n // (2 * width) if n >= 80 * max(width, 5) else 0  # as long as solving directly takes


def _leading_pairs(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    n, width = len(matrix), k + _OVERSAMPLES
    if products := _affordable_products(n, width):
        start = torch.randn(width, n, generator=torch.Generator()).to(matrix)
        with contextlib.suppress(krylov.StalledError):
            return krylov.leading_pairs(
                lambda rows: product(rows, matrix), start, k, _TOLERANCE, products
            )
    return leading_pairs(matrix, k)


def _centre(matrix: Tensor, column_means: Tensor) -> Tensor:
    """Move a kernel matrix's origin to the mean of the fitted rows, in place."""
    return matrix.sub_(column_means).sub_(matrix.mean(1, keepdim=True))


def _linear_pairs(x: Tensor, values: Tensor, rows: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The linear kernel's pairs as found, or from an SVD if its products have drowned some."""
    (n, _), k = x.shape, len(values)
    mean, centred = Observations(x, None, 1).weighted_rows()
    squares = centred.square().sum(0)
    if is_resolved(values, error, n, squares, x.dtype).all():
        return values.where(values > error, 0), rows
    left, singular_values, components = graded_svd(centred)
    columns = Columns(n, mean, squares / (n - 1), None, x.dtype)
    found = min(k, len(components))
    signal, _ = Solution(components, singular_values.square() / (n - 1), columns).signal(found)
    # Beyond the columns' count, any orthonormal vectors will do.
    rows = torch.linalg.qr(torch.cat((left[:, :found], rows[found:].T), 1)).Q.T
    return torch.cat((signal * (n - 1), values.new_zeros(k - found))), rows * leading_signs(rows)


def _linear_scores(x: Tensor, fitted: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """Project on the axes themselves: a row's kernel values have lost its small columns."""
    mean, centred = Observations(fitted, None, 1).weighted_rows()
    is_real = values > 0
    # QR removes what large axes leak into small ones, exactly if the large columns come first.
    order = centred.abs().amax(0).argsort(descending=True)
    axes, triangle = torch.linalg.qr((centred.T @ vectors[:, is_real])[order])
    weights = fitted.new_zeros(len(order), len(values))
    weights[order[:, None], is_real.nonzero()[:, 0]] = axes * triangle.diagonal().sign()
    return product(x, weights, mean).contiguous()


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
    _constraints: ClassVar = {
        name: constraints_of(decomposition.KernelPCA)[name]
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
            return product(x, fitted.T).mul_(gamma).add_(self.coef0).pow_(self.degree)
        centre = fitted.mean(0)  # the other two ignore the origin, and lose digits far from it
        x, fitted = x - centre, fitted - centre
        if self.kernel == "linear":
            return product(x, fitted.T)
        squares = fitted.square().sum(1)
        if gamma * squares.max() > _LARGEST_EXPONENT:
            distances = torch.cdist(x, fitted, compute_mode="donot_use_mm_for_euclid_dist")
            return distances.square().mul_(-gamma).exp_()
        # Two more columns add the squared norms within the product.
        left = torch.column_stack((-2 * x, x.square().sum(1), x.new_ones(len(x))))
        right = torch.column_stack((fitted, x.new_ones(len(fitted)), squares))
        return product(-gamma * left, right.T).clamp_(max=0).exp_()

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of `X`, (samples, features). An error changes nothing."""
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        table, matrix = self._fit(X)  # `transform` would compute this matrix again
        if self.kernel == "linear" or (table.is_tensor and needs_gradient(X)):
            return self.transform(X)
        return table.like(self._project(matrix).to(table.dtype))

    def _fit(self, X: Any) -> tuple[Table, Tensor]:
        """Returns the checked `X`, and its centred kernel matrix."""
        self._check_parameters()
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

        k = min(self.n_components or table.n, table.n)
        values, rows = _leading_pairs(_centre(matrix, means), k)
        noise = math.sqrt(table.n) * EPS64 * 4 * size.maximum(values[0])
        if self.kernel == "linear":
            values, rows = _linear_pairs(x, values, rows, noise)
        else:
            values = values.where(values > noise, 0)
        k = k if self.n_components else int((values > 0).sum())

        validate_data(self, X, skip_check_array=True)
        self.X_fit_, self._column_means = table.like(x), table.like(means)
        self.eigenvalues_, self.eigenvectors_ = (
            table.like(values[:k]),
            table.like(rows[:k].T.clone()),
        )
        return table, matrix

    def _tensor(self, name: str, device: torch.device) -> Tensor:
        return as_tensor(name, getattr(self, name)).to(device)

    def _project(self, centred: Tensor) -> Tensor:
        values, vectors = (
            self._tensor(name, centred.device) for name in ("eigenvalues_", "eigenvectors_")
        )
        weights = vectors * torch.where(values > 0, values.rsqrt(), 0)
        return product(centred, weights).contiguous()

    def transform(self, X: Any) -> Any:
        """Project `X` onto the components."""
        check_is_fitted(self)
        table = Table(X, accept_sparse=False)
        validate_data(self, X, reset=False, skip_check_array=True)
        fitted, means = (self._tensor(name, table.device) for name in ("X_fit_", "_column_means"))
        if self.kernel == "linear":
            x = (X if table.is_tensor else table.dense()).double()
            table.require_finite(x.detach())
            pairs = (self._tensor(name, table.device) for name in ("eigenvalues_", "eigenvectors_"))
            return table.like(_linear_scores(x, fitted, *pairs).to(table.dtype))
        scores = []
        for rows in (X if table.is_tensor else table.dense()).split(_BLOCK_ROWS):
            matrix = self._kernel_matrix(rows.double(), fitted)
            matrix = _centre(matrix.clone() if matrix.requires_grad else matrix, means)
            table.require_finite(matrix[:, 0] + rows.sum())  # centring spreads NaN along a row
            scores.append(self._project(matrix))
        return table.like(torch.cat(scores).to(table.dtype))

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)
