"""The rows that a map is made of, dense or sparse, and their neighbours."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from mlfast.arrays import as_tensor
from mlfast.kernels.cpu.neighbors.copies import find_copies
from mlfast.kernels.cpu.neighbors.progress import Progress
from mlfast.kernels.cpu.neighbors.ranking import Found
from mlfast.kernels.cpu.neighbors.rows import fingerprint_weights, read_rows
from mlfast.kernels.cpu.neighbors.search import nearest, neighbourhoods
from mlfast.kernels.cpu.neighbors.sparse import nearest_sparse
from mlfast.tables import Table

# Below this share of entries, the sparse search is the faster one, and saves much memory.
_SPARSE = 1 / 24
_FEWEST_SPARSE_COLUMNS = 128
# By item size. Distances must fit in the dtype, and their fourth powers in float64.
_LEAST, _LARGEST = 1e-60, {4: 1e35, 8: 1e60}


class Distinct(NamedTuple):
    """A table without its repeated rows, which would be each other's only neighbours."""

    rows: Any  # an array or a CSR matrix, which shares no memory with the table
    firsts: np.ndarray  # where each is in the table
    inverse: np.ndarray  # which of them each row of the table is


def _check_range(table: Table, values: np.ndarray) -> None:
    extremes = np.array([values.min(initial=0), values.max(initial=0)], np.float64)
    table.require_finite(torch.from_numpy(extremes))
    largest, most = abs(extremes).max(), _LARGEST[values.dtype.itemsize]
    if largest > most or 0 < largest < _LEAST:
        raise ValueError(
            f"the largest magnitude in X must be from {_LEAST:g} to {most:g} in {values.dtype}, "
            f"got {largest:g}: scale it, or drop the rows that hold no-data values"
        )


def read(table: Table, like: Any = None) -> Any:
    """A finite array or CSR matrix on the CPU, of the same kind as `like` if that is given."""
    if like is not None:
        stays_sparse = scipy.sparse.issparse(like)
    else:
        is_wide = table.is_sparse and table.d >= _FEWEST_SPARSE_COLUMNS
        stays_sparse = is_wide and table.values.nnz < _SPARSE * table.n * table.d
    rows: Any
    if not table.is_sparse:
        rows = table.dense().cpu().resolve_neg().contiguous().numpy()
    else:
        rows = table.values if stays_sparse else table.map_blocks(torch.asarray).numpy()
    if stays_sparse:
        rows = scipy.sparse.csr_array(rows, dtype=np.float64, copy=True)
        rows.sum_duplicates()
    _check_range(table, rows.data if stays_sparse else rows)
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


def own_neighbours(
    rows: Any, k: int, is_cosine: bool, progress: Progress
) -> tuple[np.ndarray, Found]:
    """An order of the rows, and each one's nearest others in the table of that order."""
    if not scipy.sparse.issparse(rows):
        return neighbourhoods(as_tensor("X", rows), k, is_cosine, progress)
    rows = rows if is_cosine else _without_offsets(rows)[0]
    return np.arange(rows.shape[0]), nearest_sparse(rows, None, k, is_cosine, progress)


def neighbours_among(rows: Any, queries: Any, k: int, is_cosine: bool) -> Found:
    """Exactly, so that no query's result depends on the others."""
    if scipy.sparse.issparse(rows):
        rows, queries = (rows, queries) if is_cosine else _without_offsets(rows, queries)
        return nearest_sparse(rows, queries, k, is_cosine, lambda _: None)
    dtype = np.result_type(rows, queries)
    x, asked = (as_tensor("X", part.astype(dtype, copy=False))[None] for part in (rows, queries))
    return Found(*(part[0] for part in nearest(x, asked, k, is_cosine)))
