import math

import pytest
import torch

from mlfast import ops
from mlfast.kernels.gpu import covariance as kernel
from mlfast.ops.covariance import moments, observations
from tests.accuracy import assert_identical, assert_near
from tests.backends import on_backend
from tests.gpu.triton.tensors import spread_out


def covariance(x, device, weights=None, **options):
    with on_backend("triton"):
        weights = None if weights is None else weights.to(device)
        return ops.covariance(x.to(device), weights=weights, **options).cpu()


def exact(x, weights=None, **options):
    if x.ndim == 2:
        weights = None if weights is None else weights.double()
        return x.double().T.cov(aweights=weights, **options).reshape(x.shape[1], -1)
    rows = [None] * len(x) if weights is None else weights.expand(x.shape[:-1])
    return torch.stack([exact(*pair, **options) for pair in zip(x, rows, strict=True)])


def assert_near_in_every_entry(actual, expected):
    """Relative to its two features' spreads, so that a wide feature hides nothing."""
    spreads = expected.diag().sqrt()
    scale = spreads.outer(spreads)
    assert_near((actual / scale).float(), expected / scale)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2, 1),
        (7, 33, 3),
        (3, 9, 8),
        (2, 40, 9),
        (2, 31, 22),
        (1, 70, 64),
        (2, 20, 130),
        (3, 530, 3),
    ],
    ids=str,
)
def test_matches_float64_and_is_symmetric(shape, weighted, device):
    x, weights = torch.randn(shape) + 3, torch.rand(shape[:2]) + 0.1 if weighted else None
    result = covariance(x, device, weights)
    assert_near(result, exact(x, weights))
    assert_identical(result, result.mT)


def test_segments_merge_in_several_rounds(device, monkeypatch):
    monkeypatch.setattr(kernel, "_SHORTEST_SEGMENT", 16)
    x = torch.randn(1100, 2) + torch.linspace(0, 50, 1100)[:, None]
    with on_backend("triton") as kernels:
        assert_near(ops.covariance(x.to(device)).cpu(), exact(x))
    assert len(kernels) == 3


def test_segments_of_several_tiles(device, monkeypatch):
    monkeypatch.setattr(kernel, "_SHORTEST_SEGMENT", 16)
    x = torch.randn(2, 40, 65) + torch.arange(40)[:, None]
    assert_near(covariance(x, device, correction=0), exact(x, correction=0))


def test_large_mean_drift_and_outliers_cost_no_accuracy(device):
    x = torch.randn(1024, 8) * torch.arange(1, 9) + 10_000
    x[:, 0] += torch.linspace(0, 1000, len(x))
    x[:32, 1] += 1e4  # the rows that give the first segment its centre
    x[0, 2] = 1e9  # the origin
    x[:, 3] *= 1e-15
    assert_near_in_every_entry(covariance(x, device), exact(x))


def test_constant_column_is_exactly_zero(device):
    x = torch.randn(1000, 3)
    x[:, 1] = 14.62
    assert not covariance(x, device)[1].any()


def test_rows_of_weight_zero_are_ignored(device):
    x, keep = torch.randn(800, 5) + 1000, torch.rand(800) < 0.5
    keep[:400] = False  # a whole segment, and the start of the next
    x[~keep] = math.nan
    assert_near(covariance(x, device, keep), exact(x[keep]))


def test_one_weight_far_above_the_rest(device):
    x, weights = torch.randn(50, 3), torch.full((50,), 1e-7).index_fill(0, torch.tensor(9), 1)
    assert_near(covariance(x, device, weights), exact(x, weights))


def test_trouble_stays_in_its_own_feature_and_problem(device):
    x, weights = torch.randn(4, 20, 3), torch.ones(4, 20)  # side by side in one tile
    x[0, 5, 1], x[1, 0, 2], weights[2] = math.nan, math.inf, 0
    expected = exact(x)
    assert_near(covariance(x, device), expected)
    assert_near(covariance(x, device, weights), expected.index_fill(0, torch.tensor(2), math.nan))


def test_any_strides_and_offsets_past_32_bits(device):
    x, weights = torch.randn(2, 33, 3), torch.rand(33)
    far = spread_out(x, (1, 2**26 + 1, 2), device)
    assert_near(covariance(far, device, weights), exact(x, weights))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_halves_are_computed_in_float32(half, device):
    x = torch.randn(40, 5).to(half)
    assert_identical(covariance(x, device), covariance(x.float(), device).to(half))


def test_mean_and_gradient_of_merged_segments(device):
    x = (torch.randn(2, 520, 3) + 5).requires_grad_()
    data = observations(x.to(device), None, 1)
    with on_backend("triton"):
        offset, matrix = moments(data)
    assert_near((offset + data.origin()).cpu(), x.double().mean(1))
    assert offset.is_contiguous()
    assert matrix.is_contiguous()
    assert_near(*(torch.autograd.grad(y.square().sum(), x) for y in (matrix, exact(x))))
