import numpy as np
import pytest
import torch

from benchmarks.race import OURS, race, same_values
from mlfast import ops


def same_decomposition(ours, theirs):
    def rebuilt(*factors):
        u, s, vh = map(torch.as_tensor, factors)
        return s, u * s[..., None, :] @ vh, u.mT @ u, vh @ vh.mT

    same_values(1e-5)(rebuilt(*ours), rebuilt(*theirs))


@pytest.mark.parametrize(
    ("shape", "target"),
    [((200_000, 3, 3), 50), ((10_000, 16, 16), 15), ((2_000, 32, 32), 10), ((20_000, 20, 6), None)],
    ids=str,
)
def test_svd(benchmark, shape, target):
    matrices = torch.randn(shape)
    contenders = {
        OURS: lambda: ops.svd(matrices, full_matrices=False),
        "torch": lambda: torch.linalg.svd(matrices, full_matrices=False),
        "NumPy": lambda: np.linalg.svd(matrices.numpy(), full_matrices=False),
    }
    work = "svd, {:,} × {} × {}".format(*shape)
    race(benchmark, "svd", work, contenders, same_decomposition, target=target, rounds=3)


def stock_rotations(points, targets):
    u, _, vh = torch.linalg.svd((targets - targets.mean(-2, keepdim=True)).mT @ points)
    signs = torch.ones_like(u[:, :1])
    signs[:, 0, 2] = torch.linalg.det((u @ vh).detach())
    return u * signs @ vh


def our_rotations(pairs):
    return ops.polar(ops.covariance(pairs)[:, 3:, :3], rotation=True)[0]


@pytest.mark.parametrize("is_joined", [True, False])
def test_svd_alignment(benchmark, is_joined):
    points, weights = (
        torch.randn(50_000, 20, 3) * torch.tensor([3, 2, 1]),
        torch.randn(50_000, 3, 3),
    )
    turns = ops.polar(torch.randn(50_000, 3, 3), rotation=True)[0]
    targets = points @ turns + 0.1 * torch.randn_like(points)
    pairs = torch.cat((points, targets), -1).requires_grad_()
    sets = points.requires_grad_(), targets.requires_grad_()

    def ours():
        out = our_rotations(pairs if is_joined else torch.cat(sets, -1))
        gradients = torch.autograd.grad(out, pairs if is_joined else sets, weights)
        return out, gradients[0].split(3, -1) if is_joined else gradients

    def theirs():
        return (out := stock_rotations(*sets)), torch.autograd.grad(out, sets, weights)

    work = "Kabsch training, 50,000 × 20 points, in " + ("one tensor" if is_joined else "two")
    race(benchmark, "svd", work, {OURS: ours, "torch": theirs}, same_values(1e-3), target=20)
