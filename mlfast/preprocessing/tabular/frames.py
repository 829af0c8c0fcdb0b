"""Tables of every library as pandas DataFrames or matrices, with no value rounded on the way."""

import re
import sys
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_array
from torch import Tensor

from mlfast.arrays import check_unmasked
from mlfast.preprocessing.tabular.values import pandas

#: Float64 holds every integer up to this one.
LARGEST_EXACT = 2**53

_SEPARATORS = ";\t|,"
_SAMPLED_ROWS = 100


def _is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def is_frame(X: Any) -> bool:
    """Whether this is a DataFrame of pandas."""
    return _is_a(X, "pandas", "DataFrame")


def _from_polars(column: Any) -> Any:
    """Polars' own `to_pandas` needs Arrow, and makes floats of integers that have gaps."""
    if _is_a(column.dtype, "polars", "Enum"):
        return pandas().Categorical(column.to_list(), [*column.dtype.categories], ordered=True)
    if _is_a(column.dtype, "polars", "Categorical"):
        return pandas().Categorical(column.to_list())
    if column.dtype.is_nested() or str(column.dtype).endswith("Int128"):  # which NumPy lacks
        return pandas().Series(column.to_list(), dtype=object)
    if column.dtype.is_integer() and column.has_nulls():
        integers, gaps = column.fill_null(0).to_numpy(), column.is_null().to_numpy()
        return pandas().arrays.IntegerArray(integers, gaps)
    return column.to_numpy()


def _with_categoricals(frame: Any) -> Any:
    """Arrow's dictionaries as categoricals. An unordered one only lists values as they came."""
    for index, dtype in enumerate(frame.dtypes.tolist()):
        if _is_a(getattr(dtype, "pyarrow_dtype", None), "pyarrow", "DictionaryType"):
            column = sys.modules["pyarrow"].array(frame.iloc[:, index])
            values = column.to_pandas().array if column.type.ordered else column.to_pylist()
            frame = frame.copy(deep=False)
            frame.isetitem(index, pandas().Categorical(values))
    return frame


def _kept_in_arrow(kind: Any) -> Any:
    """A dtype for the types that Arrow's `to_pandas` would round or take for declared."""
    types = sys.modules["pyarrow"].types
    return (
        pandas().ArrowDtype(kind) if types.is_integer(kind) or types.is_dictionary(kind) else None
    )


def _as_frame(X: Any) -> Any:
    if _is_a(X, "polars", "DataFrame"):
        return pandas().DataFrame({column.name: _from_polars(column) for column in X}, copy=False)
    if _is_a(X, "pyarrow", "Table", "RecordBatch"):
        return X.to_pandas(types_mapper=_kept_in_arrow)
    return X.to_pandas() if hasattr(X, "to_pandas") else X


def _check_separator(frame: Any) -> None:
    """Refuse a table whose header and rows still hold the separator of their file."""
    labels = frame.columns
    if len(frame) == 0 or len(labels) == 0:
        return
    if re.fullmatch("sep=.?", str(labels[0])):
        raise ValueError("X has Excel's line 'sep=' as its header: read the file with skiprows=1")
    has_no_header = len(labels) == 1 and not isinstance(labels[0], str)
    for separator in _SEPARATORS:
        # A comma is prose before a space, and may be a decimal mark where no header has one.
        in_names = all(separator in str(label).replace(", ", "") for label in labels)
        if not in_names and not (has_no_header and separator != ","):
            continue
        # Where rows have more fields than the header, pandas has put the first in the index.
        rows = frame.head(_SAMPLED_ROWS).dropna(how="all").itertuples(name=None)
        counts = [sum(str(field).count(separator) for field in row) for row in rows]
        least = sum(str(label).count(separator) for label in labels)
        if has_no_header:
            is_unsplit = len(set(counts)) == 1 and counts[0] > 0
        else:
            is_unsplit = 2 * sum(count >= least for count in counts) > len(counts)
        if is_unsplit:
            raise ValueError(
                f"X seems to have been read with the wrong separator, as column {labels[0]!r} has "
                f"{separator!r} in its rows: read the file with sep={separator!r}, or give the "
                "column a name without it"
            )


def frame_or_matrix(X: Any) -> tuple[Any, bool]:
    """A DataFrame, or what `Table` takes. Also whether the columns' labels are the user's."""
    X = _as_frame(X)
    if is_frame(X):
        _check_separator(X)
        return _with_categoricals(X), True
    if isinstance(X, Tensor) or scipy.sparse.issparse(X):
        return X, False
    array, is_list = np.asanyarray(X), not isinstance(X, np.ndarray)
    if is_list:  # whose rows have lost any masks
        check_unmasked("X", X)
    if array.dtype.names:
        return pandas().DataFrame(array), True
    # NumPy makes text of a list's numbers beside a string, and floats of them beside a float.
    may_be_rounded = is_list and array.dtype.kind == "f" and (abs(array) >= LARGEST_EXACT).any()
    if array.dtype.kind in "biufc" and not np.ma.is_masked(array) and not may_be_rounded:
        return np.asarray(array), False
    if is_list:
        array = np.array(X, object)
    elif array.dtype.kind in "iu":  # masked, which pandas would make floats of
        array = array.astype(object)
    check_array(array, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X")
    return pandas().DataFrame(array), False
