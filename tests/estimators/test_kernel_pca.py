import numpy as np
import pytest
import torch
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlfast import KernelPCA, load, save


@parametrize_with_checks([KernelPCA(), KernelPCA(2, kernel="rbf")])
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("rows", "kernel"), [(60, "linear"), (60, "poly"), (200, "rbf"), (500, "poly"), (2100, "rbf")]
)
def test_matches_scikit_learn(rows, kernel):
    X, new = np.split(
        np.random.default_rng(0).normal(size=(rows + 9, 5)) * np.arange(1, 6) / 3, [rows]
    )
    ours = KernelPCA(3, kernel=kernel).fit(X)
    theirs = decomposition.KernelPCA(3, kernel=kernel, random_state=0).fit(X)
    np.testing.assert_allclose(ours.eigenvalues_, theirs.eigenvalues_)
    np.testing.assert_allclose(ours.transform(new), theirs.transform(new), atol=1e-7)


@pytest.mark.parametrize(
    ("kernel", "gamma"),
    [("rbf", 0.1), ("rbf", 3), ("rbf", 1e4), ("linear", None)],
    ids=["decaying", "clustered", "repeated", "low rank"],
)
def test_few_components_are_the_first_of_all(kernel, gamma):
    X = np.random.default_rng(0).normal(size=(600, 3 if kernel == "linear" else 10))
    few, every = (KernelPCA(k, kernel=kernel, gamma=gamma).fit(X) for k in (4, 600))
    np.testing.assert_allclose(few.eigenvalues_, every.eigenvalues_[:4], rtol=1e-12)
    np.testing.assert_allclose(few.eigenvectors_.T @ few.eigenvectors_, np.eye(4), atol=1e-12)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_fit_transform_is_fit_then_transform(kernel, order):
    X = np.random.default_rng(0).normal(size=(500, 5)).copy(order)
    pca = KernelPCA(3, kernel=kernel)
    np.testing.assert_array_equal(pca.fit_transform(X), pca.transform(X))


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_scores_of_a_tensor_have_a_gradient(kernel):
    X, pca = torch.randn(8, 3).double().requires_grad_(), KernelPCA(2, kernel=kernel)
    assert pca.fit_transform(X).requires_grad
    assert torch.autograd.gradcheck(pca.transform, X)


def test_by_default_keeps_the_rank():
    assert KernelPCA().fit_transform(np.random.default_rng(0).normal(size=(30, 4)) + 1e4).shape == (
        30,
        4,
    )


def test_unknown_kernel():
    with pytest.raises(ValueError, match="'kernel' parameter of KernelPCA must be"):
        KernelPCA(kernel="gaussian").fit(np.eye(3))


def test_save_and_load(tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 4))
    fitted = KernelPCA(2, kernel="rbf").fit(x)
    save(fitted, tmp_path / "fitted")
    np.testing.assert_array_equal(load(tmp_path / "fitted").transform(x), fitted.transform(x))


def cloud(rows, columns, dtype=np.float64):
    return (
        np.random.default_rng(0).normal(size=(rows, columns)) / np.arange(1, columns + 1)
    ).astype(dtype)


def laplacian(x, y, width):
    return np.exp(-np.abs(x - y).sum() / width)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "sigmoid", "gamma": 0.05},
        {"kernel": "cosine"},
        {"kernel": "poly", "alpha": 0.1},
        {"kernel": "rbf", "alpha": 1e-3},
        {"kernel": "linear"},
        {"kernel": laplacian, "kernel_params": {"width": 3}},
    ],
    ids=lambda settings: str(settings["kernel"])[:19],
)
def test_every_kernel_and_its_inverse(settings):
    X, new = np.split(cloud(50, 5) + 0.5, [40])
    new[0] = 0
    ours, theirs = (
        kind(3, fit_inverse_transform=True, **settings).fit(X)
        for kind in (KernelPCA, decomposition.KernelPCA)
    )
    scores = theirs.transform(new)
    np.testing.assert_allclose(ours.transform(new), scores, atol=1e-9)
    np.testing.assert_allclose(
        ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-8
    )


def test_precomputed_kernel():
    X, new = np.split(cloud(50, 5), [40])
    matrix = X @ X.T
    pca = KernelPCA(kernel="precomputed").fit(matrix)
    np.testing.assert_array_equal(matrix, X @ X.T)
    np.testing.assert_allclose(pca.transform(new @ X.T), KernelPCA().fit(X).transform(new))
    assert len(pca.fit(matrix.astype("f4")).eigenvalues_) == 5
    for wrong, message in ((matrix[:9], "square"), (np.tril(matrix), "symmetric")):
        with pytest.raises(ValueError, match=f"must be {message}"):
            pca.fit(wrong)


def test_inverse_transform_must_be_fitted():
    X = cloud(20, 3)
    pca = KernelPCA(2, fit_inverse_transform=True).fit(X)
    with pytest.raises(ValueError, match="must have 2 columns, got 3"):
        pca.inverse_transform(X)
    with pytest.raises(ValueError, match="singular with alpha=0"):
        pca.set_params(alpha=0).fit(X)
    with pytest.raises(NotFittedError, match="fit_inverse_transform=True"):
        pca.set_params(fit_inverse_transform=False).fit(X).inverse_transform(X[:, :2])


@pytest.mark.parametrize(
    ("settings", "count", "precision"),
    [
        ({"kernel": "rbf"}, 4, np.float32),
        ({"kernel": "linear"}, 4, np.float32),
        ({"kernel": "rbf", "gamma": 1e-7}, 4, np.float64),  # the kernel is 1 but for a few bits
        ({"kernel": "linear"}, 9, np.float64),  # beyond the rank
        ({"kernel": "poly", "degree": 2}, None, np.float64),
    ],
    ids=str,
)
def test_float32_serves_only_where_it_loses_nothing(settings, count, precision):
    X = cloud(600, 6, np.float32)
    single, double = (KernelPCA(count, **settings).fit(rows) for rows in (X, X.astype(float)))
    assert single.eigenvalues_.dtype == precision
    np.testing.assert_allclose(single.eigenvalues_, double.eigenvalues_, rtol=1e-5)
    scores, exact = single.transform(X), double.transform(X.astype(float))
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, exact, atol=1e-4 * np.abs(exact).max())
