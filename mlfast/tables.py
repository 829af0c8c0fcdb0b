"""Arrays, DataFrames, sparse matrices and tensors, as the estimators read and return them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import scipy.sparse
import torch
from sklearn.utils.validation import check_array
from torch import Tensor

from mlfast.arrays import as_tensor, can_share, check_finite, check_unmasked
from mlfast.ops.checks import check_real, check_tensors
from mlfast.ops.precision import working_dtype

BLOCK_VALUES = 1 << 21  # converted at a time


def _check_array(X: Any, min_rows: int, accept_sparse: bool) -> Any:
    """scikit-learn's check, which takes longer than a small fit, unless it has nothing to do."""
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "biuf"
    if is_matrix and len(X) >= min_rows and X.shape[1] > 0:
        return X
    check_unmasked("X", X)  # scikit-learn would drop the mask
    return check_array(
        X,
        accept_sparse="csr" if accept_sparse else False,
        ensure_min_samples=min_rows,
        ensure_all_finite=scipy.sparse.issparse(X),  # dense data is checked as it is read
        input_name="X",
    )


class Table:
    """A checked matrix, which is not copied or converted as a whole."""

    def __init__(self, X: Any, min_rows: int = 1, accept_sparse: bool = True) -> None:
        self.is_tensor = isinstance(X, Tensor)
        if self.is_tensor:
            check_tensors(X=X)
            check_real("X", X)
            if X.ndim != 2 or len(X) < min_rows or X.shape[1] == 0:
                raise ValueError(
                    f"X must be a matrix of at least {min_rows} row(s), got {tuple(X.shape)}"
                )
            self.values, self.dtype, self.device = X, working_dtype(X), X.device
        else:
            self.values = _check_array(X, min_rows, accept_sparse)
            is_single = self.values.dtype.kind == "f" and self.values.dtype.itemsize == 4
            self.dtype, self.device = (
                torch.float32 if is_single else torch.float64,
                torch.device("cpu"),
            )
        self.is_sparse = scipy.sparse.issparse(self.values)
        self.n, self.d = self.values.shape

    def blocks(self, multiple: int = 1) -> Iterator[Tensor]:
        """Dense rows in `dtype`, a few megabytes and a multiple of this many rows at a time."""
        size = multiple * max(BLOCK_VALUES // self.d // multiple, 1)
        for start in range(0, self.n, size):
            block = self.values if size >= self.n else self.values[start : start + size]
            block = block.toarray() if self.is_sparse else block
            yield (block if self.is_tensor else as_tensor("X", block)).to(self.dtype)

    def map_blocks(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows that `function` gives for each of `blocks`, as one contiguous matrix."""
        parts = map(function, self.blocks())
        first = next(parts)
        if len(first) == self.n:
            return first.contiguous()
        if self.is_tensor:
            return torch.cat((first, *parts))  # which autograd can follow, on any device
        # No part outlives its turn, and NumPy asks for huge pages.
        joined = torch.from_numpy(np.empty((self.n, first.shape[1]), first.numpy().dtype))
        for rows, part in zip(
            joined.split(len(first)), itertools.chain([first], parts), strict=True
        ):
            rows.copy_(part)
        return joined

    def in_place(self) -> Tensor | None:
        """All of a dense table, if the kernels can read it as it is."""
        if self.is_tensor or can_share(self.values):
            whole = as_tensor("X", self.values)
            return whole if whole.dtype in (self.dtype, torch.uint8) else None
        return None

    def dense(self) -> Tensor:
        """All rows in `dtype`, copied if need be."""
        whole = as_tensor("X", self.values)
        if self.is_tensor or whole.dtype == self.dtype:
            return whole.to(self.dtype)
        # NumPy asks for huge pages, which fill several times faster than torch's.
        return torch.from_numpy(np.empty_like(self.values, np.float64)).copy_(whole)

    @functools.cached_property
    def shifted_sparse(self) -> tuple[Any, Tensor]:
        """A float64 CSR copy of a sparse table minus a point, and that point.

        Only a column without zeros can have a mean far above its spread, which would cancel in
        Σx² - n mean². Such columns are shifted, which adds no entry.
        """
        matrix = self.values.astype(np.float64).tocsr()
        matrix.sum_duplicates()
        is_full = np.bincount(matrix.indices, minlength=self.d) == self.n
        origin = np.where(is_full, matrix[[0]].toarray()[0], 0)
        matrix.data -= origin[matrix.indices]
        return matrix, torch.from_numpy(origin)

    def require_finite(self, summary: Tensor) -> None:
        """Raise if `summary`, into which every value has gone, is not finite."""
        if not (math.isfinite(summary.sum().item()) or summary.isfinite().all()):  # sums overflow
            self.refuse()

    def refuse(self) -> NoReturn:
        """Say why something that was computed from all values is not finite."""
        first_row = 0
        for block in () if self.is_sparse else self.blocks():
            check_finite("X", block.detach(), first_row)
            first_row += len(block)
        raise ValueError(f"X has values too large to be squared in {self.dtype}")

    def like(self, result: Tensor) -> Any:
        """`result` as the kind of object that came in."""
        return result if self.is_tensor else result.detach().cpu().numpy()


def sparse_product(matrix: Any, dense: Tensor) -> Tensor:
    """A SciPy sparse matrix times a tensor."""
    return torch.from_numpy(np.asarray(matrix @ dense.cpu().numpy())).to(dense.dtype)
