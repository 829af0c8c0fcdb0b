import pytest
import torch

from mlfast import ops
from tests.accuracy import assert_near
from tests.backends import on_backend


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
    assert_near(((x - mean) @ components.T).var(0), variances)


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
    assert "_reduce" in names
    with on_backend("reference"):
        assert_near(results, ops.pca(x.double(), 2))
