import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import mlfast
from mlfast import BernoulliRBM
from mlfast.models import RBM
from mlfast.tables import Table

DIGITS = (load_digits().data > 7).astype(np.float64)


class SquashedRBM(BernoulliRBM):
    """Maps training data into [0, 1], and keeps NaN and Inf for the estimator to refuse."""

    def _training_table(self, X):
        table = Table(X)
        rows = torch.cat(list(table.blocks()))
        return super()._training_table(rows.sigmoid().where(rows.isfinite(), rows).numpy())


SAMPLED = dict.fromkeys(
    ("check_methods_sample_order_invariance", "check_methods_subset_invariance"),
    "score_samples flips a random unit of each row",
)


@parametrize_with_checks([SquashedRBM(4, n_iter=2)], expected_failed_checks=lambda _: SAMPLED)
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


def log_likelihood(estimator):
    rbm = RBM(64, 12)
    arrays = estimator.components_.T, estimator.intercept_visible_, estimator.intercept_hidden_
    rbm.load_state_dict(dict(zip(rbm.state_dict(), map(torch.from_numpy, arrays), strict=True)))
    return float(rbm.log_likelihood(DIGITS).mean())


def test_learns_as_well_as_scikit_learn_and_reads_its_parameters_alike():
    settings = {"n_components": 12, "learning_rate": 0.02, "random_state": 0}
    ours, theirs = (
        BernoulliRBM(**settings).fit(DIGITS),
        neural_network.BernoulliRBM(**settings).fit(DIGITS),
    )
    assert ours.get_params() == theirs.get_params()
    assert log_likelihood(ours) == pytest.approx(log_likelihood(theirs), abs=1)

    for name in ("components_", "intercept_visible_", "intercept_hidden_"):
        setattr(ours, name, getattr(theirs, name))
    np.testing.assert_allclose(ours.transform(DIGITS), theirs.transform(DIGITS))
    assert ours.score_samples(DIGITS).mean() == pytest.approx(
        theirs.score_samples(DIGITS).mean(), rel=0.2
    )
    assert ours.gibbs(DIGITS).mean() == pytest.approx(theirs.gibbs(DIGITS).mean(), rel=0.05)


def test_seed_decides_the_fit_in_any_form_of_data():
    state = torch.get_rng_state()
    dense, sparse = (
        BernoulliRBM(5, n_iter=1, random_state=1).fit(X)
        for X in (DIGITS, scipy.sparse.csc_array(DIGITS))
    )
    np.testing.assert_array_equal(dense.components_, sparse.components_)
    assert torch.equal(torch.get_rng_state(), state)


def test_unscaled_pixels_are_refused_and_change_nothing():
    rbm = BernoulliRBM(5).partial_fit(DIGITS[:10])
    before = rbm.transform(DIGITS)
    for method in (rbm.fit, rbm.partial_fit):
        with pytest.raises(ValueError, match="scale it"):
            method(16 * DIGITS)
    np.testing.assert_array_equal(rbm.transform(DIGITS), before)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_trains_on_what_a_scaler_rounds_past_the_unit_interval(dtype):
    X = np.random.default_rng(1).normal(30, 10, size=(60, 40)).astype(dtype)
    scaled = MinMaxScaler().fit_transform(X)
    assert scaled.max() > 1
    pipeline = make_pipeline(MinMaxScaler(), BernoulliRBM(3, n_iter=1, random_state=0))
    expected = BernoulliRBM(3, n_iter=1, random_state=0).fit_transform(scaled.clip(0, 1))
    np.testing.assert_allclose(pipeline.fit_transform(X), expected, atol=1e-3)
    assert RBM(40, 3).fit(scaled, epochs=1, progress=False).epochs == 1
    with pytest.raises(ValueError, match="scale it"):
        BernoulliRBM(3).fit(1.01 * scaled)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_transforms_and_scores_any_finite_value_as_scikit_learn_does(form):
    ours = BernoulliRBM(4, n_iter=1).fit(DIGITS[:, 20:21])  # one unit leaves nothing to chance
    theirs = neural_network.BernoulliRBM(4)
    vars(theirs).update(vars(ours))
    X = form([[-255.0], [-0.2], [0], [1.3], [40]])
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X))
    np.testing.assert_allclose(ours.score_samples(X), theirs.score_samples(X), atol=1e-12)
    for method in (ours.transform, ours.score_samples):
        with pytest.raises(ValueError, match="NaN"):
            method(form([[0], [np.nan]]))


def test_training_goes_on_from_h_samples():
    for state in (0, 1):  # two modes that no chain leaves: all units off, and all on
        rbm = BernoulliRBM(3, batch_size=5, learning_rate=1e-6).partial_fit(np.eye(4))
        rbm.components_[:], rbm.intercept_visible_[:], rbm.intercept_hidden_[:] = 20, -30, -40
        rbm.h_samples_ = np.full((5, 3), state)
        rbm.partial_fit(np.eye(4))
        np.testing.assert_array_equal(rbm.h_samples_, np.full((5, 3), float(state)), strict=True)
        np.testing.assert_array_equal(rbm.v_samples_, np.full((5, 4), float(state)), strict=True)


def test_an_estimator_saved_without_h_samples_trains_on():
    rbm, _ = mlfast.load(Path(__file__).parents[1] / "storage/objects_1.safetensors")[
        "BernoulliRBM"
    ]
    assert rbm.h_samples_.shape == (2, 2)
    before = rbm.components_.copy()
    assert (rbm.partial_fit(np.eye(4)).components_ != before).all()


def test_verbose_prints_scikit_learns_lines_and_changes_nothing(capsys):
    def fit(kind, verbose):
        rbm = kind(4, n_iter=2, verbose=verbose, random_state=0).fit(DIGITS[:50])
        return rbm, capsys.readouterr().out

    (loud, ours), (_, theirs) = fit(BernoulliRBM, 1), fit(neural_network.BernoulliRBM, 1)
    assert re.sub(r"\d+\.\d\d", "#", ours) == re.sub(r"\d+\.\d\d", "#", theirs)
    assert f"2, pseudo-likelihood = {loud.score_samples(DIGITS[:50]).mean():.2f}," in ours
    quiet, nothing = fit(BernoulliRBM, 0)
    assert not nothing
    np.testing.assert_array_equal(loud.components_, quiet.components_)
