"""Tables so small that a fit is mostly the cost of its calls, which in NumPy is a fifth of torch's.

All but the smallest products stay in torch, as NumPy's would wake a second thread pool.
"""

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.eigh_sign import TIE_IN_EPS
from mlfast.tables import Table

_TIED = 1 - TIE_IN_EPS * np.finfo(np.float64).eps


def is_in_memory(table: Table) -> bool:
    """Whether `centred` takes it."""
    return not table.is_sparse and table.device.type == "cpu"


@np.errstate(all="ignore")  # the caller finds what is not finite
def centred(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first row, the way from there to the mean, and the rows minus the mean, in float64.

    Subtracting a row first loses no digits, and makes a constant column 0.
    """
    values = table.dense().to(torch.float64, copy=True).numpy() if table.is_tensor else table.values
    origin, order = np.array(values[0], np.float64), "F" if table.n > table.d else "C"
    rows = np.subtract(values, origin, dtype=np.float64, order=order)  # type: ignore[call-overload]
    rows -= (offset := rows.sum(0) / table.n)
    return origin, offset, rows


def tiny_pairs(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`leading_pairs` of a finite float64 matrix on the CPU."""
    values, vectors = np.linalg.eigh(matrix.numpy())
    sizes = np.abs(rows := vectors.T[::-1][:k])
    leaders = rows[range(k), (sizes >= _TIED * sizes.max(1, keepdims=True)).argmax(1)]
    return torch.from_numpy(values[::-1][:k].copy()), torch.from_numpy(
        rows * np.sign(leaders)[:, None]
    )
