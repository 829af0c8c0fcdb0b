import numpy as np
import pytest
import torch
import torch_pca
from sklearn import decomposition

import mlfast
from benchmarks.ops.test_covariance import centre_and_multiply
from benchmarks.race import OURS, race, same_values
from mlfast import ops


def variances(estimator, X):
    return lambda: estimator.fit(X).explained_variance_


def numpy_variances(x, k):
    return np.linalg.eigh(centre_and_multiply(x.astype(np.float32, copy=False)))[0][
        ..., : -k - 1 : -1
    ].copy()


def test_pca_batched(benchmark):
    x = torch.randn(16, 1369, 384)
    contenders = {
        OURS: lambda: ops.pca(x, 3)[1],
        "torch": lambda: torch.linalg.eigh(centre_and_multiply(x))[0][:, -3:].flip(1),
        "NumPy": lambda: numpy_variances(x.numpy(), 3),
    }
    race(benchmark, "pca", "pca, 16 × 1,369 × 384, k=3", contenders, target=4)


@pytest.mark.parametrize(("kind", "target"), [("float32", 1.3), ("uint8", 2.5)])
def test_pca_mnist(benchmark, mnist, kind, target):
    X = mnist[0].flatten(1).numpy().astype(kind)
    contenders = {
        OURS: variances(mlfast.PCA(50), X),
        "scikit-learn": variances(decomposition.PCA(50), X),
        "torch-pca": variances(torch_pca.PCA(50), torch.from_numpy(X).float()),
        "NumPy": lambda: numpy_variances(X, 50),
    }
    race(benchmark, "pca", f"PCA(50).fit, MNIST as {kind}", contenders, target=target)


def test_pca_wide(benchmark):
    signal = torch.randn(2000, 200) / torch.arange(1, 201).sqrt() @ torch.randn(200, 20_000)
    X = (signal + 0.3 * torch.randn(2000, 20_000)).numpy()
    contenders = {
        OURS: variances(mlfast.PCA(50), X),
        "scikit-learn": variances(decomposition.PCA(50), X),
    }
    # scikit-learn's default is randomized here, and only approximate.
    race(
        benchmark,
        "pca",
        "PCA(50).fit, 2,000 × 20,000",
        contenders,
        same_values(1e-2),
        target=2,
        rounds=3,
    )


def test_pca_streamed(benchmark, mnist):
    chunks = np.split(mnist[0].flatten(1).numpy().astype(np.float32), 60)

    def streamed(kind):
        estimator = kind(50)
        for chunk in chunks:
            estimator.partial_fit(chunk)
        return estimator.explained_variance_

    contenders = {
        OURS: lambda: streamed(mlfast.PCA),
        "IncrementalPCA": lambda: streamed(decomposition.IncrementalPCA),
    }
    race(
        benchmark,
        "pca",
        "PCA(50), MNIST in chunks of 1,000",
        contenders,
        same_values(1e-2),
        target=10,
        rounds=1,
    )
