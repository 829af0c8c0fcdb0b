import numpy as np
import pytest
import torch
import torch_pca
from sklearn import decomposition

import mlfast
from benchmarks.checks import same_components
from benchmarks.ops.test_covariance import centre_and_multiply
from benchmarks.race import OURS, race
from mlfast import ops


def fitted(estimator, X):
    return lambda: (estimator.fit(X).explained_variance_, estimator.components_)


def leading(eigh, x, k):
    """Takes a tensor or an array."""
    values, vectors = eigh(centre_and_multiply(x))
    order = list(range(-1, -k - 1, -1))
    return values[..., order], vectors[..., order].swapaxes(-2, -1)


def test_pca_batched(benchmark):
    x = torch.randn(16, 1369, 384)
    contenders = {
        OURS: lambda: ops.pca(x, 3)[1::-1],
        "torch": lambda: leading(torch.linalg.eigh, x, 3),
        "NumPy": lambda: leading(np.linalg.eigh, x.numpy(), 3),
    }
    race(
        benchmark,
        "pca",
        "pca, 16 × 1,369 × 384, k=3",
        contenders,
        same_components(x, 1e-4),
        target=4,
    )


@pytest.mark.parametrize(("kind", "target"), [("float32", 1.3), ("uint8", 2.5)])
def test_pca_mnist(benchmark, mnist, kind, target):
    X = mnist[0].flatten(1).numpy().astype(kind)
    contenders = {
        OURS: fitted(mlfast.PCA(50), X),
        "scikit-learn": fitted(decomposition.PCA(50), X),
        "torch-pca": fitted(torch_pca.PCA(50), torch.from_numpy(X).float()),
        "NumPy": lambda: leading(np.linalg.eigh, X.astype(np.float32, copy=False), 50),
    }
    work = f"PCA(50).fit, MNIST as {kind}"
    race(benchmark, "pca", work, contenders, same_components(X, 1e-4), target=target)


def test_pca_wide(benchmark):
    signal = torch.randn(2000, 200) / torch.arange(1, 201).sqrt() @ torch.randn(200, 20_000)
    X = (signal + 0.3 * torch.randn(2000, 20_000)).numpy()
    contenders = {
        OURS: fitted(mlfast.PCA(50), X),
        "scikit-learn": fitted(decomposition.PCA(50), X),
    }
    # scikit-learn's default is randomized here, and only approximate.
    race(
        benchmark,
        "pca",
        "PCA(50).fit, 2,000 × 20,000",
        contenders,
        same_components(X, 1e-2),
        target=2,
        rounds=3,
    )


def test_pca_streamed(benchmark, mnist):
    X = mnist[0].flatten(1).numpy().astype(np.float32)
    chunks = np.split(X, 60)

    def streamed(kind):
        estimator = kind(50)
        for chunk in chunks:
            estimator.partial_fit(chunk)
        return estimator.explained_variance_, estimator.components_

    contenders = {
        OURS: lambda: streamed(mlfast.PCA),
        "IncrementalPCA": lambda: streamed(decomposition.IncrementalPCA),
    }
    race(
        benchmark,
        "pca",
        "PCA(50), MNIST in chunks of 1,000",
        contenders,
        same_components(X, 1e-2),
        target=10,
        rounds=1,
    )
