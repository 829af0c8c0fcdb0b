import copy
from unittest import mock

import pytest
import torch

from mlfast import EarlyStopping, ops
from mlfast.models import RBM
from tests.accuracy import assert_identical, assert_near

STRIPES = torch.eye(3).repeat_interleave(4, 1).repeat(40, 1)


@pytest.mark.parametrize(("method", "steps"), [("cd", 1), ("cd", 3), ("pcd", 1)])
def test_learns_to_prefer_the_data(method, steps):
    rbm = RBM(12, 8)
    history = rbm.fit(
        STRIPES, epochs=30, batch_size=20, lr=0.3, method=method, steps=steps, progress=False
    )
    assert history["reconstruction_error"][-1] < history["reconstruction_error"][0] / 2
    assert rbm.free_energy(STRIPES).max() < rbm.free_energy(STRIPES.roll(2, 1)).min()
    assert_identical(rbm.reconstruct(STRIPES).round(), STRIPES)
    assert (rbm.sample(200, 50)[:, None] == STRIPES[:3]).all(2).any(1).float().mean() > 0.4


def test_update_follows_the_likelihood_gradient():
    rbm, data, chains = RBM(12, 5), torch.rand(7, 12), STRIPES[:3]
    gap = rbm.free_energy(chains).mean() - rbm.free_energy(data).mean()
    slopes = torch.autograd.grad(gap, list(rbm.parameters()))
    expected = [p + 0.5 * slope for p, slope in zip(rbm.parameters(), slopes, strict=True)]
    with mock.patch.object(ops, "gibbs", side_effect=[(chains, None), (data, None)]):
        rbm.fit(data, epochs=1, lr=0.5, method="pcd", progress=False)
    assert_near(rbm.parameters(), expected, slack=10)


def test_ragged_batches_of_boolean_images_with_early_stopping():
    images = STRIPES[:23].view(23, 3, 4).bool().numpy()
    stopping = EarlyStopping(2, "val_reconstruction_error")
    history = RBM(12, 4).fit(
        images, batch_size=10, method="pcd", early_stopping=stopping, progress=False
    )
    assert history.best_epoch is not None


@pytest.mark.parametrize(
    ("data", "message"),
    [(torch.cat((STRIPES, 255 * STRIPES[:1])), "scale it"), (STRIPES[:, 1:], r"\(\.\.\., 12\)")],
)
def test_bad_data_is_refused_before_any_parameter_changes(data, message):
    rbm = RBM(12, 4)
    before = copy.deepcopy(rbm.state_dict())
    with pytest.raises(ValueError, match=message):
        rbm.fit(data, batch_size=2, progress=False)
    assert_identical(rbm.state_dict(), before)
