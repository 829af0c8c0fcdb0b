"""Matches a DataFrame's columns to those that a model was trained on."""

from typing import Any


def _features(data: Any) -> Any:
    return data[0] if isinstance(data, (tuple, list)) and data else data


def feature_names(data: Any) -> list[Any] | None:
    """The column names of `x` or `(x, y)`, if it has any."""
    columns = getattr(_features(data), "columns", None)
    return None if columns is None else list(columns)


def by_feature_names(data: Any, names: list[Any] | None) -> Any:
    """`data`, with the columns of `x` in the order of `names`."""
    found = feature_names(data)
    if names is None or found is None or found == names:
        return data
    if set(found) != set(names) or len(set(names)) < max(len(found), len(names)):
        raise ValueError(f"x must have the columns that fit was given, {names}, got {found}")
    x = _features(data)
    return x[names] if x is data else (x[names], *data[1:])
