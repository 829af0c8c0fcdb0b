"""The steps of t-SNE and UMAP, each against its formula."""

import numpy as np
import pytest
import scipy.sparse
import torch

from mlfast.kernels.cpu.embedding.affinities import conditional_probabilities, memberships
from mlfast.kernels.cpu.embedding.descent import Descent
from mlfast.kernels.cpu.embedding.edges import Edges
from mlfast.kernels.cpu.embedding.sampling import Forces, Layout
from mlfast.kernels.cpu.embedding.tournament import WHOLE_SHARE, deal
from tests.backends import launches
from tests.guard_pages import guard_pages

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_weights_meet_their_targets(scale):
    distances = 5 + torch.rand(37, 30).add(0.1).cumsum(1)
    distances[::2, 20:] *= 1e10  # in another cluster
    p, w = conditional_probabilities(distances * scale, 9), memberships(distances * scale)
    np.testing.assert_allclose(p.sum(1), 1, 1e-5)
    np.testing.assert_allclose(torch.special.entr(p).sum(1).exp(), 9, 1e-3)
    np.testing.assert_allclose(w.sum(1), np.log2(31), 1e-3)
    assert (w[:, 0] == 1).all()
    for weights, excess in ((p, distances.double() ** 2), (w, distances.double())):
        slopes = (weights / weights[:, :1]).log() / (excess - excess[:, :1])
        np.testing.assert_allclose(slopes[:, 3], slopes[:, 6], 0.02)


def test_equal_distances_give_equal_weights():
    distances = torch.tensor([[0.0] * 4, [3.0] * 4])
    assert (conditional_probabilities(distances, 2) == 0.25).all()
    assert (memberships(distances) == 1).all()


@pytest.mark.parametrize(("n", "dimensions"), [(2, 2), (17, 2), (700, 2), (333, 3)])
def test_divergence_and_gradient(n, dimensions):
    p = torch.rand(n, n).double().triu(1) * (torch.rand(n, n) < 20 / n)
    p = (p + p.T) / (2 * p.sum())
    y, freedom = (8 * torch.randn(n, dimensions).double()).requires_grad_(), dimensions - 1
    q = (1 + (y[:, None] - y).square().sum(2) / freedom) ** (-(freedom + 1) / 2) - torch.eye(n)
    divergence = (p[p > 0] * (p[p > 0] * q.sum() / q[p > 0]).log()).sum()
    gradient = torch.autograd.grad(divergence, y)[0].numpy()
    with guard_pages(True):
        descent = Descent(Edges.of(scipy.sparse.csr_array(p.numpy())), y.detach().numpy(), 0.5)
        descent.restart(1, 0)
        descent.advance(1)  # which sorts the tree
        for angle, tolerance in ((0.0, 1e-4), (0.5, 2e-2)):
            assert descent.divergence(angle) == pytest.approx(divergence.item(), abs=tolerance)
            error = np.linalg.norm(descent.gradient() - gradient)
            assert error <= tolerance * np.linalg.norm(gradient) + 1e-5


@pytest.mark.parametrize(("rate", "is_stirred"), [(0, False), (1e7, True)])
def test_the_tree_is_sorted_again_when_points_leave_their_leaves(rate, is_stirred):
    p = scipy.sparse.random_array((500, 500), density=0.02, format="csr", rng=0)
    descent = Descent(Edges.of((p + p.T) / (2 * p.sum())), torch.randn(500, 2).numpy(), 0.5)
    descent.restart(12, rate)
    with launches() as names:
        descent.advance(1)
        once = names.count("_split_node")
        descent.advance(5)
    assert (names.count("_split_node") > 2 * once) == is_stirred


@pytest.mark.parametrize("n", [5, 9000])
def test_each_edge_is_dealt_once_and_no_vertex_is_in_two_matches_of_a_round(n):
    random = np.random.default_rng(0)
    ends = np.int32(random.integers([[n], [n - 1]], size=(2, 3 * n)))
    ends[1] += ends[1] >= ends[0]
    weights = random.random(3 * n, np.float32)
    (starts, bundles, shares, means), rounds = deal(n, ends, weights)
    is_used = shares[:, 0] > 0
    assert sorted(bundles.mT[is_used].tolist()) == sorted(ends.T.tolist())
    assert (means * is_used.sum(1)).sum().item() == pytest.approx(weights.sum())
    totals = torch.zeros(n).index_add(0, bundles[0].flatten(), shares[0].flatten() / WHOLE_SHARE)
    np.testing.assert_allclose(totals[bundles[0].unique()], 1, 0.05)
    for games in rounds:
        players = torch.cat([bundles[starts[game] : starts[game + 1]].unique() for game in games])
        assert len(players) == len(players.unique())


@pytest.mark.parametrize("distance", [0.03, 0.7, 1.3, 25])
def test_an_edge_pulls_both_ends_in_each_direction(distance):
    a, b, rate = 1.6, 0.9, 1e-3
    graph = scipy.sparse.coo_array(np.float32([[0, 1], [1, 0]]))
    start = np.array([[0, 0], [distance, 0]])
    layout = Layout(graph, start, Forces(a, b, 1.0, 0, rate, 1), np.random.default_rng(0))
    layout.advance()
    pull = 2 * a * b * distance ** (2 * b - 1) / (1 + a * distance ** (2 * b))
    np.testing.assert_allclose(
        (layout.positions - start) / (2 * rate), [[pull, 0], [-pull, 0]], 0.03
    )
