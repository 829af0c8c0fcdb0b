"""Checks that several models share."""

from collections.abc import Iterable
from typing import Any

from mlfast.ops.checks import check_count


def check_widths(name: str, widths: int | Iterable[int]) -> tuple[int, ...]:
    """Require one positive integer or several."""
    listed = widths if isinstance(widths, Iterable) else [widths]
    return tuple(check_count(name, width, 1) for width in listed)


def check_dropout(dropout: float) -> float:
    """Require a share that leaves some units on."""
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, got {dropout}")
    return float(dropout)


def check_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """Require one of `choices`, in any letter case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value.lower()
