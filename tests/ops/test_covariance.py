import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.covariance import OAS, ShrunkCovariance

from mlfast import ops
from tests.accuracy import assert_identical, assert_near
from tests.backends import on_backend


@pytest.mark.kernel
@given(st.integers(2, 5000), st.integers(1, 70), st.booleans())
def test_any_shape_matches_numpy(n, d, weighted):
    torch.manual_seed(0)
    x, weights = torch.randn(n, d), torch.rand(n) + 0.5 if weighted else None
    with on_backend("numba"):
        result = ops.covariance(x, weights=weights)
    expected = np.cov(x.numpy().T, aweights=None if weights is None else weights.numpy())
    assert_near(result, torch.from_numpy(expected).reshape(d, d))
    assert_identical(result, result.T)


@pytest.mark.parametrize("drift", [0, 1000])
@pytest.mark.parametrize("d", [2, 9])
def test_large_mean_costs_no_accuracy(d, drift, backend):
    x = torch.randn(100_000, d) * torch.arange(1, d + 1) + 10_000
    x[:, 0] += torch.linspace(0, drift, len(x))
    expected = x.double().T.cov()
    spreads = expected.diag().sqrt()
    scale = spreads.outer(spreads)
    assert_near((ops.covariance(x) / scale).float(), expected / scale)


@pytest.mark.parametrize("n", [128, 511, 512, 513, 1024, 4097])
def test_few_long_columns(n):
    x = torch.randn(8, 4, n).mT
    with on_backend("numba") as kernels:
        result = ops.covariance(x)
    assert_near(result, torch.stack([problem.double().T.cov() for problem in x]))
    assert ("_scatter_segment" in kernels) == (n > 384)  # else a problem per lane


def test_constant_column_is_exactly_zero(backend):
    x = torch.randn(5000, 3)
    x[:, 1] = 14.62
    assert not ops.covariance(x)[1].any()


@pytest.mark.parametrize("d", [2, 9])
def test_rows_of_weight_zero_are_ignored(d, backend):
    x, keep = torch.randn(9000, d), torch.rand(9000) < 0.5
    keep[:3000] = False  # whole chunks and a whole segment
    x[~keep] = math.nan
    result = ops.covariance(x.requires_grad_(), weights=keep)
    assert_near(result, x[keep].double().T.cov())
    result.sum().backward()
    assert not x.grad[~keep].any()
    assert x.grad.isfinite().all()


def test_problem_without_weight_gives_nan_for_itself_alone(backend):
    x, weights = torch.randn(3, 20, 4), torch.ones(3, 20)
    weights[1] = 0
    assert ops.covariance(x, weights=weights).isnan().all((1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(2, 701, 37), (70_001, 3), (5, 2, 1)], ids=str)
def test_uint8_is_exact(shape, backend):
    pixels = 255 * (torch.rand(shape) < 0.9).byte()
    pixels[..., 0, :] = 0  # the largest sums that there can be
    pixels[..., -1] = torch.randint(256, shape[:-1])
    x, n = pixels.long(), shape[-2]
    exact = (n * x.mT @ x - x.sum(-2)[..., None] * x.sum(-2)[..., None, :]).double() / (n * (n - 1))
    torch.testing.assert_close(ops.covariance(pixels), exact.float(), rtol=2**-23, atol=1e-9)


@pytest.mark.parametrize("kind", [torch.bool, torch.int16, torch.int64], ids=str)
def test_other_integers(kind, backend):
    x = torch.randint(-1, 3, (70, 20)).to(kind)
    assert_near(ops.covariance(x), x.double().T.cov())


def test_gradient_of_the_weights():
    x, weights = torch.randn(6, 3).double(), torch.rand(6).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda w: ops.covariance(x, weights=w), weights)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.zeros(1, 3), {}, "at least 2 observations"),
        (torch.zeros(3, 2), {"correction": -1}, "correction must be at least 0"),
        (torch.zeros(3, 2), {"shrinkage": 1.5}, "shrinkage must be .* got 1.5"),
        (torch.zeros(3, 2), {"shrinkage": "auto"}, "shrinkage must be .* got 'auto'"),
        (torch.zeros(3, 2), {"weights": torch.ones(2)}, "weights must have shape"),
        (torch.zeros(3, 2), {"weights": torch.tensor([1, -1, 1])}, "not negative"),
        (torch.zeros(3, 2), {"weights": torch.tensor([1, math.nan, 1])}, "finite"),
    ],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(ValueError, match=message):
        ops.covariance(x, **options)


def test_one_weight_far_above_the_rest(backend):
    x, weights = torch.randn(50, 3), torch.full((50,), 1e-7).index_fill(0, torch.tensor(9), 1)
    assert_near(ops.covariance(x, weights=weights), x.double().T.cov(aweights=weights.double()))


@pytest.mark.parametrize("shape", [(10, 30), (200, 4), (9, 1)], ids=str)
def test_shrinkage_matches_scikit_learn(shape, backend):
    x = torch.randn(3, *shape).double() * torch.arange(1, shape[1] + 1)
    for shrinkage, estimate in (("oas", OAS()), (0.3, ShrunkCovariance(shrinkage=0.3))):
        expected = np.stack([estimate.fit(problem.numpy()).covariance_ for problem in x])
        result = ops.covariance(x, correction=0, shrinkage=shrinkage)
        assert_near(result, torch.from_numpy(expected))
        large = ops.covariance(1e15 * x.float(), correction=0, shrinkage=shrinkage)
        assert_near(large / 1e30, result)


def test_oracle_shrinkage_counts_the_rows_that_have_weight(backend):
    x = torch.randn(2, 20, 6).double().mul_(torch.arange(6)).requires_grad_()
    shrunk = functools.partial(ops.covariance, weights=torch.arange(20) < 12, shrinkage="oas")
    assert_near(shrunk(x), torch.ops.mlfast.covariance(x[:, :12], shrinkage="oas"))
    assert torch.autograd.gradcheck(shrunk, x, fast_mode=True)
    assert not shrunk(torch.ones(20, 6)).any()


@pytest.mark.parametrize("shrinkage", ["oas", 0.2])
def test_shrinkage_compiles(shrinkage):
    x, shrunk = torch.randn(5, 8), lambda x: ops.covariance(x, shrinkage=shrinkage)
    assert_near(torch.compile(shrunk, fullgraph=True, backend="aot_eager")(x), shrunk(x))
