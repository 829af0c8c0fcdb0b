"""Missing values: counting them, dropping their rows and filling them in."""

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from mlfast.ops.columns.mapping import repair
from mlfast.ops.columns.order import modes, quantiles
from mlfast.preprocessing.tabular.base import NumberTransformer
from mlfast.preprocessing.tabular.columns import Columns
from mlfast.preprocessing.tabular.rows import keep_rows
from mlfast.preprocessing.tabular.values import pandas
from mlfast.sklearn_internals import Interval, StrOptions


def missing_report(X: Any) -> Any:
    """Return a DataFrame with each column's number of `missing` values, and their `share`.

    NaN, None, NA, NaT and blank text are missing.

    Examples
    --------
    >>> missing_report([[1, "a"], [None, " "], [3, None], [4, "b"]])
        missing  share
    x0        1   0.25
    x1        2   0.50
    """
    columns = Columns(X, min_rows=0)
    counts = np.count_nonzero(columns.is_missing().numpy(force=True), axis=0)
    report = {"missing": counts, "share": counts / max(len(columns.data), 1)}
    return pandas().DataFrame(report, index=[*map(columns.name, range(columns.width))])


def drop_missing(
    X: Any, *aligned: Any, how: str = "any", columns: Sequence[str | int] | None = None
) -> Any:
    """Drop the rows of `X` that have missing values, and the same rows of the other arguments.

    Parameters
    ----------
    X : table
    *aligned : sequences with an entry for each row
        Labels, for example. They are matched by position.
    how : {"any", "all"}
        Whether one missing value drops a row, or only all of them.
    columns : names or positions, optional
        The columns to look at, if not all.

    Returns
    -------
    `X`, or `(X, *aligned)`, each in the type that it came in.

    Examples
    --------
    >>> drop_missing([[1, 2], [None, 4]], ["cat", "dog"])
    ([[1, 2]], ['cat'])
    """
    if how not in ("any", "all"):
        raise ValueError(f"how must be 'any' or 'all', got {how!r}")
    table = Columns(X, min_rows=0)
    is_missing = (table if columns is None else table.take(table.find(columns))).is_missing()
    return keep_rows(~(is_missing.any(1) if how == "any" else is_missing.all(1)), X, *aligned)


class Imputer(NumberTransformer):
    """Fill in missing values with a statistic of their column in the training data.

    Parameters
    ----------
    strategy : {"mean", "median", "most_frequent", "constant"}
        Of several most frequent values, the smallest is taken.
    fill_value : float
        For "constant", and for a column that had no values: no column is ever dropped.

    Attributes
    ----------
    statistics_ : array
        What each column is filled with.

    Examples
    --------
    >>> Imputer("median").fit_transform([[1, None], [2, None], [9, None], [None, None]]).T
    array([[1., 2., 9., 2.],
           [0., 0., 0., 0.]])
    """

    _constraints: ClassVar = {
        "strategy": [StrOptions({"mean", "median", "most_frequent", "constant"})],
        "fill_value": [Interval(numbers.Real, None, None, closed="neither")],
    }

    def __init__(self, strategy: str = "mean", *, fill_value: float = 0.0) -> None:
        self.strategy = strategy
        self.fill_value = fill_value

    def _learn(self, columns: Columns) -> None:
        summary = columns.summary()
        if self.strategy == "median":
            statistics = quantiles(columns.operand, [0.5], summary.count)[0]
        else:
            statistics = (
                modes(columns.numbers) if self.strategy == "most_frequent" else summary.mean
            )
        is_used = (summary.count > 0) & (self.strategy != "constant")
        self.statistics_ = statistics.where(is_used, float(self.fill_value)).numpy(force=True)

    def _apply(self, columns: Columns) -> Tensor:
        return repair(self._numbers(columns), fill=self.statistics_)
