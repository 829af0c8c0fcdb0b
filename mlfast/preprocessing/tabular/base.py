"""scikit-learn's protocol, for transformers that match columns by name."""

import copy
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from mlfast.ops.precision import working_dtype
from mlfast.preprocessing.tabular.columns import Columns
from mlfast.preprocessing.tabular.dates import Order
from mlfast.sklearn_internals import Estimator


class TableTransformer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Subclasses write `_learn` and `_apply`. An error leaves a transformer as it was."""

    _kept_dtypes: ClassVar[list[str]] = ["float64", "float32"]

    def _learn(self, columns: Columns) -> None:
        raise NotImplementedError

    def _apply(self, columns: Columns) -> Tensor:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from `X`: an array, a tensor, or a DataFrame of pandas, Polars or Arrow."""
        return self._fit(Columns(X))

    def transform(self, X: Any) -> Any:
        """Apply what was learnt. A tensor gives a tensor on its device, and all else an array."""
        return self._transform(self._read(X))

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """`fit` and then `transform`, reading `X` once."""
        columns = Columns(X)
        return self._fit(columns)._transform(columns)

    def _fit(self, columns: Columns) -> Self:
        self._check_parameters()
        fitted = copy.copy(self)
        fitted.__dict__ = {key: value for key, value in vars(self).items() if key[-1] != "_"}
        fitted.n_features_in_ = columns.width
        if columns.names is not None:
            columns.find(columns.names)  # refuses a name that is used twice
            fitted.feature_names_in_ = np.array(columns.names, object)
        fitted._learn(columns)
        fitted.date_orders_ = columns.date_orders
        self.__dict__ = fitted.__dict__
        return self

    def _transform(self, columns: Columns) -> Any:
        with columns.naming_inf():
            return columns.like(self._apply(columns))

    def _read(self, X: Any) -> Columns:
        """The columns that were fitted on: by name where both tables have names."""
        check_is_fitted(self)
        columns = Columns(X, min_rows=0)
        if hasattr(self, "feature_names_in_"):
            names = self.feature_names_in_.tolist()
            if columns.names is None:
                columns.names = names
            elif columns.names != names:
                columns = columns.take(columns.find(names))
        if columns.width != self.n_features_in_:
            raise ValueError(
                f"X has {columns.width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        columns.assume_date_orders(self.date_orders_)
        return columns

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "n_features_in_" in state and "date_orders_" not in state:
            self.date_orders_: dict[int, Order] = {}  # format 1 read no date that has an order

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = self._kept_dtypes
        tags.input_tags.allow_nan = True
        return tags


class NumberTransformer(TableTransformer):
    """Takes numbers and booleans, and dates and durations as seconds."""

    _passes_values_on: ClassVar = True

    def _fit(self, columns: Columns) -> Self:
        super()._fit(columns)
        self.time_columns_ = columns.time_columns
        return self

    def _transform(self, columns: Columns) -> Any:
        return self._rounded(super()._transform(columns), columns)

    def _rounded(self, result: Any, columns: Columns) -> Any:
        """Round what an integer tensor gave to the default dtype, unless that alters its values."""
        if not columns.is_tensor or columns.data.is_floating_point():
            return result
        dtype = working_dtype(columns.data)
        if self._passes_values_on and not torch.equal(columns.numbers.to(dtype), columns.numbers):
            return result
        return result.to(dtype)

    def _check_kinds(self, columns: Columns) -> None:
        """Refuse a number in place of a date, as its unit is unknown, and the reverse."""
        for index in self.time_columns_ | columns.time_columns:
            before, now = (
                times.get(index, "numbers") for times in (self.time_columns_, columns.time_columns)
            )
            is_typed = not isinstance(columns.data, Tensor)
            if before != now and is_typed and not columns.numbers[:, index].isnan().all():
                raise ValueError(
                    f"column {columns.name(index)!r} held {before} when fitted, but now holds "
                    f"{now} such as {columns.data.iloc[:, index].dropna().iloc[0]}"
                )

    def _numbers(self, columns: Columns) -> Tensor:
        self._check_kinds(columns)
        return columns.numbers

    def _finite_numbers(self, columns: Columns) -> Tensor:
        """`_numbers`, for uses that would not notice Inf by themselves."""
        if len(columns.data) > 0:
            columns.extremes()
        return self._numbers(columns)
