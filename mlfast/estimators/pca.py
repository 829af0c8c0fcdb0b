"""`PCA`, with scikit-learn's interface."""

import numbers
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor

from mlfast import ops
from mlfast.ops.precision import working_dtype
from mlfast.training.data import as_tensor, check_finite


def _matrix(X: Any, min_rows: int = 1) -> Tensor:
    if not isinstance(X, Tensor):
        dtypes = [np.float64, np.float32]
        return as_tensor(
            "X", check_array(X, dtype=dtypes, ensure_min_samples=min_rows, ensure_all_finite=False)
        )
    if X.ndim != 2 or len(X) < min_rows:
        raise ValueError(f"X must be a matrix of at least {min_rows} row(s), got {tuple(X.shape)}")
    return X.to(working_dtype(X))


def _like(result: Tensor, X: Any) -> Any:
    return result if isinstance(X, Tensor) else result.detach().cpu().numpy()


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Exact principal component analysis, with scikit-learn's attributes and signs.

    Arrays and DataFrames give arrays. Tensors give tensors, on their device.

    Parameters
    ----------
    n_components : int or float, optional
        How many components to keep, or the fraction of the variance that they must exceed. By
        default all are kept.
    whiten : bool
        Scale each output to variance 1. Outputs beyond the data's rank are 0.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 5))
    >>> PCA(2).fit_transform(X).shape
    (100, 2)
    """

    def __init__(self, n_components: float | None = None, *, whiten: bool = False) -> None:
        self.n_components = n_components
        self.whiten = whiten

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of `X`, (samples, features). An error changes nothing."""
        rows = _matrix(X, min_rows=2).detach()
        check_finite("X", rows)
        components, variances, mean = ops.pca(rows, min(rows.shape))
        ratios = variances / variances.sum().clamp(min=torch.finfo(rows.dtype).tiny)
        k = self._count_components(ratios)

        validate_data(self, X, skip_check_array=True)
        self.n_samples_, self.n_components_ = len(rows), k
        self.components_ = _like(components[:k].clone(), X)
        self.mean_ = _like(mean, X)
        self.explained_variance_ = _like(variances[:k], X)
        self.explained_variance_ratio_ = _like(ratios[:k], X)
        self.singular_values_ = _like((variances[:k] * (len(rows) - 1)).sqrt(), X)
        self.noise_variance_ = float(variances[k:].mean()) if k < len(variances) else 0.0
        return self

    def transform(self, X: Any) -> Any:
        """Project `X` onto the components."""
        check_is_fitted(self)
        rows = _matrix(X)
        check_finite("X", rows)
        validate_data(self, X, reset=False, skip_check_array=True)
        scores = (rows - self._fitted("mean_", rows)) @ self._fitted("components_", rows).T
        if self.whiten:
            spreads = self._spreads(rows)
            scores = scores * torch.where(spreads > 0, 1 / spreads, 0)
        return _like(scores, X)

    def inverse_transform(self, X: Any) -> Any:
        """Return the points whose projections are `X`."""
        check_is_fitted(self)
        scores = _matrix(X)
        if scores.shape[1] != self.n_components_:
            raise ValueError(f"X must have {self.n_components_} columns, got {scores.shape[1]}")
        if self.whiten:
            scores = scores * self._spreads(scores)
        return _like(
            torch.addmm(self._fitted("mean_", scores), scores, self._fitted("components_", scores)),
            X,
        )

    def _count_components(self, ratios: Tensor) -> int:
        wanted, available = self.n_components, len(ratios)
        if wanted is None:
            return available
        if isinstance(wanted, numbers.Integral) and 1 <= int(wanted) <= available:
            return int(wanted)
        if isinstance(wanted, numbers.Real) and 0 < float(wanted) < 1:
            return min(int((ratios.cumsum(0) <= wanted).sum()) + 1, available)
        raise ValueError(
            f"n_components must be an integer from 1 to min(n_samples, n_features)={available}, "
            f"a fraction or None, got {wanted!r}"
        )

    def _fitted(self, name: str, like: Tensor) -> Tensor:
        return as_tensor(name, getattr(self, name)).to(like)

    def _spreads(self, like: Tensor) -> Tensor:
        """Each output's standard deviation: 0 where it is only rounding error."""
        variances = as_tensor("explained_variance_", self.explained_variance_)
        noise = variances[0] * torch.finfo(variances.dtype).eps * 4
        return torch.where(variances > noise, variances, 0).sqrt().to(like)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
