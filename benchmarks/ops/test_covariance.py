import math

import pytest
import torch

from benchmarks.race import OURS, race
from mlfast import ops

TARGETS = {
    (200_000, 32, 3): 10,
    (2_000, 256, 22): 5,
    (256, 1_024, 64): 4,
    (16, 1_369, 384): 1.6,
}


def centre_and_multiply(x):
    """Takes a tensor or an array."""
    centred = x - x.mean(-2)[..., None, :]
    return centred.swapaxes(-2, -1) @ centred / (x.shape[-2] - 1)


@pytest.mark.parametrize("shape", TARGETS, ids=str)
def test_covariance(benchmark, shape):
    x, compiled = torch.randn(shape) + 3, torch.compile(centre_and_multiply)
    contenders = {
        OURS: lambda: ops.covariance(x),
        "torch": lambda: centre_and_multiply(x),
        "compiled": lambda: compiled(x),
        "NumPy": lambda: centre_and_multiply(x.numpy()),
    }
    work = "covariance, {:,} × {:,} × {}".format(*shape)
    race(
        benchmark,
        "covariance",
        work,
        contenders,
        target=TARGETS[shape],
        flops=2 * math.prod(shape) * shape[-1],
    )
