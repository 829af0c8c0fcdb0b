"""`nearest_neighbors` gives the very indices of a stable sort in float64, by either way."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist

import mlfast
from mlfast import ops
from mlfast.kernels.cpu.neighbors import search
from mlfast.kernels.cpu.neighbors.sparse import nearest_sparse
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend, thread_count
from tests.guard_pages import guard_pages

N, K = 900, 7


def clusters(n=N, d=20, gap=4.0, count=9):
    return torch.randn(n, d) + gap * torch.randn(count, d)[torch.randint(count, (n,))]


def with_outliers(value):
    x = clusters()
    x[::97, 3] = value
    return x


TABLES = {
    "clusters": clusters,
    "no clusters": lambda: torch.rand(N, 70),
    "wide": lambda: clusters(d=601),
    "one sorted column": lambda: torch.rand(N, 1).sort(0).values,
    "far from 0": lambda: clusters() + 1e4,
    "clusters far apart": lambda: clusters(gap=1e5),
    "tiny": lambda: clusters() * 1e-30,
    "huge": lambda: clusters() * 1e30,
    "no-data values": lambda: with_outliers(-1e38),
    "ties": lambda: torch.randint(3, (N, 6)).float(),
    "one-hot": lambda: torch.eye(300)[torch.randint(300, (N,))],
    "copies": lambda: clusters()[torch.randint(12, (N,)) ** 2],
    "all equal": lambda: torch.full((N, 4), 14.62),
}


@pytest.fixture(params=["_sweep_block", "_visit_cells"])
def way(request):
    """Cells are for larger tables than a quick test can check."""
    fewest = N + 1 if request.param == "_sweep_block" else 0
    with mock.patch.object(search, "_FEWEST_ROWS", fewest), on_backend("numba") as names:
        yield
    assert request.param in names


def sorted_pairs(pairs, k, skips_own):
    if skips_own:
        np.fill_diagonal(pairs, np.inf)
    return tuple(part[:, :k] for part in torch.from_numpy(pairs).sort(stable=True))


def exactly(x, k, queries=None):
    return sorted_pairs(cdist(x if queries is None else queries, x), k, queries is None)


def assert_found(found, expected):
    assert_identical(found[1], expected[1])
    assert_near(found[0], expected[0])


@pytest.mark.kernel
@pytest.mark.parametrize("name", TABLES)
def test_exact_on_hard_tables(name, way):
    x = TABLES[name]()
    queries = torch.cat((x[::9], x[:50] + x.std(0)))
    with guard_pages(True):
        assert_found(ops.nearest_neighbors(x, K), exactly(x, K))
        assert_found(ops.nearest_neighbors(x, K, queries=queries), exactly(x, K, queries))


@pytest.mark.parametrize("name", TABLES)
def test_the_reference_is_exact_too(name):
    x = TABLES[name]()[:200]
    with on_backend("reference"), mock.patch("mlfast.ops.neighbors._PAIRS_AT_ONCE", 15_000):
        assert_found(ops.nearest_neighbors(x, K), exactly(x, K))


@pytest.mark.parametrize("name", TABLES)
def test_cosine_agrees_with_the_reference(name, way):
    x = TABLES[name]()
    x[5::50] = 0
    with mlfast.use_backend("reference"):
        expected = ops.nearest_neighbors(x, K, metric="cosine")
    assert_found(ops.nearest_neighbors(x, K, metric="cosine"), expected)


def test_cosine_of_parallel_zero_and_nearly_parallel_rows(backend):
    x = torch.tensor([[3, 9, 6], [0, 0, 0], [1, 3, 2], [-1, -3, -2], [7, 21, 14.0]])
    distances, indices = ops.nearest_neighbors(x, 4, metric="cosine")
    assert indices[[1, 4]].tolist() == [[0, 2, 3, 4], [0, 2, 1, 3]]
    assert distances[[1, 4]].tolist() == [[1, 1, 1, 1], [0, 0, 1, 2]]
    close = torch.tensor([[1, 0], [1, 3e-9], [1, 1e-9]], dtype=torch.float64)
    assert_near(
        ops.nearest_neighbors(close, 2, metric="cosine")[0][0],
        close.new_tensor([0.5e-18, 4.5e-18]),
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_float64_of_any_scale(scale, metric, backend):
    x = clusters(50).double()
    distances, indices = ops.nearest_neighbors(x * scale, K, metric=metric)
    found = distances / scale if metric == "euclidean" else distances, indices
    assert_identical(found, ops.nearest_neighbors(x, K, metric=metric))


def test_one_huge_row_leaves_the_others_their_digits(backend):
    x = clusters(50).double()
    x[-1] = -1.7e308
    found = ops.nearest_neighbors(x, K)
    assert_found([part[:-1] for part in found], exactly(x[:-1], K))


@pytest.mark.kernel
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", TABLES)
def test_few_queries_search_slices_of_the_rows(name, metric):
    x = TABLES[name]()[: N - 1]
    queries = x[::40].clone()
    x[-200:] = queries[0] = torch.nan  # the last slice has no finite row
    with mlfast.use_backend("reference"):
        expected = ops.nearest_neighbors(x, K, queries=queries, metric=metric)
    with mock.patch.object(search, "slice_count", return_value=6), on_backend("numba") as names:
        distances, indices = ops.nearest_neighbors(x, K, queries=queries, metric=metric)
    assert "_merge_slices" in names
    assert distances[0].isnan().all()
    assert_found((distances[1:], indices), (expected[0][1:], expected[1]))


def test_slices_rank_squares_that_have_the_same_root():
    x = torch.full((N, 2), 9.0, dtype=torch.float64)
    x[10], x[800] = x.new_tensor([1, 2**-26]), x.new_tensor([1, 0])
    with mock.patch.object(search, "slice_count", return_value=2), on_backend("numba") as names:
        indices = ops.nearest_neighbors(x, 2, queries=x.new_zeros(4, 2))[1]
    assert "_merge_slices" in names
    assert indices.tolist() == [[800, 10]] * 4


@pytest.mark.kernel
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("m", [2, 40])
def test_gradient_of_the_distances_far_from_0(m, metric):
    tables = [(torch.randn(2, rows, 11) + 1e3).requires_grad_() for rows in (30, m)]
    cotangent = torch.randn(2, m, K)

    def gradients():
        distances, _ = ops.nearest_neighbors(tables[0], K, queries=tables[1], metric=metric)
        return torch.autograd.grad(distances, tables, cotangent)

    with on_backend("numba") as names, guard_pages(True):
        actual = gradients()
    assert {"_square_pairs", "_pull_row"} <= set(names)
    with on_backend("reference"):
        assert_near(actual, gradients())


def test_no_finite_row():
    with mock.patch.object(search, "_FEWEST_ROWS", 0):
        assert (ops.nearest_neighbors(torch.full((N, 2), torch.nan), K)[1] == -1).all()


def test_large_integers_keep_their_digits(backend):
    x = 10**12 + torch.tensor([[0], [7], [3], [4]])
    distances, indices = ops.nearest_neighbors(x, 1)
    assert (distances.flatten().tolist(), indices.flatten().tolist()) == (
        [3, 3, 1, 1],
        [2, 3, 3, 2],
    )


@pytest.mark.kernel
@pytest.mark.parametrize(("name", "k"), [("clusters", N - 1), ("clusters", 130), ("ties", 130)])
def test_many_neighbours(name, k, way):
    x = TABLES[name]()
    assert_found(ops.nearest_neighbors(x, k), exactly(x, k))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", TABLES)
def test_a_query_gets_the_same_bits_alone_as_among_many(name, metric):
    x = torch.stack((TABLES[name](), TABLES[name]()))
    x[0, 2, 0], x[1, 1] = torch.inf, 0
    expected = ops.nearest_neighbors(x, 40, queries=x[:, :30], metric=metric)
    with on_backend("numba") as names, guard_pages(True):
        found = ops.nearest_neighbors(x, 40, queries=x[:, :3], metric=metric)
    assert "_measure_pairs" in names
    assert_identical(found, tuple(part[:, :3] for part in expected))


@pytest.mark.parametrize("finite_rows", [1, 3, N - 100])
def test_rows_that_are_not_finite_stand_apart(finite_rows, way):
    x, order = clusters(), torch.randperm(N)
    good, bad = order[:finite_rows].sort().values, order[finite_rows:]
    x[bad, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf])[bad % 3]
    distances, indices = ops.nearest_neighbors(x, K)
    assert_identical(distances.isnan(), indices == -1)
    k = min(K, max(finite_rows - 1, 0))
    assert (indices[bad] == -1).all()
    assert (indices[good, k:] == -1).all()
    assert_identical(indices[good, :k], good[exactly(x[good], k)[1]])


def test_batches_of_large_tables(way):
    x = torch.stack((clusters(), clusters()))
    found = ops.nearest_neighbors(x, K)
    assert_found([part[1] for part in found], exactly(x[1], K))


def test_equal_rows_have_a_finite_gradient(backend):
    x = torch.tensor([[1.0, 2], [1, 2], [4, 6], [torch.nan, 0]], requires_grad=True)
    ops.nearest_neighbors(x, 1)[0].nansum().backward()
    assert_near(x.grad, torch.tensor([[-0.6, -0.8], [0, 0], [0.6, 0.8], [0, 0]]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 5}, "k must be at most the 4 other rows of x, got 5"),
        ({"k": 6, "queries": torch.ones(1, 3)}, "k must be at most the 5 rows of x, got 6"),
        ({"k": 0}, "k must be at least 1"),
        ({"k": 1.5}, "k must be an integer"),
        ({"k": 1, "metric": "l1"}, "metric must be one of"),
        ({"k": 1, "queries": torch.ones(2, 4)}, "queries must differ from x"),
        ({"k": 1, "queries": torch.ones(2, 3).double()}, "queries must be torch.float32"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.nearest_neighbors(torch.ones(5, 3), **arguments)


@pytest.mark.parametrize("gap", [0.5, 2.0])
def test_the_approximate_search_keeps_its_recall(gap):
    mixing = torch.randn(8, 40)
    x = clusters(13_000, 8, gap, 30) @ mixing + 0.3 * torch.randn(13_000, 40)
    with launches() as names:
        order, found = search.neighbourhoods(x, 15, False, mock.Mock())
    assert names.count("_visit_cells") > 1
    radii = ops.nearest_neighbors(x[order], 15)[0][:, -1:]
    assert 0.95 <= (found.distances <= radii).float().mean() < 1
    with thread_count(3):
        assert_identical(search.neighbourhoods(x, 15, False, mock.Mock())[1], found)


@pytest.mark.kernel
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_tables(metric):
    x = scipy.sparse.random_array((150, 40), density=0.4, format="csr", random_state=0)
    for queries in (None, x[:9] * 0.5 + x[9:18]):
        pairs = cdist((x if queries is None else queries).toarray(), x.toarray(), metric)
        found = nearest_sparse(x, queries, K, metric == "cosine", mock.Mock())
        assert_found(found, sorted_pairs(pairs, K, queries is None))
