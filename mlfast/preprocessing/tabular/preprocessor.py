"""`TablePreprocessor`: from a table as it was read to a matrix to train on."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mlfast.preprocessing.tabular.base import NumberTransformer, TableTransformer
from mlfast.preprocessing.tabular.categories import CategoricalEncoder, unique_names
from mlfast.preprocessing.tabular.columns import Columns
from mlfast.preprocessing.tabular.filters import ConstantFilter, IQRFilter
from mlfast.preprocessing.tabular.missing import Imputer
from mlfast.preprocessing.tabular.scalers import MinMaxScaler, StandardScaler
from mlfast.preprocessing.tabular.values import holds_categories
from mlfast.sklearn_internals import StrOptions

_SCALERS = {"standard": StandardScaler, "minmax": MinMaxScaler}


def _applied(step: TableTransformer, columns: Columns) -> Columns:
    with columns.naming_inf():
        return columns.holding(step._apply(columns))


class TablePreprocessor(TableTransformer):
    """Impute and scale the numbers of a table, and encode its categories.

    Text and categorical dtypes are categories. Booleans, dates and durations are numbers, and so is
    text whose dates can be read one way only. Other text that looks like numbers or dates raises.
    The output has the numbers first. Rows without any value do not affect the fit, and `transform`
    keeps every row.

    Parameters
    ----------
    categorical : names or positions, optional
        Further columns to take as categories, such as postal codes.
    outlier_factor : float, optional
        Clip outliers first, with this `factor` of `IQRFilter`.
    impute : {"median", "mean", "most_frequent", "constant"}
    fill_value : float
        As in `Imputer`.
    scale : {"standard", "minmax"} or None
    encoding, max_categories, ignore_case
        As in `CategoricalEncoder`.
    drop_constant : bool
        Drop the outputs that are constant on the training data.
    dtype : {"float32", "float64"}
        Of the output.

    Attributes
    ----------
    number_columns_, category_columns_ : lists of int
        Positions among the fitted columns.
    empty_columns_ : list of int
        Those that had no value to learn from. Each gives a constant, whatever it holds later.
    number_steps_ : list
        The fitted `IQRFilter`, `Imputer` and scaler, as far as they are used.
    encoder_ : CategoricalEncoder or None
    constant_filter_ : ConstantFilter or None

    Examples
    --------
    >>> TablePreprocessor().fit_transform([[1, "red"], [3, "green"], [None, None]])
    array([[-1.,  0.,  1.],
           [ 1.,  1.,  0.],
           [ 0.,  0.,  0.]], dtype=float32)
    """

    _constraints: ClassVar = {
        **CategoricalEncoder._constraints,
        "categorical": ["array-like", str, None],
        "outlier_factor": [*IQRFilter._constraints["factor"], None],
        "impute": Imputer._constraints["strategy"],
        "fill_value": Imputer._constraints["fill_value"],
        "scale": [StrOptions(set(_SCALERS)), None],
        "drop_constant": ["boolean"],
        "dtype": [StrOptions({"float32", "float64"})],
    }
    _kept_dtypes: ClassVar = []

    def __init__(
        self,
        *,
        categorical: Sequence[str | int] | None = None,
        outlier_factor: float | None = None,
        impute: str = "median",
        fill_value: float = 0.0,
        scale: str | None = "standard",
        encoding: str = "onehot",
        max_categories: int | None = None,
        ignore_case: bool = True,
        drop_constant: bool = False,
        dtype: str = "float32",
    ) -> None:
        self.categorical = categorical
        self.outlier_factor = outlier_factor
        self.impute = impute
        self.fill_value = fill_value
        self.scale = scale
        self.encoding = encoding
        self.max_categories = max_categories
        self.ignore_case = ignore_case
        self.drop_constant = drop_constant
        self.dtype = dtype

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the outputs' names, made unique."""
        inputs = super().get_feature_names_out(input_features)
        encoded = self.encoder_._names(inputs[self.category_columns_]) if self.encoder_ else []
        names = unique_names([*inputs[self.number_columns_], *encoded])
        return names if self.constant_filter_ is None else names[self.constant_filter_.support_]

    def _split(self, columns: Columns) -> tuple[list[int], list[int]]:
        """The positions of the numbers and of the categories."""
        categories = set(columns.find([] if self.categorical is None else self.categorical))
        if not isinstance(columns.data, Tensor):
            for index, series in enumerate(columns.series()):
                if index in categories or holds_categories(*series):
                    categories.add(index)
        return sorted(set(range(columns.width)) - categories), sorted(categories)

    def _learn(self, columns: Columns) -> None:
        self.number_columns_, self.category_columns_ = self._split(columns)
        is_filled = ~columns.is_empty_row()
        if not is_filled.any():
            raise ValueError("X must have a value, but all are missing")
        rows = slice(None) if is_filled.all() else is_filled

        self.number_steps_ = list[NumberTransformer]()
        self.empty_columns_ = list[int]()
        if self.number_columns_:
            self._learn_numbers(columns.take(self.number_columns_), rows)

        self.encoder_: CategoricalEncoder | None = None
        if self.category_columns_:
            self.encoder_ = CategoricalEncoder(
                self.encoding, max_categories=self.max_categories, ignore_case=self.ignore_case
            )._fit(columns.take(self.category_columns_))

        self.constant_filter_: ConstantFilter | None = None
        if self.drop_constant:
            self.constant_filter_ = ConstantFilter().fit(self._apply(columns)[rows])

    def _learn_numbers(self, numbers: Columns, filled_rows: Tensor | slice) -> None:
        low, high = numbers.extremes()
        self.empty_columns_ = list(itertools.compress(self.number_columns_, (low > high).tolist()))
        if self.outlier_factor is not None:
            self.number_steps_.append(IQRFilter(self.outlier_factor)._fit(numbers))
            numbers = _applied(self.number_steps_[-1], numbers)
        self.number_steps_.append(Imputer(self.impute, fill_value=self.fill_value)._fit(numbers))
        if self.scale is not None:
            imputed = self.number_steps_[-1]._apply(numbers)[filled_rows]
            self.number_steps_.append(_SCALERS[self.scale]()._fit(numbers.holding(imputed)))

    def _apply(self, columns: Columns) -> Tensor:
        numbers = columns.blanked(self.empty_columns_).take(self.number_columns_)
        for step in self.number_steps_:
            numbers = _applied(step, numbers)
        parts = [numbers.numbers] if self.number_steps_ else []
        if self.encoder_ is not None:
            parts.append(self.encoder_._apply(columns.take(self.category_columns_)))
        parts = [part.to(parts[0].device, getattr(torch, self.dtype)) for part in parts]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        kept = self.constant_filter_
        return out if kept is None else out[:, torch.tensor(kept.support_)]
