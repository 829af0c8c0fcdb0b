import numpy as np
import pytest
import torch

from benchmarks.race import OURS, race, same_values
from mlfast import ops

TARGETS = {
    (200_000, 3): 50,
    (50_000, 8): 14,
    (10_000, 16): 9,
    (2_000, 32): 6,
    (500, 64): 4,
    (64, 128): 2,
}
CASES = [
    *((*shape, torch.float32, target) for shape, target in TARGETS.items()),
    *((*shape, torch.float64, target / 2) for shape, target in TARGETS.items() if shape[1] <= 64),
    (777, 11, torch.float32, None),
    (1, 256, torch.float32, 0.95),
    (1, 2000, torch.float32, 0.95),
]


def same_decomposition(ours, theirs):
    def rebuilt(values, vectors):
        values, vectors = torch.as_tensor(values), torch.as_tensor(vectors)
        return values, vectors * values[..., None, :] @ vectors.mT

    same_values(1e-5)(rebuilt(*ours), rebuilt(*theirs))


@pytest.mark.parametrize(("batch", "n", "dtype", "target"), CASES)
def test_eigh(benchmark, batch, n, dtype, target):
    noise = torch.randn(batch, n, n, dtype=dtype)
    matrices = noise + noise.mT
    contenders = {
        OURS: lambda: ops.eigh(matrices),
        "torch": lambda: torch.linalg.eigh(matrices),
        "NumPy": lambda: np.linalg.eigh(matrices.numpy()),
    }
    work = f"eigh, {batch:,} × {n}²" + ", float64" * (dtype == torch.float64)
    race(benchmark, "eigh", work, contenders, same_decomposition, target=target)


def stock_logm(matrices):
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values.log()[..., None, :] @ vectors.mT


def test_eigh_logm(benchmark):
    matrices, weights = (
        ops.covariance(torch.randn(2000, 100, 22)).requires_grad_(),
        torch.randn(2000, 22, 22),
    )

    def both_passes(logm):
        return lambda: (out := logm(matrices), torch.autograd.grad(out, matrices, weights))

    contenders = {OURS: both_passes(ops.logm), "torch": both_passes(stock_logm)}
    race(benchmark, "eigh", "logm training, 2,000 × 22²", contenders, target=4)
