"""What `fit` learns of the data's form.

The notes are attributes of the model, so that they go wherever it is copied or saved.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from mlfast.training.history import History

ALL = COLUMNS, CLASSES, INPUTS = "feature_names_in_", "classes_", "input_names_"


def read(model: nn.Module, note: str) -> list[Any] | None:
    """One of the model's notes, if it has it."""
    values = getattr(model, note, None)
    return None if values is None else list(values)


def write(model: nn.Module, note: str, values: list[Any] | None) -> None:
    """Set what `read` returns."""
    if values != read(model, note):
        setattr(model, note, values)


@contextlib.contextmanager
def kept_if_untrained(model: nn.Module, history: History) -> Iterator[None]:
    """Give the model its old notes back if the block fails before an epoch is finished."""
    before = {note: read(model, note) for note in ALL}
    try:
        yield
    except Exception:
        for note, values in () if history.epochs else before.items():
            write(model, note, values)
        raise
