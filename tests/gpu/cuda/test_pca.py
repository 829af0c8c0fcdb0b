"""Covariance and eigensolver in one kernel, on the host's shim and on a GPU."""

import math

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.kernels.gpu.eigh import MOST_FEATURES, MOST_OBSERVATIONS
from tests.accuracy import assert_near
from tests.backends import on_backend
from tests.ops.samples import randn


@pytest.fixture
def check(kernel_device):
    def against_float64(x, k, weights=None):
        on_device = None if weights is None else weights.to(kernel_device)
        with on_backend("cuda") as names:
            results = [part.cpu() for part in ops.pca(x.to(kernel_device), k, weights=on_device)]
        assert names == ["pca"]
        with mlfast.use_backend("reference"):
            assert_near(results, ops.pca(x.double(), k, weights=weights))
        return results

    return against_float64


def clouds(batch, n, d):
    """Problems whose variances are far apart, so that their components are well determined."""
    axes = torch.linalg.qr(randn(batch, d, d)).Q
    return randn(batch, n, d) * 2.0 ** torch.arange(d) @ axes


@pytest.mark.parametrize("n", [29, MOST_OBSERVATIONS])
@pytest.mark.parametrize("d", range(1, MOST_FEATURES + 1))
def test_problems_far_from_the_origin(check, n, d, dtype):
    check((clouds(35, n, d) + 10_000).to(dtype), d)


def test_fewer_rows_than_readers(check):
    check(clouds(3, 3, 3).float(), 1)


def test_rows_of_weight_zero_are_ignored(check):
    x, weights = clouds(9, 30, 3).float(), torch.rand(30)
    x[:, :2], x[:, 17], weights[:2], weights[17] = math.nan, math.inf, 0, 0
    assert all(part.isfinite().all() for part in check(x, 2, weights))


def test_undefined_problem_is_nan_alone(check):
    x, weights = clouds(9, 30, 3).float(), torch.rand(9, 30)
    x[2, 5, 1], weights[6] = math.nan, 0
    _, variances, _ = check(x, 2, weights)
    assert variances.isnan().any(1).nonzero().flatten().tolist() == [2, 6]


def test_constant_column_has_loading_zero(check):
    x = torch.cat((clouds(5, 50, 3).float(), torch.full((5, 50, 1), 7.3)), 2)
    assert not check(x, 3)[0][..., 3].any()
