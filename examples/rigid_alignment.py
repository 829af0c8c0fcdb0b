"""Align pairs of point sets by Kabsch's method, and refine the points through that alignment."""

import torch
from torch import Tensor

from mlfast import ops


def best_rotations(points: Tensor, targets: Tensor) -> Tensor:
    """The R for which `points @ R.mT` lies nearest `targets`, once both are centred."""
    covariance = ops.covariance(torch.cat((points, targets), -1))
    return ops.polar(covariance[..., 3:, :3], rotation=True)[0]


def misfit(points: Tensor, targets: Tensor) -> Tensor:
    """The mean squared distance that is left after the best rotation and shift."""
    moved = points @ best_rotations(points, targets).mT - targets
    return (moved - moved.mean(-2, keepdim=True)).square().sum(-1).mean()


torch.manual_seed(0)
# Flat squares: a plain SVD would mirror half of them, and has no gradient at their equal sides.
corners = torch.tensor([[1.0, 1, 0], [1, -1, 0], [-1, -1, 0], [-1, 1, 0]]).expand(10_000, 4, 3)
rotations = ops.polar(torch.randn(10_000, 3, 3), rotation=True)[0]
targets = corners @ rotations.mT + 5 * torch.randn(10_000, 1, 3)
print(
    f"largest error of a rotation: {(best_rotations(corners, targets) - rotations).abs().max():.1e}"
)

points = (corners + 0.1 * torch.randn_like(corners)).requires_grad_()
optimizer = torch.optim.Adam([points], lr=0.01)
print(f"misfit of noisy squares: {misfit(points, targets):.5f}")
for _ in range(60):
    optimizer.zero_grad()
    misfit(points, targets).backward()
    optimizer.step()
print(f"misfit after descent: {misfit(points, targets):.5f}")
