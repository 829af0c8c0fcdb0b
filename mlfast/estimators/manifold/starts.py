"""Where a map's points start: at their principal components, or at the graph's slowest modes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components

from mlfast.kernels.cpu.embedding.edges import BLOCK, Edges, recur
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.product import product

_EXTRA_VECTORS = 6  # iterated beside the wanted ones, which then converge sooner
_SAMPLED_ROWS, _PCA_ROUNDS = 4096, 8
_MOST_DEGREE, _MOST_FILTERS = 240, 40  # of a Chebyshev polynomial, and how often it is applied
_SMOOTHING = 10, -1.0, 0.85  # the degree and the range of one that blurs the steps between groups
_FEWEST_TO_GROUP, _FEWEST_GROUPS_PER_MODE = 10_000, 25
_SETTLED = 0.1  # a mode's residual, beside its distance from the eigenvalue 1
_NEGLIGIBLE = 1e-12  # a squared length, beside the largest in its block
_SMALLEST_PIECE, _MOST_PIECES = 64, 100  # of a graph, that get modes of their own


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    a, b = (torch.from_numpy(part.astype(np.float64, copy=False)) for part in (left, right))
    return product(a, b, None, None, False).numpy()


def _orthonormal(block: np.ndarray) -> np.ndarray:
    """Columns that span the same space. Those beyond its rank are zeros."""
    squares, axes = np.linalg.eigh(_times(block.T, block))
    is_real = squares > _NEGLIGIBLE * squares[-1]
    return _times(block, axes * is_real / np.sqrt(np.where(is_real, squares, 1)))


def _ritz_pairs(basis: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues within an orthonormal basis, descending, and its columns' mixtures."""
    values, mixtures = np.linalg.eigh(_times(basis.T, images))
    return values[::-1], mixtures[:, ::-1].copy()


def _principal_axes(scatter: Callable[[np.ndarray], np.ndarray], d: int, count: int) -> np.ndarray:
    images = np.random.default_rng(0).standard_normal((d, count + _EXTRA_VECTORS))
    for _ in range(_PCA_ROUNDS):
        basis = _orthonormal(images)
        images = scatter(basis)
    axes = _times(basis, _ritz_pairs(basis, images)[1][:, :count])
    return axes * np.sign(axes[np.abs(axes).argmax(0), np.arange(count)])


def principal_components(rows: Any, count: int, is_cosine: bool) -> np.ndarray:
    """The first scores, on axes that a sample of the rows gives. Those beyond the rank are 0."""
    (n, d), is_sparse = rows.shape, scipy.sparse.issparse(rows)
    if is_cosine:
        lengths = np.sqrt(
            (rows * rows).sum(1) if is_sparse else np.einsum("ij,ij->i", rows, rows, dtype=float)
        )
        rows = rows * (1 / np.where(lengths > 0, lengths, 1))[:, None]
    rows = rows.tocsr() if is_sparse else rows
    sample = rows[np.random.default_rng(0).permutation(n)[:_SAMPLED_ROWS]]
    sample = sample if is_sparse else sample - sample.mean(0, np.float64)
    times = (lambda left, right: left @ right) if is_sparse else _times
    size = abs(sample).max() or 1

    def scatter(axes: np.ndarray) -> np.ndarray:
        scores = times(sample, axes) / size
        return times(sample.T, scores - scores.mean(0)) / size

    axes = _principal_axes(scatter, d, count)
    scores = np.concatenate(
        [times(rows[at : at + _SAMPLED_ROWS], axes) for at in range(0, n, _SAMPLED_ROWS)]
    )
    return (scores - scores.mean(0)) / size


def _filtered(edges: Edges, block: np.ndarray, degree: int, low: float, high: float) -> np.ndarray:
    """Apply the Chebyshev polynomial that stays within ±1 from `low` to `high`, and soars above."""
    scale, shift, results = 2 / (high - low), (high + low) / 2, []
    for part in np.split(block, block.shape[1] // BLOCK, 1):
        current = torch.from_numpy(part.astype(np.float32, order="C"))
        previous = torch.zeros_like(current)
        for step in range(degree):
            recur(edges, current, previous, 2 * scale if step else scale, shift)
            current, previous = previous, current
        results.append(current.numpy())
    return np.concatenate(results, 1, dtype=np.float64)


def _groups(graph: Any, random: np.random.Generator) -> np.ndarray:
    """Each vertex draws a number, and joins the least within two edges."""
    least = random.permutation(graph.shape[0]).astype(np.int32)
    for _ in range(2):
        least = np.minimum(least, np.minimum.reduceat(least[graph.indices], graph.indptr[:-1]))
    return (np.cumsum(np.bincount(least) > 0, dtype=np.int32) - 1)[least]


def _modes_of_groups(
    graph: Any, guess: np.ndarray, random: np.random.Generator
) -> np.ndarray | None:
    """`_slow_modes` that are constant on groups of vertices, if the graph is large enough.

    The larger a graph, the more steps its modes take to settle, though its shape is the same.
    """
    if (n := graph.shape[0]) < _FEWEST_TO_GROUP:
        return None
    labels = _groups(graph, random)
    sizes = np.bincount(labels)
    if len(sizes) < _FEWEST_GROUPS_PER_MODE * (guess.shape[1] + _EXTRA_VECTORS):
        return None
    members = scipy.sparse.csr_array((np.ones(n, np.float32), (labels, np.arange(n, dtype="i"))))
    to_groups = (graph.data, labels[graph.indices], graph.indptr)
    coarse = members @ scipy.sparse.csr_array(to_groups, (n, len(sizes)))
    return _slow_modes(coarse, members @ guess / sizes[:, None], random)[labels]


def _slow_modes(graph: Any, guess: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The leading eigenvectors of a connected graph's random walk, but for the constant one.

    Those for which there is a guess are followed by some rougher ones.
    """
    (n, count), roots = guess.shape, np.sqrt(graph.sum(1).astype(np.float64))[:, None]
    walk, inverses = graph.copy(), (1 / roots[:, 0]).astype(np.float32)
    walk.data *= np.repeat(inverses, np.diff(graph.indptr)) * inverses[graph.indices]
    edges, constant = Edges.of(walk), roots / np.sqrt((roots**2).sum())
    if (rough := _modes_of_groups(graph, guess, random)) is not None:
        block = _filtered(edges, rough * roots, *_SMOOTHING)
    else:
        block = random.standard_normal((n, round_up(count + _EXTRA_VECTORS, BLOCK)))
        block[:, :count] = 0.01 * block[:, :count] + guess / (guess.std() or 1) * roots
    for _ in range(_MOST_FILTERS):
        basis = _orthonormal(block - constant * _times(constant.T, block))
        images = _filtered(edges, basis, 1, -1, 1)
        values, mixtures = _ritz_pairs(basis, images)
        block, wanted = _times(basis, mixtures), values[:count]
        if rough is not None:
            break
        residuals = _times(images, mixtures[:, :count]) - block[:, :count] * wanted
        if (np.sqrt((residuals**2).sum(0)) <= _SETTLED * (1 - wanted[-1]) + 1e-6).all():
            break
        high = max(values[-1], 0.0)
        # A higher degree would raise the first mode so far that float32 lost the others.
        degree = int(min(8 / np.arccosh((3 - high) / (1 + high) + 1e-9), _MOST_DEGREE))
        block = _filtered(edges, block, degree, -1, high)
    return block / roots


def spectral_layout(graph: Any, scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Unfold each large piece of the graph, about the place and at the size of its `scores`.

    No mode says where pieces lie that have no edge between them, but the scores do.
    """
    layout, (n, count) = scores.copy(), scores.shape
    labels = connected_components(graph, connection="strong")[1]
    sizes = np.bincount(labels)
    least = max(_SMALLEST_PIECE, 4 * (count + _EXTRA_VECTORS), n // _MOST_PIECES)
    for label in np.flatnonzero(sizes >= least):
        members = np.flatnonzero(labels == label)
        piece = graph if len(members) == n else graph[members][:, members]
        centre = scores[members].mean(0)
        modes = _slow_modes(piece, scores[members] - centre, random)[:, :count]
        size = (scores[members] - centre).std() or 1
        layout[members] = centre + modes * (size / (modes.std() or 1))
    return layout
