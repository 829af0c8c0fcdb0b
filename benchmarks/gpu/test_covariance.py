import pytest
import torch

from benchmarks.gpu.meters import DEVICE, EAGER, GRAPHED
from benchmarks.gpu.peers import XsyevBatched, same_matrices, torch_eigh
from benchmarks.ops.test_covariance import centre_and_multiply
from benchmarks.race import OURS, race, same_values
from mlfast import ops

pytestmark = pytest.mark.gpu

# Each is larger than an H100's cache.
SHAPES = [(200_000, 32, 3), (8_192, 256, 22), (1_024, 1_024, 64), (1, 1_000_000, 64)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_covariance(benchmark, shape):
    x, compiled = torch.randn(shape, device=DEVICE) + 3, torch.compile(centre_and_multiply)
    contenders = {
        OURS: lambda: ops.covariance(x),
        "torch": lambda: centre_and_multiply(x),
        "compiled": lambda: compiled(x),
    }
    work = "covariance, {:,} × {:,} × {}".format(*shape)
    agree = same_values(1e-3)  # the peers' float32 sums lose digits over a million rows
    race(benchmark, "covariance and pca", work, contenders, agree, target=3, meter=GRAPHED)


def mean_and_covariance(x):
    return x.mean(-2), centre_and_multiply(x)


def same_leading_part(ours, theirs):
    same_matrices(*((variances, rows.mT, mean) for rows, variances, mean in (ours, theirs)))


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_pca(benchmark, shape):
    k, moments = 2, torch.compile(mean_and_covariance)
    x = torch.randn(shape, device=DEVICE) * 0.7 ** torch.arange(shape[-1], device=DEVICE) + 3

    def with_solver(eigh):
        mean, covariance = moments(x)
        values, vectors = eigh(covariance)
        return vectors.mT[:, -k:].flip(1), values[:, -k:].flip(1), mean

    cusolver = XsyevBatched(moments(x)[1])
    contenders = {
        OURS: lambda: ops.pca(x, k),
        "compiled + cusolverDnXsyevBatched": lambda: with_solver(cusolver),
        "compiled + torch": lambda: with_solver(torch_eigh),
    }
    work = "pca, {:,} × {:,} × {}".format(*shape)
    race(
        benchmark, "covariance and pca", work, contenders, same_leading_part, target=3, meter=EAGER
    )
