"""Users' arrays as tensors."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def can_share(array: np.ndarray) -> bool:
    """Whether a tensor can be a view of `array`."""
    is_plain = array.dtype.isnative and array.flags.aligned and array.dtype != np.longdouble
    return is_plain and all(
        stride >= 0 and stride % array.itemsize == 0 for stride in array.strides
    )


def _is_table_of_numbers(values: Any) -> bool:
    """NumPy makes objects of a DataFrame that mixes booleans or nullable columns with others."""
    return hasattr(values, "iloc") and all(kind.kind in "biuf" for kind in np.ravel(values.dtypes))


def check_unmasked(name: str, values: Any) -> None:
    """Refuse a masked array, or a list of them, whose hidden values NumPy would read as data."""
    parts = values if isinstance(values, (list, tuple)) else [values]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise ValueError(f"{name} has masked values: fill them or drop their rows")


def as_tensor(name: str, values: Any) -> Tensor:
    """Convert an array, a list or a DataFrame, for reading only: memory is shared if it can be."""
    if isinstance(values, Tensor):
        return values.detach()
    if type(values) is np.ndarray and values.flags.carray and values.dtype in _FLOATS:
        return torch.from_numpy(values)  # the usual case, for which the steps below take longer
    check_unmasked(name, values)
    array = np.asarray(values)
    if array.dtype == object and _is_table_of_numbers(values):
        array = values.to_numpy(np.float64, na_value=np.nan)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    if not can_share(array):
        array = array.astype(
            np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("="), order="C"
        )
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is read-only
        return torch.from_numpy(array)


def check_finite(name: str, values: Tensor, first_row: int = 0) -> None:
    """Refuse NaN and Inf, naming the first row that has one."""
    if (
        values.is_floating_point()
        and values.numel()
        and not torch.stack(values.aminmax()).isfinite().all()
    ):
        row = int((~values.isfinite()).reshape(len(values), -1).any(1).byte().argmax())
        raise ValueError(f"{name} must be finite, got NaN or inf in row {first_row + row}")
