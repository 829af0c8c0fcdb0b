"""Checks of results that differ by chance or by convention, each of which a wrong answer fails.

Each function returns an `agree(ours, theirs)`, as `race.same_values` does.
"""

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from scipy.special import xlogy
from sklearn.manifold._t_sne import _joint_probabilities_nn
from sklearn.neighbors import NearestNeighbors

from benchmarks.race import same_values
from mlfast import ops

_MOST_STANDARD_ERRORS = 6
_PROBES, _NEIGHBOURS = 10_000, 10


def same_chains(start, w, b, c):
    """For the last states of Gibbs chains that began at the rows of `start`.

    The two samples must agree, within their noise, in how many units are on, in how many have left
    the start, and in both terms of their free energy. A sampler that stands still fails on the
    second of these, and one that ignores the weights on the last.
    """

    def statistics(states):
        v = torch.as_tensor(states).to(start)
        assert v.shape == start.shape
        assert ((v == 0) | (v == 1)).all()
        energies = v @ b, F.softplus(torch.addmm(c, v, w)).sum(1)
        return torch.stack((v.sum(1), (v - start).abs().sum(1), *energies)).double()

    def agree(ours, theirs):
        differences = statistics(ours) - statistics(theirs)
        errors = differences.std(1) / len(start) ** 0.5
        assert (differences.mean(1).abs() <= _MOST_STANDARD_ERRORS * errors).all()

    return agree


def same_progress(loss, start, tolerance):
    """For models trained from `start`, whose `loss` must fall about as far.

    The final loss alone would pass a model that was never trained, wherever the run is short.
    """

    @torch.no_grad()
    def agree(ours, theirs):
        before, our_loss, their_loss = (float(loss(model)) for model in (start, ours, theirs))
        assert abs(our_loss - their_loss) < tolerance * abs(before - their_loss)

    return agree


def same_components(x, tolerance):
    """For (variances, components) of the rows of `x`.

    Close variances leave the directions open, so ours must show that they have these variances.
    """

    def agree(ours, theirs):
        variances, components = (torch.as_tensor(part).double() for part in ours)
        same_values(tolerance)(variances, theirs[0])
        scores = torch.as_tensor(x).double() @ components.mT
        scores = (scores - scores.mean(-2, keepdim=True)) / variances[..., None, :].sqrt()
        correlations = scores.mT @ scores / (scores.shape[-2] - 1)
        assert (correlations - torch.eye(variances.shape[-1])).abs().max() < 1e-3

    return agree


def map_quality(table, points, labels=None):
    """Of evenly spaced rows' 10 nearest others in a map, the shares that are also among their 10
    nearest in the table, and that have their label.
    """
    probes = np.arange(0, len(points), -(-len(points) // _PROBES))
    true, mapped = (
        NearestNeighbors().fit(rows).kneighbors(rows[probes], _NEIGHBOURS + 1, False)[:, 1:]
        for rows in (table, np.asarray(points))
    )
    recall = (true[:, :, None] == mapped[:, None]).any(2).mean()
    return recall, 1.0 if labels is None else (labels[mapped] == labels[probes, None]).mean()


def divergence(table, points, perplexity=30):
    """t-SNE's, with scikit-learn's probabilities on the exact neighbours.

    The sum of all similarities is estimated from evenly spaced rows.
    """
    n, k, points = len(table), 3 * perplexity, torch.tensor(np.asarray(points))
    distances, indices = ops.nearest_neighbors(torch.from_numpy(table), k)
    graph = distances.square().numpy().ravel(), indices.numpy().ravel(), np.arange(0, n * k + 1, k)
    p = _joint_probabilities_nn(scipy.sparse.csr_matrix(graph, (n, n)), perplexity, 0).tocoo()
    probes = points[:: -(-n // _PROBES)]
    sums = [(1 / (1 + torch.cdist(part, points) ** 2)).sum(1) - 1 for part in probes.split(64)]
    squares = (points[p.row] - points[p.col]).square().sum(1).numpy()
    return xlogy(p.data, p.data * (1 + squares) * n * torch.cat(sums).mean().item()).sum()


def same_map(table, share, labels=None):
    """For maps of `table`. Ours must have this share of the peer's recall and purity."""

    def agree(ours, theirs):
        own, other = (np.array(map_quality(table, points, labels)) for points in (ours, theirs))
        assert (own >= share * other).all(), (own, other)

    return agree
