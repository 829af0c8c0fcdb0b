import numpy as np
import pytest
import torch

from mlfast import ops
from mlfast.ops.covariance import Observations
from mlfast.ops.pca import _in_own_basis
from tests.accuracy import assert_near
from tests.backends import on_backend
from tests.uneven_columns import KINDS, true_variances, uneven_table


def test_variances_far_from_the_origin(backend):
    x = torch.randn(100_000, 8) * torch.arange(1, 9) + 10_000
    _, variances, _ = ops.pca(x, 8)
    torch.testing.assert_close(variances, torch.arange(8.0, 0, -1) ** 2, rtol=0.02, atol=0)


def test_constant_column_changes_nothing(backend):
    x = torch.randn(300, 5) * torch.arange(1, 6)
    components, variances, _ = ops.pca(torch.cat((x, torch.full((300, 1), 7.3)), 1), 3)
    assert_near((components[:, :5], variances), ops.pca(x, 3)[:2])
    assert not components[:, 5].any()


def test_wide_data_goes_through_the_gram_matrix():
    x = torch.randn(100, 200_000)  # its covariance would take 160 GB
    components, variances, mean = ops.pca(x, 2)
    assert_near(variances, ((x - mean).double() @ components.double().T).var(0))


def test_components_beyond_the_rank_are_orthonormal(backend):
    components, variances, _ = ops.pca(torch.randn(6, 2) @ torch.randn(2, 40), 6)
    assert_near(components @ components.T, torch.eye(6))
    assert (variances >= 0).all()


@pytest.mark.parametrize("k", [0, 4])
def test_impossible_component_count(k):
    with pytest.raises(ValueError, match=f"k must be at (least 1|most 3).*got {k}"):
        ops.pca(torch.zeros(10, 3), k)


@pytest.mark.parametrize("shape", [(3, 300, 140), (3, 140, 300)], ids=str)
def test_few_components_of_problems_far_from_the_origin_or_not_finite(shape):
    x = torch.randn(shape)
    x[..., :2] *= torch.tensor([50, 20])
    x += 10_000
    x[1, 5, 5] = torch.nan
    with on_backend("numba") as names:
        results = ops.pca(x, 2)
    assert "_solve_reduced" in names
    with on_backend("reference"):
        assert_near(results, ops.pca(x.double(), 2))


def assert_true_components(x, components, variances):
    expected = true_variances(x.numpy())[: len(variances)]
    np.testing.assert_allclose(variances, expected, rtol=1e-3)
    scores = (x.double() - x.double().mean(0)) @ components.double().T
    np.testing.assert_allclose(scores.var(0), expected, rtol=1e-3)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(300, 8), (300, 90), (40, 120)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_columns_of_very_different_size(kind, shape, precision, backend):
    x = torch.from_numpy(uneven_table(kind, *shape, precision))
    batch = torch.stack((torch.randn_like(x), x, torch.full_like(x, torch.nan)))
    for k in (5, min(shape) - 1):
        components, variances, _ = ops.pca(batch, k)
        assert_true_components(x, components[1], variances[1])
        assert_near(variances[0], ops.pca(batch[0], k)[1])
        assert variances[2].isnan().all()


@pytest.mark.parametrize("way", ["compiled", "mapped", "weighted", "as in a CUDA graph"])
def test_small_variances_survive_where_python_cannot_branch(way):
    x = torch.from_numpy(uneven_table("net and gross", 100, 6, np.float64))
    if way == "compiled":
        results = torch.compile(ops.pca, fullgraph=True, backend="aot_eager")(x, 4)
    elif way == "mapped":
        results = [part[0] for part in torch.vmap(lambda x: ops.pca(x, 4))(x[None])]
    elif way == "weighted":
        results = ops.pca(torch.cat((x, torch.nan * x[:1])), 4, weights=torch.arange(101) < 100)
    else:
        results = _in_own_basis(Observations(x, None, 1), 4)
    assert_true_components(x, *results[:2])


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(60, 8), (12, 30)], ids=str)
@pytest.mark.parametrize("kind", ["price first", "net and gross"])
def test_gradient_of_small_components(kind, shape, precision, backend):
    x = torch.from_numpy(uneven_table(kind, *shape, precision)).requires_grad_()
    exact, weights = x.detach().double().requires_grad_(), torch.randn(shape[1]).double()
    _, values, rows = torch.linalg.svd(exact - exact.mean(0), full_matrices=False)
    for components, variances in (ops.pca(x, 3)[:2], (rows, values**2 / (len(x) - 1))):
        ((components[1].double() @ weights) ** 2 + 100 * variances[2]).backward()
    assert (x.grad - exact.grad).norm() < 1e-3 * exact.grad.norm()


@pytest.mark.parametrize("shape", [(60, 8), (12, 30)], ids=str)
def test_compiled_gradient_of_small_components(shape):
    x = torch.from_numpy(uneven_table("price first", *shape, np.float32)).requires_grad_()

    def loss(x):
        components, variances, mean = ops.pca(x, 3)
        return components[1].sum() + 100 * variances[2] + mean[1]

    compiled = torch.compile(loss, fullgraph=True, dynamic=False, backend="aot_eager")
    assert_near(*(torch.autograd.grad(function(x), x) for function in (compiled, loss)), 30)


def test_ordinary_and_flat_clouds_take_no_svd():
    clouds = torch.randn(3, 50, 32, 3)
    clouds[1, ..., 2] = 7
    clouds[2] = clouds[2, ..., :2] @ torch.tensor([[1, 0.3, 0.5], [0.2, 1, -0.6]])
    with torch.profiler.profile() as profile:
        ops.pca(clouds, 3)
    assert not [event for event in profile.events() if "svd" in event.name]
