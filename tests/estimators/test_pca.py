import numpy as np
import pytest
import torch
from sklearn import decomposition
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlfast import PCA

ATTRIBUTES = [
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
    "n_components_",
    "n_samples_",
    "n_features_in_",
]


def table(rows=200, columns=12):
    return np.random.default_rng(0).normal(size=(rows, columns)) * np.linspace(1, 5, columns) + 3


@parametrize_with_checks([PCA()])
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [(200, 12), (10, 40)], ids=str)
@pytest.mark.parametrize(
    "settings", [{"n_components": 4}, {"n_components": 0.8, "whiten": True}], ids=str
)
def test_matches_scikit_learn(shape, settings):
    X = table(*shape)
    ours, theirs = PCA(**settings).fit(X), decomposition.PCA(**settings, svd_solver="full").fit(X)
    for name in ATTRIBUTES:
        np.testing.assert_allclose(
            getattr(ours, name), getattr(theirs, name), atol=1e-9, err_msg=name
        )
    scores = theirs.transform(X)
    np.testing.assert_allclose(ours.transform(X), scores, atol=1e-9)
    np.testing.assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores))


def test_tensors_come_back_as_tensors():
    X = table().astype(np.float32)
    scores = PCA(3).fit_transform(torch.from_numpy(X))
    assert torch.equal(scores, torch.from_numpy(PCA(3).fit(X).transform(X)))


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_whitening_beyond_the_rank_gives_zeros(kind):
    X = (table(300, 2) @ table(2, 10)).astype(kind)
    variances = PCA(whiten=True).fit_transform(X).var(0, ddof=1)
    np.testing.assert_allclose(variances, [1, 1] + [0] * 8, rtol=1e-3)


@pytest.mark.parametrize(
    ("X", "message"), [(table(5, 2), "n_components must be"), (table(9, 4) * np.nan, "NaN")]
)
def test_failed_fit_changes_nothing(X, message):
    pca = PCA(3).fit(table())
    before = pca.transform(table())
    with pytest.raises(ValueError, match=message):
        pca.fit(X)
    np.testing.assert_array_equal(pca.transform(table()), before)
