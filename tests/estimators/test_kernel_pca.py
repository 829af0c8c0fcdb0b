import numpy as np
import pytest
import torch
from sklearn import decomposition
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
    with pytest.raises(ValueError, match="kernel must be one of 'linear'"):
        KernelPCA(kernel="cosine").fit(np.eye(3))


def test_save_and_load(tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 4))
    fitted = KernelPCA(2, kernel="rbf").fit(x)
    save(fitted, tmp_path / "fitted")
    np.testing.assert_array_equal(load(tmp_path / "fitted").transform(x), fitted.transform(x))
