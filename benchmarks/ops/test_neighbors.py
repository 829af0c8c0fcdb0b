import faiss
import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors

from benchmarks.race import OURS, race, same_values
from benchmarks.slow_race import slow_race
from mlfast import ops


def searches(x, queries, k):
    """Each gives the distances. A query that is a row finds itself."""
    rows, asked = x.numpy(), queries.numpy()
    return {
        OURS: lambda: ops.nearest_neighbors(x, k, queries=queries)[0],
        "faiss": lambda: np.sqrt(faiss.knn(asked, rows, k)[0]),
        "scikit-learn": lambda: NearestNeighbors(n_jobs=-1).fit(rows).kneighbors(asked, k)[0],
        "SciPy": lambda: KDTree(rows).query(asked, k, workers=-1)[0],
        "torch": lambda: torch.cdist(queries, x).topk(k, largest=False).values,
    }


def only(contenders, *peers):
    return {name: contenders[name] for name in (OURS, *peers)}


def test_neighbors_mnist(benchmark, mnist_scores):
    x, peers = torch.from_numpy(mnist_scores), ("scikit-learn", "faiss")
    for warm_up in only(searches(x[:5000], x[:5000], 15), *peers).values():
        warm_up()
    contenders, work = only(searches(x, x, 15), *peers), "15 neighbours, MNIST after PCA(50)"
    slow_race(benchmark, "neighbours", work, contenders, same_values(1e-3), target=4)


@pytest.mark.parametrize(
    ("n", "d", "m", "k", "peers"),
    [
        (100_000, 3, 100_000, 16, ["SciPy"]),
        (15_000, 8, 15_000, 10, ["faiss", "SciPy"]),
        (5_000, 768, 5_000, 10, ["faiss", "torch"]),
        (100_000, 384, 32, 10, ["faiss", "torch"]),
        (100_000, 384, 1, 10, ["faiss", "torch"]),
        (256, 64, 100_000, 1, ["faiss", "torch"]),
        (5_000, 32, 2_000, 1000, ["faiss", "torch"]),
    ],
    ids=str,
)
def test_neighbors_without_clusters(benchmark, n, d, m, k, peers):
    contenders = only(searches(torch.randn(n, d), torch.randn(m, d), k), *peers)
    race(benchmark, "neighbours", f"{k:,} of {n:,} × {d} for {m:,}, Gaussian", contenders, rounds=3)
