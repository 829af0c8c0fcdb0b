"""Measures how much an approximate search may skip.

It visits only the cells that come within some share of the radius of a query's neighbourhood. The
true neighbours of a sample of the rows show which share finds enough of them.
"""

import numpy as np

from mlfast.kernels.cpu.neighbors.cells import Cells
from mlfast.kernels.cpu.neighbors.ranking import Found
from mlfast.kernels.cpu.neighbors.visits import EXACT, visit

_PROBES = 400
_RECALL = 0.965  # on the probes, which is about three standard errors above 0.95


def _gaps(cells: Cells, row: int, home: int, others: np.ndarray) -> np.ndarray:
    """From a row in the cell `home` to these other cells, by the bound that `visit` uses."""
    centres, spans = cells.centres.values.numpy(), cells.spans.numpy()[home, others]
    origin = centres[home].astype(np.float64)
    offset = cells.rows.values.numpy()[row] * cells.rows.factors.numpy()[row] - origin
    advances = ((centres[others] - origin) * offset).sum(1) / np.where(spans > 0, spans, 1)
    return spans - advances - cells.reach.numpy()[others, home]


def least_share(cells: Cells, labels: np.ndarray, found: Found) -> float:
    """`labels` are the cells of the rows, whose ids are their positions. `found` is overwritten."""
    probes = np.random.default_rng(0).choice(len(labels), _PROBES, replace=False)
    visit(cells, cells.rows, probes, labels, found.indices.shape[1] + 1, found)
    neighbours, farthest = found.indices.numpy()[probes], found.distances.numpy()[probes, -1]
    radii = np.sqrt(2 * farthest) if cells.rows.is_cosine else farthest
    shares = []
    for row, radius, places in zip(probes, radii, labels[neighbours], strict=True):
        gaps = _gaps(cells, row, labels[row], places)
        shares.append(gaps / radius if radius > 0 else np.zeros_like(gaps))
    return float(np.clip(np.quantile(shares, _RECALL), 0, EXACT))
