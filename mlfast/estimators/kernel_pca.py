"""`KernelPCA`, with scikit-learn's interface."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import torch
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.estimators.base import Transformer
from mlfast.estimators.few_pairs import few_pairs
from mlfast.estimators.kernel_functions import Kernel
from mlfast.estimators.solution import Columns, Solution
from mlfast.ops.checks import check_fits
from mlfast.ops.covariance import Observations
from mlfast.ops.dispatch.registry import needs_gradient
from mlfast.ops.product import product
from mlfast.ops.resolution import ACCURACY, graded_svd, is_resolved, squares_error
from mlfast.ops.signs import leading_signs
from mlfast.sklearn_internals import constraints_of
from mlfast.tables import Table

_BLOCK_ROWS = 2048  # transformed at a time
_TOLERANCE = 1e-12
_SMALL_MATRIX = 256  # up to this side, float64 takes hardly longer than float32
_ASYMMETRY = 1e-4  # of a precomputed matrix, beside its largest entry
# What format 1 lacks.
_LATER_PARAMETERS = {"kernel_params": None, "alpha": 1.0, "fit_inverse_transform": False}


class _Fit(NamedTuple):
    """All in the dtype that was found to be enough."""

    x: Tensor
    matrix: Tensor  # centred
    means: Tensor  # of its columns, before that
    values: Tensor
    rows: Tensor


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
    return values.new_tensor(signal + [0] * (k - found)) * (n - 1), rows * leading_signs(rows)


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

    A few components of float32 data are computed in float32, and again in float64 if that leaves
    an eigenvalue under three digits. It takes memory for two n x n matrices.

    Parameters
    ----------
    n_components : int, optional
        By default, all whose eigenvalue is not 0.
    kernel : {"linear", "rbf", "poly", "sigmoid", "cosine", "precomputed"} or callable
        `x·y`, `exp(-gamma ‖x - y‖²)`, `(gamma x·y + coef0) ** degree`, `tanh(gamma x·y + coef0)`,
        `x·y / (‖x‖ ‖y‖)`, the entries of `X` itself, or a function of two rows.
    gamma : float, optional
        By default 1 / n_features.
    degree, coef0 : float
    kernel_params : dict, optional
        Further arguments for a function.
    alpha : float
        The ridge of the regression that `inverse_transform` uses.
    fit_inverse_transform : bool
        Also fit that regression, from the scores back to the rows.

    Examples
    --------
    >>> KernelPCA(2, kernel="rbf").fit_transform(torch.randn(50, 3)).shape
    torch.Size([50, 2])
    """

    _accepts_sparse = False
    _constraints: ClassVar = {
        name: constraints_of(decomposition.KernelPCA)[name]
        for name in ("n_components", "kernel", "gamma", "degree", "coef0", *_LATER_PARAMETERS)
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: Any = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_LATER_PARAMETERS | state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _kernel(self, features: int) -> Kernel:
        gamma = 1 / features if self.gamma is None else self.gamma
        return Kernel(self.kernel, gamma, self.degree, self.coef0, self.kernel_params)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of `X`, (samples, features). An error changes nothing."""
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        table, matrix = self._fit(X)  # `transform` would compute this matrix again
        if self.kernel == "linear" or (table.is_tensor and needs_gradient(X)):
            return self.transform(X)
        return table.like(self._project(matrix).to(table.dtype))

    def _check_precomputed(self, table: Table) -> None:
        if self.fit_inverse_transform:
            raise ValueError(
                "fit_inverse_transform needs the rows, which a precomputed kernel lacks"
            )
        if table.n != table.d:
            raise ValueError(f"a precomputed kernel must be square, got {table.n} x {table.d}")
        matrix = table.dense()
        if (matrix - matrix.T).abs().max() > _ASYMMETRY * matrix.abs().max():
            raise ValueError("a precomputed kernel must be symmetric")

    def _solve(self, table: Table, dtype: torch.dtype) -> _Fit | None:
        """None if float32 is not enough."""
        x, kernel = table.dense().to(dtype, copy=True), self._kernel(table.d)
        is_single = dtype == torch.float32
        check_fits(f"the kernel matrix of {table.n:,} rows", table.n**2, x)
        if is_single and kernel.loses_digits(x):
            return None
        matrix = kernel.centred(x, x)
        means, size = matrix.mean(0), matrix.diagonal().abs().max()
        if is_single and not means.isfinite().all():
            return None
        table.require_finite(means + x.sum())

        k = min(self.n_components or table.n, table.n)
        # A precomputed kernel has been rounded to its own dtype, whatever ours is.
        eps = torch.finfo(table.dtype if self.kernel == "precomputed" else dtype).eps
        rounding = math.sqrt(table.n) * eps * float(size)  # the norm of the entries' errors
        values, rows = few_pairs(_centre(matrix, means), k, _TOLERANCE, rounding)
        if is_single:
            error = 4 * rounding + squares_error(values)
            return _Fit(x, matrix, means, values, rows) if error < ACCURACY * values[-1] else None
        noise = 4 * (math.sqrt(table.n) * torch.finfo(dtype).eps * values[0]).clamp(min=rounding)
        if self.kernel == "linear":
            values, rows = _linear_pairs(x, values, rows, noise)
        else:
            values = values.where(values > noise, 0)
        k = k if self.n_components else int((values > 0).sum())
        return _Fit(x, matrix, means, values[:k], rows[:k])

    def _inverse(self, fit: _Fit) -> dict[str, Tensor]:
        """Kernel ridge regression from the scores to the rows."""
        scores, kernel = (fit.rows.T * fit.values.sqrt()).double(), self._kernel(fit.x.shape[1])
        matrix = kernel(scores, scores)
        matrix.diagonal().add_(self.alpha)
        weights, status = torch.linalg.solve_ex(matrix, fit.x.double())
        if status or not (matrix @ weights - fit.x).norm() <= ACCURACY * fit.x.norm():
            raise ValueError(f"the inverse transform is singular with alpha={self.alpha}: raise it")
        return {"X_transformed_fit_": scores, "dual_coef_": weights}

    def _fit(self, X: Any) -> tuple[Table, Tensor]:
        """Returns the checked `X`, and its centred kernel matrix."""
        self._check_parameters()
        table, fit = Table(X, accept_sparse=False), None
        if self.kernel == "precomputed":
            self._check_precomputed(table)
        # The rank is told from rounding in float64.
        is_few = self.n_components and 8 * self.n_components <= table.n and table.n > _SMALL_MATRIX
        if table.dtype == torch.float32 and is_few and not callable(self.kernel):
            fit = self._solve(table, torch.float32)
        fit = fit or self._solve(table, torch.float64)
        assert fit is not None
        learnt = self._inverse(fit) if self.fit_inverse_transform else {}
        learnt |= {"X_fit_": fit.x, "_column_means": fit.means, "eigenvalues_": fit.values}

        self._note_features(X)
        for name in ("X_transformed_fit_", "dual_coef_"):
            self.__dict__.pop(name, None)
        for name, value in (learnt | {"eigenvectors_": fit.rows.T.clone()}).items():
            setattr(self, name, table.like(value))
        return table, fit.matrix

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
        x, kernel = X if table.is_tensor else table.dense(), self._kernel(table.d)
        table.require_finite(x.detach())
        if self.kernel == "linear":
            pairs = (self._tensor(name, table.device) for name in ("eigenvalues_", "eigenvectors_"))
            scores = _linear_scores(*(part.double() for part in (x, fitted, *pairs)))
            return table.like(scores.to(table.dtype))
        parts = []
        for rows in x.split(_BLOCK_ROWS):
            matrix = kernel.centred(rows.to(fitted.dtype), fitted)
            matrix = _centre(matrix.clone() if matrix.requires_grad else matrix, means)
            table.require_finite(matrix[:, 0].detach())  # centring spreads NaN along a row
            parts.append(self._project(matrix))
        return table.like(torch.cat(parts).to(table.dtype))

    def inverse_transform(self, X: Any) -> Any:
        """Estimate the rows that have the scores `X`. This needs `fit_inverse_transform`."""
        check_is_fitted(self)
        table, kernel = Table(X, accept_sparse=False), self._kernel(self.n_features_in_)
        if not hasattr(self, "dual_coef_"):
            raise NotFittedError("inverse_transform needs a fit with fit_inverse_transform=True")
        if table.d != self._n_features_out:
            raise ValueError(f"X must have {self._n_features_out} columns, got {table.d}")
        scores, weights = (
            self._tensor(name, table.device) for name in ("X_transformed_fit_", "dual_coef_")
        )
        x = (X if table.is_tensor else table.dense()).double()
        table.require_finite(x.detach())
        parts = [product(kernel(rows, scores), weights) for rows in x.split(_BLOCK_ROWS)]
        return table.like(torch.cat(parts).to(table.dtype))

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)
