import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlfast import BernoulliRBM
from mlfast.models import RBM
from mlfast.tables import Table

DIGITS = (load_digits().data > 7).astype(np.float64)


class SquashedRBM(BernoulliRBM):
    """Maps the checks' data into [0, 1], and keeps NaN and Inf for the estimator to refuse."""

    def _table(self, X):
        table = Table(X)
        rows = torch.cat(list(table.blocks()))
        return super()._table(rows.sigmoid().where(rows.isfinite(), rows).numpy())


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
