"""`CategoricalEncoder`."""

import collections
import datetime
import math
import numbers
import re
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mlfast.preprocessing.folding import fold
from mlfast.preprocessing.tabular.base import TableTransformer
from mlfast.preprocessing.tabular.columns import Columns, infinite_value
from mlfast.preprocessing.tabular.values import distinct, pandas
from mlfast.sklearn_internals import Interval, StrOptions

_MOST_UNASKED = 1000  # one-hot columns: an identifier would make the output quadratic in the rows
_DECIMAL = re.compile(r"-?\d+(\.\d+)?")
_TRUTH = {"true": "1", "false": "0"}


def _spelling(value: Any) -> str:
    """A value as text, the same whichever dtype held it."""
    if isinstance(value, (datetime.date, np.datetime64)):
        return str(pandas().Timestamp(value)).removesuffix(" 00:00:00")
    if isinstance(value, (float, np.floating)) and value.is_integer():
        return str(int(value))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def _spellings(name: str, column: Any) -> tuple[np.ndarray, list[str]]:
    codes, values = distinct(name, column)
    for index, value in enumerate(values):
        if isinstance(value, (float, np.floating)) and math.isinf(value):
            raise infinite_value(name, float(value), int(np.argmax(codes == index)))
    return codes, [*map(_spelling, values)]


def _in_order(key: str) -> tuple[float, str]:
    return float(key) if _DECIMAL.fullmatch(key) else math.inf, key


class CategoricalEncoder(TableTransformer):
    """Turn each column's values into one-hot columns or into numbers.

    Values are compared as text, so 1, 1.0 and "1" are one category. A missing value, and one that
    the training data did not have, gets no one-hot column, or the number after the last category's.

    Parameters
    ----------
    encoding : {"onehot", "ordinal"}
        Float32 columns of 0 and 1, or an int64 column of indices into `categories_`.
    max_categories : int, optional
        Keep this many of a column's most frequent values, and treat the others as unseen. Without
        it, a column of over 1,000 values is too many for "onehot", and raises.
    ignore_case : bool
        Whether "male" and "MALE" are one category. Spaces around a value never count.

    Attributes
    ----------
    categories_ : list of lists of str
        Each column's categories, in order, each in its most frequent spelling.

    Examples
    --------
    >>> encoder = CategoricalEncoder().fit([["red"], ["green"]])
    >>> encoder.transform([["Red "], ["blue"]])
    array([[0., 1.],
           [0., 0.]], dtype=float32)
    """

    _constraints: ClassVar = {
        "encoding": [StrOptions({"onehot", "ordinal"})],
        "max_categories": [Interval(numbers.Integral, 1, None, closed="left"), None],
        "ignore_case": ["boolean"],
    }
    _kept_dtypes: ClassVar = []

    def __init__(
        self,
        encoding: str = "onehot",
        *,
        max_categories: int | None = None,
        ignore_case: bool = True,
    ) -> None:
        self.encoding = encoding
        self.max_categories = max_categories
        self.ignore_case = ignore_case

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the outputs' names: `column_category` for one-hot columns."""
        names = super().get_feature_names_out(input_features)
        if self.encoding == "ordinal":
            return names
        pairs = zip(names, self.categories_, strict=True)
        return np.array([f"{name}_{value}" for name, known in pairs for value in known], object)

    def _key(self, spelling: str) -> str:
        key = fold(spelling, self.ignore_case)
        return _TRUTH.get(key.lower(), key)

    def _categories(self, name: str, column: Any) -> list[str]:
        codes, spellings = _spellings(name, column)
        counts = np.bincount(codes[codes >= 0]).tolist()
        totals, usual = collections.Counter[str](), dict[str, str]()
        for negated, spelling in sorted(zip((-c for c in counts), spellings, strict=True)):
            key = self._key(spelling)
            totals[key] -= negated
            usual.setdefault(key, spelling)
        if self.max_categories is None and self.encoding == "onehot" and len(usual) > _MOST_UNASKED:
            raise ValueError(
                f"column {name!r} has {len(usual)} different values, such as {spellings[0]!r}: "
                "leave it out, or set max_categories or encoding='ordinal'"
            )
        kept = sorted(totals, key=lambda key: (-totals[key], key))[: self.max_categories]
        return [usual[key] for key in sorted(kept, key=_in_order)]

    def _learn(self, columns: Columns) -> None:
        self.categories_ = [self._categories(*pair) for pair in columns.series()]

    def _indices(self, known: list[str], name: str, column: Any) -> np.ndarray:
        places = {self._key(spelling): index for index, spelling in enumerate(known)}
        codes, spellings = _spellings(name, column)
        found = [places.get(self._key(spelling), len(known)) for spelling in spellings]
        return np.array([*found, len(known)], np.int64)[codes]

    def _apply(self, columns: Columns) -> Tensor:
        pairs = zip(self.categories_, columns.series(), strict=True)
        indices = [self._indices(known, *series) for known, series in pairs]
        if self.encoding == "ordinal":
            return torch.from_numpy(np.stack(indices, 1))
        starts = np.cumsum([0, *map(len, self.categories_)])
        out = np.zeros((len(columns.data), starts[-1]), np.float32)
        for index, start, stop in zip(indices, starts[:-1], starts[1:], strict=True):
            rows = np.flatnonzero(index < stop - start)
            out[rows, start + index[rows]] = 1
        return torch.from_numpy(out)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        return tags
