"""Matches a DataFrame's columns to those that a model was trained on.

Their names are kept as text, which any file can hold.
"""

from typing import Any

from torch import nn

from mlfast.training import notes


def _features(data: Any) -> Any:
    return data[0] if isinstance(data, (tuple, list)) and data else data


def _names_in(data: Any) -> list[str] | None:
    columns = getattr(_features(data), "columns", None)
    return None if columns is None else list(map(str, columns))


def learn_columns(model: nn.Module, train: Any) -> None:
    """Note the columns of `train`. The model's own order stands, unless these are others."""
    found = _names_in(train)
    if found is not None and sorted(found) != sorted(notes.read(model, notes.COLUMNS) or ()):
        notes.write(model, notes.COLUMNS, found)


def by_names(data: Any, model: nn.Module) -> Any:
    """`data`, which is `x` or `(x, y)`, with the columns of `x` in the order that `model` knows."""
    found = _names_in(data)
    if found is None or (names := notes.read(model, notes.COLUMNS)) is None or found == names:
        return data
    if set(found) != set(names) or len(set(names)) < max(len(found), len(names)):
        raise ValueError(f"x must have the columns that fit was given, {names}, got {found}")
    x = _features(data)
    labels = dict(zip(found, x.columns, strict=True))
    ordered = x[[labels[name] for name in names]]
    return ordered if x is data else (ordered, *data[1:])
