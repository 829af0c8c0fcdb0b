"""Small variances beside large ones, and those that are exactly 0, on every route."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch
from sklearn import decomposition

from mlfast import PCA, BernoulliRBM, KernelPCA, load, save
from tests.uneven_columns import KINDS, true_variances, uneven_table


def streamed(pca, X, rows):
    for start in range(0, len(X), rows):
        pca.partial_fit(X[start : start + rows])
    return pca


def merged(pca, X):
    return pca.merge(*(PCA(pca.n_components).fit(half) for half in np.split(X, 2)))


def iterating(pca):
    return pca.set_params(svd_solver="arpack", n_oversamples=3)


TALL, WIDE, LARGE_WIDE = (600, 70), (40, 120), (240, 300)
ROUTES = {
    "covariance": (TALL, PCA.fit),
    "few columns": ((300, 8), PCA.fit),
    "small Gram": (WIDE, PCA.fit),
    "Gram": (LARGE_WIDE, PCA.fit),
    "full": (TALL, lambda pca, X: pca.set_params(svd_solver="full").fit(X)),
    "iterative": (TALL, lambda pca, X: iterating(pca).fit(X)),
    "sparse": (TALL, lambda pca, X: pca.fit(scipy.sparse.csr_array(X))),
    "sparse, wide": (WIDE, lambda pca, X: pca.fit(scipy.sparse.csr_array(X))),
    "sparse, iterative": (TALL, lambda pca, X: iterating(pca).fit(scipy.sparse.csr_array(X))),
    "row by row": ((100, 8), lambda pca, X: streamed(pca, X, 1)),
    "short chunks": (TALL, lambda pca, X: streamed(pca, X, 50)),
    "long chunks": (TALL, lambda pca, X: streamed(pca, X, 300)),
    "merged": (TALL, merged),
}
each_route = pytest.mark.parametrize("route", ROUTES)
each_precision = pytest.mark.parametrize("precision", [np.float32, np.float64])


def low_rank(n, d, precision=np.float64, rank=3):
    random = np.random.default_rng(0)
    sizes = np.geomspace(1e3, 1, rank)
    X = random.normal(size=(n, rank)) * sizes @ random.normal(size=(rank, d))
    X[:, d // 2] *= 1e6
    return X.astype(precision)


@each_route
@each_precision
@pytest.mark.parametrize("kind", KINDS)
def test_columns_of_very_different_size(kind, precision, route):
    shape, fit = ROUTES[route]
    X = uneven_table(kind, *shape, precision)
    pca, expected = fit(PCA(4, whiten=True), X), true_variances(X)
    np.testing.assert_allclose(pca.explained_variance_, expected[:4], rtol=1e-3)
    np.testing.assert_allclose(pca.noise_variance_, expected[4:].mean(), rtol=1e-3)
    np.testing.assert_allclose(pca.transform(X).var(0, ddof=1), 1, rtol=2e-3)


@each_route
@each_precision
def test_whitening_tells_a_small_variance_from_none(precision, route):
    shape, fit = ROUTES[route]
    X = low_rank(*shape, precision)
    pca = fit(PCA(4, whiten=True), X)
    np.testing.assert_allclose(pca.transform(X).var(0, ddof=1), [1, 1, 1, 0], rtol=2e-3)
    assert pca.noise_variance_ == 0


@each_precision
def test_stream_that_turns_uneven_and_is_saved_halfway(precision, tmp_path):
    X = uneven_table("net and gross", 600, 8, precision)
    X[:200] = np.random.default_rng(1).normal(size=(200, 8))
    save(streamed(PCA(5), X[:400], 200), tmp_path / "half")
    pca = load(tmp_path / "half").partial_fit(X[400:])
    np.testing.assert_allclose(pca.explained_variance_, true_variances(X)[:5], rtol=1e-3)


def test_rows_fitted_for_fewer_components_are_not_trusted_for_more():
    X = low_rank(5000, 6, np.float32, rank=2) / [1, 1, 1, 1e6, 1, 1]
    X = (X + np.random.default_rng(1).normal(size=X.shape) * [300, 1, 1, 1, 1, 1]).astype("f4")
    with pytest.raises(ValueError, match="fitted with a smaller n_components"):
        PCA(5).merge(PCA(1).fit(X)).transform(X)


@each_precision
@pytest.mark.parametrize("solver", ["auto", "full"])
def test_mle_counts_the_rank_of_derived_columns(solver, precision):
    for scale in (1e-12, 1, 1e6):
        X = (low_rank(300, 12, rank=4) * scale).astype(precision)
        assert PCA("mle", svd_solver=solver).fit(X).n_components_ == 4
    assert streamed(PCA("mle"), X, 100).n_components_ == 4


@pytest.mark.parametrize("seed", range(12))
def test_mle_agrees_with_scikit_learn_on_weak_signals(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(20 + 30 * seed, 2 + seed)) * (1 + random.exponential(0.5, 2 + seed))
    assert PCA("mle").fit(X).n_components_ == decomposition.PCA("mle").fit(X).n_components_


@pytest.mark.parametrize(
    ("shape", "count"), [((8, 30), None), ((8, 30), 3), ((200, 6), None), ((200, 6), 3)], ids=str
)
def test_singular_model_has_no_density(shape, count):
    X = low_rank(*shape)
    pca = PCA(count).fit(X)
    for method in (lambda: pca.score(X), pca.get_precision):
        with pytest.raises(ValueError, match="singular: the data varied in only 3 of"):
            method()


@each_precision
@pytest.mark.parametrize("count", [3, 8])
def test_scores_beside_a_large_column(count, precision):
    X = uneven_table("price first", 300, 8, precision)
    pca = PCA(count).fit(X)
    # Nearly: the price is one direction, and what it does not explain of the others the rest.
    price, others = X[:, 0] - X[:, 0].mean(dtype=float), X[:, 1:] - X[:, 1:].mean(0, dtype=float)
    others -= np.outer(price, price @ others / (price @ price))
    expected = decomposition.PCA(count - 1, svd_solver="full").fit(others).score_samples(others)
    expected += scipy.stats.norm(0, price.std(ddof=1)).logpdf(price)
    np.testing.assert_allclose(pca.score_samples(X), expected, atol=1e-2)


@each_precision
@pytest.mark.parametrize("kind", KINDS)
def test_linear_kernel(kind, precision):
    X = uneven_table(kind, 60, 8, precision)
    pca, expected = KernelPCA().fit(X), true_variances(X)
    np.testing.assert_allclose(pca.eigenvalues_ / 59, expected, rtol=1e-3)
    np.testing.assert_allclose(pca.transform(X).astype(float).var(0, ddof=1), expected, rtol=1e-3)


def test_rbf_kernel_of_close_rows_far_from_their_mean():
    X = np.random.default_rng(0).normal(size=(60, 3))
    near, far = (X + np.arange(60)[:, None] % 2 * [distance, 0, 0] for distance in (50, 1e9))
    np.testing.assert_allclose(
        *(KernelPCA(4, kernel="rbf").fit(rows).eigenvalues_ for rows in (far, near)), rtol=1e-5
    )


@pytest.mark.parametrize("form", [np.ma.asarray, list], ids=["whole", "list of rows"])
@pytest.mark.parametrize("estimator", [PCA(1), KernelPCA(1), BernoulliRBM(1, n_iter=1)], ids=repr)
def test_masked_values_are_refused(estimator, form):
    X = np.ma.masked_array(np.random.default_rng(0).random((20, 3)), mask=False)
    estimator.fit(form(X))  # nothing is hidden yet
    X[7, 1] = np.ma.masked
    for name in ("fit", "partial_fit", "transform", "inverse_transform", "score_samples"):
        if hasattr(estimator, name):
            with pytest.raises(ValueError, match="X has masked values"):
                getattr(estimator, name)(form(X))


@each_precision
@pytest.mark.parametrize("route", ["covariance", "few columns", "small Gram", "sparse", "merged"])
@pytest.mark.parametrize("kind", KINDS)
def test_all_components_of_uneven_columns(kind, precision, route):
    shape, fit = ROUTES[route]
    X = uneven_table(kind, *shape, precision)
    count = min(len(X) - 1, X.shape[1])
    variances = fit(PCA(), X).explained_variance_
    np.testing.assert_allclose(variances[:count], true_variances(X)[:count], rtol=1e-3)


@each_precision
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("standardize", [False, True])
def test_one_hot_columns_take_one_look_more_and_no_svd(standardize, form, precision):
    random = np.random.default_rng(0)
    blocks = [np.eye(count)[random.integers(count, size=6000)] for count in (3, 8, 20)]
    X = np.column_stack((*blocks, np.full(6000, 7), random.normal(size=6000))).astype(precision)
    X[:, 0] += 3e-3 * random.normal(size=6000)  # a real variance beside the three that are 0
    with mock.patch("torch.linalg.svd", wraps=torch.linalg.svd) as svd:
        pca = PCA(whiten=True, standardize=standardize).fit(form(X[:4000]))
    # SciPy's long sums are too rough to show that a variance of float64 data is 0.
    assert not svd.called or (form, precision) == (scipy.sparse.csr_array, np.float64)
    for rows in (X[:4000], X):
        if rows is X:
            pca.partial_fit(form(X[4000:]))
        expected = true_variances(rows / (1 if pca.scale_ is None else pca.scale_.astype(float)))
        np.testing.assert_allclose(pca.explained_variance_[:30], expected[:30], rtol=1e-3)
        np.testing.assert_allclose(
            pca.transform(rows).var(0, ddof=1), np.arange(33) < 30, rtol=2e-3
        )
