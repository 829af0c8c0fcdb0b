import numpy as np
import pytest
import torch
import torch_pca
from sklearn import decomposition

import mlfast
from benchmarks.checks import same_components
from benchmarks.ops.test_covariance import centre_and_multiply
from benchmarks.race import OURS, race, same_values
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


@pytest.mark.parametrize("shape", [(60_000, 784), (20_000, 3_072)], ids=str)
def test_pca_dense_images(benchmark, shape):
    """The peer is given them as float32 beforehand."""
    signal = torch.randn(shape[0], 200) / torch.arange(1, 201).sqrt() @ torch.randn(200, shape[1])
    X = (128 + 20 * signal + 5 * torch.randn(shape)).clamp(0, 255).byte().numpy()
    contenders = {
        OURS: fitted(mlfast.PCA(50), X),
        "scikit-learn": fitted(decomposition.PCA(50), X.astype(np.float32)),
    }
    work = "PCA(50).fit, {:,} × {:,} dense uint8".format(*shape)
    race(benchmark, "pca", work, contenders, same_components(X, 1e-2), target=3, rounds=3)


def test_pca_few_of_many(benchmark):
    signal = torch.randn(5000, 300) / torch.arange(1, 301) @ torch.randn(300, 3000)
    X = (signal + 0.1 * torch.randn(5000, 3000)).numpy()
    contenders = {
        OURS: fitted(mlfast.PCA(10), X),
        "scikit-learn": fitted(decomposition.PCA(10), X),
    }
    work = "PCA(10).fit, 5,000 × 3,000"
    race(benchmark, "pca", work, contenders, same_components(X, 1e-4), target=2, rounds=3)


def test_pca_kernel(benchmark):
    X = torch.randn(3000, 384).numpy()  # a flat spectrum, on which iteration is slowest

    def scores(kind):
        return lambda: kind(5, kernel="rbf").fit_transform(X)

    contenders = {OURS: scores(mlfast.KernelPCA), "scikit-learn": scores(decomposition.KernelPCA)}
    work = "KernelPCA(5), rbf, 3,000 × 384"
    race(benchmark, "pca", work, contenders, same_values(1e-3), target=2)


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
