"""`IQRFilter` and `ConstantFilter`."""

import numbers
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.columns.mapping import repair
from mlfast.ops.columns.order import quantiles
from mlfast.ops.columns.summary import are_close
from mlfast.preprocessing.tabular.base import NumberTransformer
from mlfast.preprocessing.tabular.columns import Columns
from mlfast.preprocessing.tabular.rows import keep_rows
from mlfast.sklearn_internals import Interval, StrOptions


class IQRFilter(NumberTransformer):
    """Find outliers by Tukey's rule. `transform` clips, `flag` marks and `drop` removes them.

    An outlier lies more than `factor` interquartile ranges outside the training data's quartiles.
    A missing value is none, and stays NaN.

    Parameters
    ----------
    factor : float
    zero_iqr : {"keep", "flag"}
        What to make of the other values of a column whose quartiles are equal. In a column of
        mostly zeros they are all of its information, so by default they are kept.

    Attributes
    ----------
    quartiles_ : array of shape (2, d)
        The first and the third, as `numpy.nanquantile` gives them.
    lower_, upper_ : arrays
        The bounds, which are infinite where nothing is an outlier.

    Examples
    --------
    >>> x, y = [[1], [2], [3], [4], [100]], list("abcde")
    >>> outliers = IQRFilter().fit(x)
    >>> outliers.transform(x).T
    array([[1., 2., 3., 4., 7.]])
    >>> outliers.drop(x, y)
    ([[1], [2], [3], [4]], ['a', 'b', 'c', 'd'])
    """

    _constraints: ClassVar = {
        "factor": [Interval(numbers.Real, 0, None, closed="left")],
        "zero_iqr": [StrOptions({"keep", "flag"})],
    }

    def __init__(self, factor: float = 1.5, *, zero_iqr: str = "keep") -> None:
        self.factor = factor
        self.zero_iqr = zero_iqr

    def flag(self, X: Any) -> Any:
        """Return whether each value is an outlier."""
        columns = self._read(X)
        return columns.like(self._is_outlier(columns))

    def drop(self, X: Any, *aligned: Any) -> Any:
        """Return `X`, or `(X, *aligned)`, without the rows that have an outlier."""
        return keep_rows(~self._is_outlier(self._read(X)).any(1), X, *aligned)

    def _learn(self, columns: Columns) -> None:
        quartiles = quantiles(columns.operand, [0.25, 0.75], columns.summary().count)
        first, third = self.quartiles_ = quartiles.numpy(force=True).copy()
        is_open = np.isnan(first) | (are_close(first, third) & (self.zero_iqr == "keep"))
        self.lower_ = np.where(is_open, -np.inf, first - self.factor * (third - first))
        self.upper_ = np.where(is_open, np.inf, third + self.factor * (third - first))

    def _apply(self, columns: Columns) -> Tensor:
        return repair(self._numbers(columns), self.lower_, self.upper_)

    def _is_outlier(self, columns: Columns) -> Tensor:
        x = self._finite_numbers(columns)
        return (x < x.new_tensor(self.lower_)).logical_or_(x > x.new_tensor(self.upper_))


class ConstantFilter(NumberTransformer):
    """Drop the columns that had one value throughout the training data, or none.

    A column with one value and gaps is kept, as the gaps may tell something.

    Attributes
    ----------
    support_ : array of bool
        Which columns are kept.

    Examples
    --------
    >>> ConstantFilter().fit_transform([[1, 5, None], [2, 5, None]])
    array([[1.],
           [2.]])
    """

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the kept columns."""
        return super().get_feature_names_out(input_features)[self.support_]

    def _learn(self, columns: Columns) -> None:
        summary = columns.summary()
        has_gaps = (summary.count > 0) & (summary.count < len(columns.data))
        self.support_ = (has_gaps | ~summary.is_constant()).numpy(force=True)

    def _apply(self, columns: Columns) -> Tensor:
        return self._finite_numbers(columns)[:, torch.tensor(self.support_)]
