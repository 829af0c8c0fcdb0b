import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.race import OURS, race, same_values
from mlfast import ops
from tests.ops.samples import with_spectrum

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


@pytest.mark.parametrize(("batch", "n"), [(200_000, 3), (10_000, 16), (2_000, 32)])
@pytest.mark.parametrize(("op", "stock"), [(ops.eigh, torch.linalg.eigh), (ops.logm, stock_logm)])
def test_eigh_backward(benchmark, op, stock, batch, n):
    """Against our own forward pass, so the result is checked against torch's float64 apart."""
    matrices = with_spectrum(1 + torch.arange(n) + 0.3 * torch.rand(batch, n).double()).float()
    leaf, exact = matrices.clone().requires_grad_(), matrices[:100].double().requires_grad_()
    weights = [torch.randn_like(out) for out in tree_leaves(op(matrices))]

    def agree(ours, _):
        outputs, sample = tree_leaves(stock(exact)), [part[:100].double() for part in weights]
        if op is ops.eigh:
            sample[1] *= (outputs[1].detach() * op(exact.detach())[1]).sum(-2, keepdim=True).sign()
        (expected,) = torch.autograd.grad(outputs, exact, sample)
        same_values()(ours[0][:100], (expected + expected.mT) / 2)

    contenders = {
        OURS: lambda: torch.autograd.grad(tree_leaves(op(leaf)), leaf, weights),
        "our `eigh` alone": lambda: ops.eigh(matrices),
    }
    work = f"{op.__name__} with backward, {batch:,} × {n}²"
    race(benchmark, "eigh backward", work, contenders, agree, rounds=3)
