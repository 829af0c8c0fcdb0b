"""Puts new rows on a finished map, each by itself, where its neighbours pull on it least."""

import numpy as np

_STEPS = 12
_VALUES_AT_ONCE = 1 << 20
_TINY = 1e-12


def _place(anchors: np.ndarray, weights: np.ndarray, a: float, b: float) -> np.ndarray:
    """anchors: (rows, coordinates, neighbours)."""
    between = ((anchors[..., None] - anchors[..., None, :]) ** 2).sum(1)
    costs = (np.log1p(a * between**b) * weights[:, None]).sum(2)
    points = np.take_along_axis(anchors, costs.argmin(1)[:, None, None], 2)
    for step in range(_STEPS):
        squares = ((anchors - points) ** 2).sum(1) + (_TINY if step else 1 / a)
        power = a * squares**b
        pulls = (weights * power / (squares * (1 + power)))[:, None]
        points = (anchors * pulls).sum(2, keepdims=True) / pulls.sum(2, keepdims=True)
    return points[..., 0]


def place(
    positions: np.ndarray, indices: np.ndarray, weights: np.ndarray, a: float, b: float
) -> np.ndarray:
    """Minimise Σ weight ln(1 + a r^2b) over the distances r to each row's neighbours.

    The search starts at the best neighbour, and repeats a weighted mean. So a row whose neighbours
    lie in two clusters joins one, where a plain mean would leave it between them.
    """
    size = 1 + _VALUES_AT_ONCE // (positions.shape[1] * indices.shape[1] ** 2)
    parts = [
        _place(positions[indices[at : at + size]].transpose(0, 2, 1), weights[at : at + size], a, b)
        for at in range(0, len(indices), size)
    ]
    return np.concatenate(parts)
