"""`CategoricalEncoder`."""

import collections
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mlfast.preprocessing.folding import fold
from mlfast.preprocessing.tabular.base import TableTransformer
from mlfast.preprocessing.tabular.codes import Codes, spelling, typed_spelling
from mlfast.preprocessing.tabular.columns import Columns, infinite_value
from mlfast.preprocessing.tabular.values import declared_categories, distinct
from mlfast.sklearn_internals import Interval, StrOptions

_MOST_UNASKED = 1000  # one-hot columns: an identifier would make the output quadratic in the rows
_DECIMAL = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")
_TYPED_IN_FORMAT_1 = re.compile(r"(?i)-?(0|[1-9]\d*)(\.\d*[1-9])?|true|false")


def _finite_distinct(name: str, column: Any) -> tuple[np.ndarray, np.ndarray]:
    codes, values = distinct(name, column)
    for index, value in enumerate(values):
        if isinstance(value, (float, np.floating)) and math.isinf(value):
            raise infinite_value(name, float(value), int(np.argmax(codes == index)))
    return codes, values


def _in_order(key: str) -> tuple[float, str]:
    return float(key) if _DECIMAL.fullmatch(key) else math.inf, key


def unique_names(names: Iterable[str]) -> np.ndarray:
    """`names`, in which a repeat gets the first of `_2`, `_3`, … that makes it a new name."""
    names = list(names)
    taken, last_suffix = set(names), dict[str, int]()
    for index, name in enumerate(names):
        while name in last_suffix and names[index] in taken:
            last_suffix[name] += 1
            names[index] = f"{name}_{last_suffix[name]}"
        last_suffix.setdefault(name, 1)
        taken.add(names[index])
    return np.array(names, object)


class CategoricalEncoder(TableTransformer):
    """Turn each column's values into one-hot columns or into numbers.

    Text is compared by its spelling, so "250" and "250.0" are two categories. A number, boolean or
    date is compared by value, also with text, so 1, 1.0 and "1" are one. A categorical dtype keeps
    its declared categories and their order. A missing value, and one that the training data did
    not have, gets no one-hot column, or the number after the last category's.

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
    typed_categories_ : list of lists of str or None
        None for a category that came as text, and for any other its value with all digits.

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
        """Return the outputs' names: `column_category` for one-hot columns, made unique."""
        return unique_names(self._names(super().get_feature_names_out(input_features)))

    def _names(self, inputs: np.ndarray) -> list[str]:
        if self.encoding == "ordinal":
            return inputs.tolist()
        pairs = zip(inputs, self.categories_, strict=True)
        return [f"{name}_{value}" for name, known in pairs for value in known]

    def _categories(self, name: str, column: Any) -> tuple[list[str], list[str | None]]:
        codes, values = _finite_distinct(name, column)
        declared, is_ordered = declared_categories(name, column)
        spellings = [*map(spelling, [*values, *declared])]
        counts = np.bincount(codes[codes >= 0], minlength=len(spellings)).tolist()
        # Levels that someone has ranked are apart even if only their case tells them so.
        keys = spellings if is_ordered else [fold(text, self.ignore_case) for text in spellings]

        totals, usual = collections.Counter[str](), dict[str, str]()
        for index in sorted(range(len(keys)), key=lambda i: (-counts[i], spellings[i])):
            totals[keys[index]] += counts[index]
            usual.setdefault(keys[index], spellings[index])
        if self.max_categories is None and self.encoding == "onehot" and len(usual) > _MOST_UNASKED:
            raise ValueError(
                f"column {name!r} has {len(usual)} different values, such as {spellings[0]!r}: "
                "leave it out, or set max_categories or encoding='ordinal'"
            )
        kept = set(sorted(totals, key=lambda key: (-totals[key], key))[: self.max_categories])
        order = dict.fromkeys(keys[len(values) :]) or sorted(kept, key=_in_order)
        chosen = [key for key in order if key in kept]
        pairs = zip(keys, map(typed_spelling, [*values, *declared]), strict=True)
        typed = {key: digits for key, digits in pairs if digits is not None}
        return [usual[key] for key in chosen], [typed.get(key) for key in chosen]

    def _learn(self, columns: Columns) -> None:
        learnt = [self._categories(*pair) for pair in columns.series()]
        self.categories_ = [spellings for spellings, _ in learnt]
        self.typed_categories_ = [typed for _, typed in learnt]

    def _indices(self, position: int, name: str, column: Any) -> np.ndarray:
        known = Codes(
            self.categories_[position], self.typed_categories_[position], self.ignore_case
        )
        codes, values = _finite_distinct(name, column)
        found = [known.find(name, value) for value in values]
        return np.array([*found, len(known.spellings)], np.int64)[codes]

    def _apply(self, columns: Columns) -> Tensor:
        indices = [self._indices(index, *pair) for index, pair in enumerate(columns.series())]
        if self.encoding == "ordinal":
            return torch.from_numpy(np.stack(indices, 1))
        starts = np.cumsum([0, *map(len, self.categories_)])
        out = np.zeros((len(columns.data), starts[-1]), np.float32)
        for index, start, stop in zip(indices, starts[:-1], starts[1:], strict=True):
            rows = np.flatnonzero(index < stop - start)
            out[rows, start + index[rows]] = 1
        return torch.from_numpy(out)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "categories_" in state and "typed_categories_" not in state:
            # Format 1 took text for a number or a boolean wherever it was spelt like one.
            self.typed_categories_ = [
                [text if _TYPED_IN_FORMAT_1.fullmatch(text) else None for text in known]
                for known in self.categories_
            ]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        return tags
