"""`StandardScaler` and `MinMaxScaler`."""

import copy
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.columns.mapping import affine
from mlfast.ops.columns.summary import Summary
from mlfast.preprocessing.tabular.base import NumberTransformer
from mlfast.preprocessing.tabular.columns import Columns


class _Scaler(NumberTransformer):
    """An affine map of each column, made from its summary."""

    def _derive(self, columns: Columns, varies: np.ndarray) -> None:
        """Set the attributes that follow from the summary's."""
        raise NotImplementedError

    def _map(self) -> tuple[Any, Any, Any]:
        """The centres, factors and offsets."""
        raise NotImplementedError

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows. The result is that of one `fit` on all rows so far."""
        if not hasattr(self, "n_samples_seen_"):
            return self.fit(X)
        columns, updated = self._read(X, min_rows=1), copy.copy(self)
        self._numbers(columns)
        counts = np.full(columns.width, self.n_samples_seen_, np.float64)
        fields = counts, self.mean_, self.var_, self.data_min_, self.data_max_
        before = Summary(*(torch.tensor(field, device=columns.numbers.device) for field in fields))
        updated._store(columns, before.merged(columns.summary()))
        self.__dict__ = updated.__dict__
        return self

    def inverse_transform(self, X: Any) -> Any:
        """Return the values that `transform` maps to `X`."""
        columns = self._read(X)
        centre, factor, offset = self._map()
        with columns.naming_inf():
            return columns.like(affine(columns.numbers, offset, 1 / factor, centre))

    def _learn(self, columns: Columns) -> None:
        self._store(columns, columns.summary())

    def _store(self, columns: Columns, summary: Summary) -> None:
        counts, self.mean_, self.var_, self.data_min_, self.data_max_ = (
            field.numpy(force=True).copy() for field in summary
        )
        self.n_samples_seen_ = int(counts[0]) if np.ptp(counts) == 0 else counts.astype(np.int64)
        with np.errstate(over="ignore", invalid="ignore"):
            self._derive(columns, ~summary.is_constant().numpy(force=True))

    def _check_spreads(self, columns: Columns, spreads: np.ndarray) -> None:
        is_usable = np.isfinite(spreads) & (spreads >= np.finfo(float).tiny)
        if not is_usable.all():
            index = int(is_usable.argmin())
            raise ValueError(
                f"column {columns.name(index)!r} runs from {self.data_min_[index]} to "
                f"{self.data_max_[index]}, a spread that float64 cannot scale: change its unit"
            )

    def _apply(self, columns: Columns) -> Tensor:
        return affine(self._numbers(columns), *self._map())


class StandardScaler(_Scaler):
    """Give each column mean 0 and variance 1. Missing values are ignored, and stay NaN.

    A constant column becomes 0. One that had no values is left as it is.

    Parameters
    ----------
    with_mean, with_std : bool
        Whether to subtract the mean, and whether to divide by the standard deviation.

    Attributes
    ----------
    mean_, var_, scale_, n_samples_seen_
        As in scikit-learn.

    Examples
    --------
    >>> StandardScaler().fit_transform([[1, 14.62], [3, 14.62], [None, 14.62]])
    array([[-1.,  0.],
           [ 1.,  0.],
           [nan,  0.]])
    """

    _parameter_constraints: ClassVar = {"with_mean": ["boolean"], "with_std": ["boolean"]}

    def __init__(self, *, with_mean: bool = True, with_std: bool = True) -> None:
        self.with_mean = with_mean
        self.with_std = with_std

    def _derive(self, columns: Columns, varies: np.ndarray) -> None:
        variances = np.where(varies, self.var_, 1)
        self._check_spreads(columns, variances)
        self.scale_ = np.sqrt(variances)

    def _map(self) -> tuple[Any, Any, Any]:
        centre = np.where(np.isnan(self.mean_), 0, self.mean_) if self.with_mean else 0
        return centre, 1 / self.scale_ if self.with_std else 1, 0


class MinMaxScaler(_Scaler):
    """Map each column's range onto `feature_range`. Missing values are ignored, and stay NaN.

    A constant column becomes the range's lower end.

    Parameters
    ----------
    feature_range : (low, high)
    clip : bool
        Whether to keep new data within `feature_range`.

    Attributes
    ----------
    data_min_, data_max_, data_range_, scale_, min_
        As in scikit-learn.

    Examples
    --------
    >>> MinMaxScaler().fit_transform(torch.tensor([[2.0], [4.0], [10.0]])).T
    tensor([[0.0000, 0.2500, 1.0000]])
    """

    _parameter_constraints: ClassVar = {"feature_range": [tuple, list], "clip": ["boolean"]}

    def __init__(self, feature_range: tuple[float, float] = (0, 1), *, clip: bool = False) -> None:
        self.feature_range = feature_range
        self.clip = clip

    def _derive(self, columns: Columns, varies: np.ndarray) -> None:
        ends = self.feature_range
        if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
            raise ValueError(f"feature_range must be (low, high) with low < high, got {ends}")
        self.data_range_ = self.data_max_ - self.data_min_
        ranges = np.where(varies, self.data_range_, 1)
        self._check_spreads(columns, ranges)
        self.scale_ = (ends[1] - ends[0]) / ranges
        self.min_ = ends[0] - self._map()[0] * self.scale_

    def _map(self) -> tuple[Any, Any, Any]:
        # Subtracting first keeps the digits that x * scale_ + min_ would cancel.
        centre = np.where(np.isinf(self.data_min_), 0, self.data_min_)
        return centre, self.scale_, self.feature_range[0]

    def _apply(self, columns: Columns) -> Tensor:
        scaled = super()._apply(columns)
        return scaled.clamp_(*self.feature_range) if self.clip else scaled
