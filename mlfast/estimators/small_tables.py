"""Tables so small that a fit is mostly the cost of its calls, which in NumPy is a fifth of torch's.

Products stay in torch, as NumPy's would wake a second thread pool.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.tables import Table


class Centred(NamedTuple):
    """A table in float64."""

    origin: Tensor  # its first row, whose subtraction loses no digits and makes a constant column 0
    offset: Tensor  # from there to the mean
    rows: Tensor  # minus the mean


def is_in_memory(table: Table) -> bool:
    """Whether `centred` takes it."""
    return not table.is_sparse and table.device.type == "cpu"


@np.errstate(all="ignore")  # the caller finds what is not finite
def centred(table: Table) -> Centred:
    """A copy of it, with the longer side contiguous."""
    values = table.dense().to(torch.float64, copy=True).numpy() if table.is_tensor else table.values
    origin = np.array(values[0], np.float64)
    order = "F" if table.n > table.d else "C"
    rows = np.subtract(values, origin, dtype=np.float64, order=order)
    rows -= (offset := rows.sum(0) / table.n)
    return Centred(*map(torch.from_numpy, (origin, offset, rows)))
