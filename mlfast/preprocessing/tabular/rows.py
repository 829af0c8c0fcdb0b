"""Dropping rows from a table and from what goes with it."""

from typing import Any

from torch import Tensor

from mlfast.sklearn_internals import take_rows


def keep_rows(is_kept: Tensor, X: Any, *aligned: Any) -> Any:
    """The chosen rows of `X`, or a tuple of those of each argument, each in its own type."""
    rows = is_kept.nonzero()[:, 0].cpu()
    for other in aligned:
        if len(other) != len(is_kept):
            raise ValueError(f"X has {len(is_kept)} rows, but what goes with it has {len(other)}")
    kept = tuple(
        part[rows] if isinstance(part, Tensor) else take_rows(part, rows.numpy())
        for part in (X, *aligned)
    )
    return kept if aligned else kept[0]
