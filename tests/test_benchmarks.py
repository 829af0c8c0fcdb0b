"""The benchmarks' checks pass a right answer, and fail the wrong ones that would be fast."""

import copy
import random
from unittest import mock

import pytest
import torch

from benchmarks import checks, sweep, sweep_cases
from benchmarks.race import same_values
from benchmarks.training.test_trainer import same_training, stock_layers
from mlfast import ops
from mlfast.cli import stock
from mlfast.models import CNN


@pytest.mark.parametrize("bias", [0, -1.5])
def test_wrong_samplers_fail(bias):
    start = (torch.rand(1024, 784) < torch.tensor(bias).sigmoid()).float()
    w, b, c = 0.01 * torch.randn(784, 256), torch.full((784,), float(bias)), torch.zeros(256)
    agree, theirs = checks.same_chains(start, w, b, c), stock.gibbs(start, w, b, c, 3)
    agree(ops.gibbs(start, w, b, c, 3)[0], theirs)
    means = theirs.mean(0).expand_as(start)
    for wrong in (start, stock.gibbs(start, 0 * w, b, c, 1), theirs.roll(1, 1), means):
        with pytest.raises(AssertionError):
            agree(wrong, theirs)


def test_a_model_that_was_not_trained_fails():
    x, y, start = torch.randn(50, 3), torch.randint(2, (50,)), torch.nn.Linear(3, 2)
    trained = copy.deepcopy(start)
    torch.nn.functional.cross_entropy(trained(x), y).backward()
    torch.optim.SGD(trained.parameters(), 0.01).step()
    same_training(start, x, y, 0.3)((0.7, trained), (0.7, trained))
    with pytest.raises(AssertionError):
        same_training(start, x, y, 0.3)((0.7, start), (0.7, trained))


def test_the_stock_cnn_starts_as_ours_does():
    model, x = CNN((3, 9, 9), (4, 5), 6, 2), torch.randn(2, 3, 9, 9)
    torch.testing.assert_close(stock_layers(model)(x), model(x))


def test_right_variances_with_wrong_directions_fail():
    x = torch.randn(200, 5) * torch.arange(1, 6)
    components, variances, _ = ops.pca(x, 2)
    agree = checks.same_components(x, 1e-4)
    agree((variances, components), (variances, components))
    with pytest.raises(AssertionError):
        agree((variances, components.flip(0)), (variances, components))


def test_results_of_another_shape_fail():
    with pytest.raises(AssertionError):
        same_values()(torch.ones(1), torch.ones(5))


def test_the_sweep_stops_at_a_wrong_result():
    wrong = mock.patch.object(ops, "covariance", lambda x: x.mT @ x / (x.shape[-2] - 1))
    *_, ours, theirs, agree = sweep_cases.CASES["covariance"](random.Random(0), 0.1)
    agree(ours(), theirs())
    with wrong, pytest.raises(AssertionError, match=r"covariance .* the results differ"):
        sweep.time_cases("covariance", seed=0, draws=1)
