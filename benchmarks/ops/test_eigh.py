import numpy as np
import pytest
import torch

from benchmarks.race import OURS, race, same_values
from mlfast import ops

TARGETS = {
    (200_000, 3): 30,
    (50_000, 8): None,
    (10_000, 16): 5,
    (2_000, 32): None,
    (500, 64): None,
    (64, 128): None,
}


def same_decomposition(ours, theirs):
    def rebuilt(values, vectors):
        values, vectors = torch.as_tensor(values), torch.as_tensor(vectors)
        return values, vectors * values[..., None, :] @ vectors.mT

    same_values(1e-5)(rebuilt(*ours), rebuilt(*theirs))


@pytest.mark.parametrize(("batch", "n"), TARGETS)
def test_eigh(benchmark, batch, n):
    noise = torch.randn(batch, n, n)
    matrices = noise + noise.mT
    contenders = {
        OURS: lambda: ops.eigh(matrices),
        "torch": lambda: torch.linalg.eigh(matrices),
        "NumPy": lambda: np.linalg.eigh(matrices.numpy()),
    }
    work = f"eigh, {batch:,} × {n}²"
    race(benchmark, "eigh", work, contenders, same_decomposition, target=TARGETS[batch, n])
