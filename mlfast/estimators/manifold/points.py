"""The rows that a map is made of, dense or sparse, and their neighbours."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from mlfast.arrays import as_tensor
from mlfast.kernels.cpu.neighbors.copies import find_copies
from mlfast.kernels.cpu.neighbors.ranking import Found
from mlfast.kernels.cpu.neighbors.rows import fingerprint_weights, read_rows
from mlfast.kernels.cpu.neighbors.search import nearest, neighbourhoods
from mlfast.kernels.cpu.neighbors.sparse import nearest_sparse
from mlfast.tables import Table

# Below this share of entries, the sparse search is the faster one, and saves much memory.
_SPARSE = 1 / 24
_FEWEST_SPARSE_COLUMNS = 128
_SAFE_EXPONENT = 100  # of float64 values whose fourth powers stay in range


class Distinct(NamedTuple):
    """A table without its repeated rows, which would be each other's only neighbours."""

    rows: Any  # an array or a CSR matrix, which shares no memory with the table
    firsts: np.ndarray  # where each is in the table
    inverse: np.ndarray  # which of them each row of the table is


def _values(rows: Any) -> np.ndarray:
    return rows.data if scipy.sparse.issparse(rows) else rows


def read(table: Table, like: Any = None) -> Any:
    """A finite array or CSR matrix on the CPU, of the same kind as `like` if that is given."""
    if table.is_sparse:
        is_thin = (
            table.values.nnz < _SPARSE * table.n * table.d and table.d >= _FEWEST_SPARSE_COLUMNS
        )
        if is_thin if like is None else scipy.sparse.issparse(like):
            rows = scipy.sparse.csr_array(table.values, dtype=np.float64, copy=True)
            rows.sum_duplicates()
            return rows
    dense = (table.map_blocks(torch.clone) if table.is_sparse else table.dense()).cpu()
    table.require_finite(torch.stack(dense.aminmax()))
    rows = dense.resolve_neg().contiguous().numpy()
    return scipy.sparse.csr_array(rows, dtype=np.float64) if scipy.sparse.issparse(like) else rows


def exponent_of(rows: Any) -> int:
    """The power of two that values must be divided by, so that their squares stay in range."""
    values = _values(rows)
    if values.dtype != np.float64:
        return 0
    exponent = math.frexp(max(values.max(initial=0), -values.min(initial=0)))[1]
    return exponent if abs(exponent) > _SAFE_EXPONENT else 0


def rescaled(rows: Any, exponent: int) -> Any:
    """Divided by this power of two."""
    if exponent:
        rows = rows.copy()
        np.ldexp(_values(rows), -exponent, out=_values(rows))
    return rows


def distinct(rows: Any) -> Distinct:
    """Keep the first of each set of equal rows."""
    if scipy.sparse.issparse(rows):
        fingerprints = rows @ fingerprint_weights(rows.shape[1])
    else:
        fingerprints = read_rows(as_tensor("X", rows), False)[1]
    copies = find_copies(rows, fingerprints)
    firsts = np.flatnonzero(copies.earlier == 0)
    return Distinct(rows[firsts], firsts, np.searchsorted(firsts, copies.first))


def _without_offsets(rows: Any, *others: Any) -> list[Any]:
    """Only a column without zeros can lie far from 0, where products would lose its digits."""
    is_full = np.bincount(rows.indices, minlength=rows.shape[1]) == rows.shape[0]
    origin = scipy.sparse.csr_array(rows[[0]].multiply(is_full))
    origin.eliminate_zeros()
    return [part - origin[np.zeros(part.shape[0], int)] for part in (rows, *others)]


def own_neighbours(rows: Any, k: int, is_cosine: bool) -> tuple[np.ndarray, Found]:
    """An order of the rows, and each one's nearest others in the table of that order."""
    if not scipy.sparse.issparse(rows):
        return neighbourhoods(as_tensor("X", rows), k, is_cosine)
    rows = rows if is_cosine else _without_offsets(rows)[0]
    return np.arange(rows.shape[0]), nearest_sparse(rows, None, k, is_cosine)


def neighbours_among(rows: Any, queries: Any, k: int, is_cosine: bool) -> Found:
    """Exactly, so that no query's result depends on the others."""
    if scipy.sparse.issparse(rows):
        pair = (rows, queries) if is_cosine else _without_offsets(rows, queries)
        return nearest_sparse(*pair, k, is_cosine)
    dtype = np.result_type(rows, queries)
    tables = (as_tensor("X", part.astype(dtype, copy=False))[None] for part in (rows, queries))
    return Found(*(part[0] for part in nearest(*tables, k, is_cosine)))


def as_graph(found: Found, weights: torch.Tensor) -> Any:
    """The CSR matrix that has each row's weights in the columns of its neighbours."""
    n, k = weights.shape
    index_type = np.int32 if 2 * n * k < 2**31 else np.int64
    columns = found.indices.numpy().astype(index_type).ravel()
    starts = np.arange(0, n * k + 1, k, dtype=index_type)
    return scipy.sparse.csr_array((weights.numpy().ravel(), columns, starts), (n, n))
