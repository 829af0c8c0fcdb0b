"""Estimate a point cloud's normals: the direction in which each point's neighbours vary least."""

import torch
import torch.nn.functional as F
from scipy.spatial import KDTree

from mlfast import ops

torch.manual_seed(0)
sphere = F.normalize(torch.randn(50_000, 3), dim=1)  # where each point is its own normal
_, neighbours = KDTree(sphere).query(sphere, k=16)

_, directions = ops.eigh(ops.covariance(sphere[neighbours]))
normals = directions[..., 0]

angles = (normals * sphere).sum(1).abs().clamp(max=1).acos().rad2deg()
print(f"mean error in degrees: {angles.mean():.2f}")
