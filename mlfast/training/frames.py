"""Matches a DataFrame's columns to those that a model was trained on.

Their names are an attribute of the model, so that they go wherever it is copied or saved. They are
kept as text, which any file can hold.
"""

from typing import Any

from torch import nn

_ATTRIBUTE = "feature_names_in_"


def _features(data: Any) -> Any:
    return data[0] if isinstance(data, (tuple, list)) and data else data


def _names_in(data: Any) -> list[str] | None:
    columns = getattr(_features(data), "columns", None)
    return None if columns is None else list(map(str, columns))


def names_of(model: nn.Module) -> list[str] | None:
    """The columns that `model` was trained on, if they had names."""
    return getattr(model, _ATTRIBUTE, None)


def remember(model: nn.Module, names: list[str] | None) -> None:
    """Set what `names_of` returns."""
    if names != names_of(model):
        setattr(model, _ATTRIBUTE, names)


def names_for_training(model: nn.Module, data: Any) -> list[str] | None:
    """The model's own order stands, unless `data` has other columns."""
    known, found = names_of(model), _names_in(data)
    return known if found is None or sorted(found) == sorted(known or ()) else found


def by_names(data: Any, names: list[str] | None) -> Any:
    """`data`, which is `x` or `(x, y)`, with the columns of `x` in the order of `names`."""
    found = _names_in(data)
    if names is None or found is None or found == names:
        return data
    if set(found) != set(names) or len(set(names)) < max(len(found), len(names)):
        raise ValueError(f"x must have the columns that fit was given, {names}, got {found}")
    x = _features(data)
    labels = dict(zip(found, x.columns, strict=True))
    ordered = x[[labels[name] for name in names]]
    return ordered if x is data else (ordered, *data[1:])
