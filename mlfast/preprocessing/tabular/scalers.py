"""`StandardScaler` and `MinMaxScaler`."""

import copy
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.columns.mapping import affine
from mlfast.ops.columns.summary import Summary, are_close
from mlfast.preprocessing.tabular.base import NumberTransformer
from mlfast.preprocessing.tabular.columns import Columns


class _Scaler(NumberTransformer):
    """An affine map of each column. `_learn` adds to what it has learnt before, if anything."""

    _passes_values_on: ClassVar = False
    data_min_: np.ndarray
    data_max_: np.ndarray

    def _map(self) -> tuple[Any, Any, Any]:
        """The centres, factors and offsets."""
        raise NotImplementedError

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows. The result is that of one `fit` on all rows so far."""
        if not hasattr(self, "n_samples_seen_"):
            return self.fit(X)
        columns, updated = self._read(X), copy.copy(self)
        self._check_kinds(columns)
        if len(columns.data) > 0:
            updated._learn(columns)
            updated.date_orders_ = columns.date_orders
        self.__dict__ = updated.__dict__
        return self

    def inverse_transform(self, X: Any) -> Any:
        """Return the values that `transform` maps to `X`."""
        columns = self._read(X)
        centre, factor, offset = self._map()
        with columns.naming_inf():
            restored = affine(columns.numbers, offset, 1 / factor, centre)
        return self._rounded(columns.like(restored), columns)

    def _divisors(self, columns: Columns, spreads: np.ndarray) -> np.ndarray:
        """`spreads`, with 1 for the constant columns."""
        spreads = np.where(are_close(self.data_min_, self.data_max_), 1, spreads)
        is_usable = np.isfinite(spreads) & (spreads >= np.finfo(float).tiny)
        if not is_usable.all():
            index = int(is_usable.argmin())
            raise ValueError(
                f"column {columns.name(index)!r} runs from {self.data_min_[index]} to "
                f"{self.data_max_[index]}, a spread that float64 cannot scale: change its unit"
            )
        return spreads

    def _apply(self, columns: Columns) -> Tensor:
        self._check_kinds(columns)
        return affine(columns.operand, *self._map())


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

    _constraints: ClassVar = {"with_mean": ["boolean"], "with_std": ["boolean"]}

    def __init__(self, *, with_mean: bool = True, with_std: bool = True) -> None:
        self.with_mean = with_mean
        self.with_std = with_std

    def _learn(self, columns: Columns) -> None:
        summary = Summary(*(field.cpu() for field in columns.summary()))
        if hasattr(self, "n_samples_seen_"):
            summary = self._summary().merged(summary)
        counts, self.mean_, self.var_, self.data_min_, self.data_max_ = (
            field.numpy().copy() for field in summary
        )
        self.n_samples_seen_ = int(counts[0]) if np.ptp(counts) == 0 else counts.astype(np.int64)
        self.scale_ = np.sqrt(self._divisors(columns, self.var_))

    def _summary(self) -> Summary:
        counts = np.full_like(self.mean_, self.n_samples_seen_)
        fields = counts, self.mean_, self.var_, self.data_min_, self.data_max_
        return Summary(*map(torch.tensor, fields))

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
    data_min_, data_max_, data_range_, scale_, min_, n_samples_seen_
        As in scikit-learn.

    Examples
    --------
    >>> MinMaxScaler().fit_transform(torch.tensor([[2.0], [4.0], [10.0]])).T
    tensor([[0.0000, 0.2500, 1.0000]])
    """

    _constraints: ClassVar = {"feature_range": [tuple, list], "clip": ["boolean"]}

    def __init__(self, feature_range: tuple[float, float] = (0, 1), *, clip: bool = False) -> None:
        self.feature_range = feature_range
        self.clip = clip

    def _learn(self, columns: Columns) -> None:
        ends = self.feature_range
        if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
            raise ValueError(f"feature_range must be (low, high) with low < high, got {ends}")
        low, high = (extreme.numpy(force=True) for extreme in columns.extremes())
        self.data_min_ = np.minimum(low, getattr(self, "data_min_", low))
        self.data_max_ = np.maximum(high, getattr(self, "data_max_", high))
        self.n_samples_seen_: int = getattr(self, "n_samples_seen_", 0) + len(columns.data)
        self.data_range_ = self.data_max_ - self.data_min_
        self.scale_ = (ends[1] - ends[0]) / self._divisors(columns, self.data_range_)
        self.min_ = ends[0] - self._map()[0] * self.scale_

    def _map(self) -> tuple[Any, Any, Any]:
        # Subtracting first keeps the digits that x * scale_ + min_ would cancel.
        centre = np.where(np.isinf(self.data_min_), 0, self.data_min_)
        return centre, self.scale_, self.feature_range[0]

    def _apply(self, columns: Columns) -> Tensor:
        scaled = super()._apply(columns)
        return scaled.clamp_(*self.feature_range) if self.clip else scaled
