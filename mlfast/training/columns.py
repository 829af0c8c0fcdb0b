"""Reads the parts of some rows as tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from mlfast.arrays import as_tensor, check_finite


def is_array(values: Any) -> bool:
    """Whether `values` is an array, a tensor or a DataFrame, with rows."""
    return getattr(values, "ndim", 0) > 0


class Columns:
    """The parts of a row: one, after which any labels are ignored, or inputs and targets.

    `prepare` converts some rows' columns for the model, or raises.
    """

    def __init__(self, names: tuple[str, ...], prepare: Callable[..., Sequence[Tensor]]) -> None:
        self.names, self.prepare, self.has_targets = names, prepare, len(names) > 1

    def are_columns(self, data: Any) -> bool:
        """Whether `data`, which is in memory, lists columns and not rows."""
        is_pair = isinstance(data, tuple) and len(data) in (1, 2) and is_array(data[0])
        return is_pair or self.has_targets

    def are_inputs(self, collated: list[Tensor]) -> bool:
        """Whether these came from rows that hold several inputs, and not one that is a list."""
        return False

    def parts(self, data: Any) -> Mapping[str, Any]:
        """The columns that are used, by the names that errors give them."""
        parts = data if isinstance(data, (tuple, list)) and data else (data,)
        return dict(zip(self.names, parts, strict=False))

    def read(self, data: Any) -> Sequence[Tensor]:
        """Return the checked columns of a batch, or of all rows."""
        columns = {name: as_tensor(name, part) for name, part in self.parts(data).items()}
        for name, column in columns.items():
            if column.ndim == 0 or len(column) == 0:
                raise ValueError(
                    f"{name} must have at least one row, got shape {tuple(column.shape)}"
                )
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"{' and '.join(lengths)} must have equal lengths, got {lengths}")
        return self.prepare(*columns.values())


def place(name: str, values: Tensor, like: Tensor) -> Tensor:
    """Move `values` to the device of `like` and, if they are floats, to its dtype."""
    values = values.to(like.device, like.dtype if values.is_floating_point() else None)
    check_finite(name, values)
    return row_major(values)


def row_major(values: Tensor) -> Tensor:
    """Copy `values` if they lie column by column, as a DataFrame's do: rows would gather slowly."""
    return values.contiguous() if 0 < values.stride(0) < max(values.stride()) else values
