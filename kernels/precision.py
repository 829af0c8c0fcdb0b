"""The precision that the products of a thread's plans may have."""

import threading
from collections.abc import Callable
from typing import Any

HIGHEST, HIGH = "highest", "high"


class _Planning(threading.local):
    def __init__(self) -> None:
        self.precision = HIGHEST


planning = _Planning()


def check_precision(precision: object) -> str:
    """Return it, if it is one of the two names."""
    if not isinstance(precision, str) or precision not in (HIGHEST, HIGH):
        error = ValueError if isinstance(precision, str) else TypeError
        raise error(f"precision must be {HIGHEST!r} or {HIGH!r}, got {precision!r}")
    return precision


def call_in[Result](precision: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Under `HIGH`, a float32 layer may take an algorithm that rounds its factors to 16 bits."""
    previous, planning.precision = planning.precision, precision
    try:
        return function(*arguments)
    finally:
        planning.precision = previous
