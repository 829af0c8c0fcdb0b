"""A fitted PCA as a layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PCAProjection(nn.Module):
    """Computes `(x - mean) @ projection.T`. Both are buffers, so it saves and moves with a model.

    `PCA.to_module()` makes one. This constructor makes one to load a state_dict into.
    """

    mean: Tensor
    projection: Tensor

    def __init__(self, in_features: int, n_components: int) -> None:
        super().__init__()
        self.config = {"in_features": in_features, "n_components": n_components}
        self.register_buffer("mean", torch.zeros(in_features))
        self.register_buffer("projection", torch.eye(n_components, in_features))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.mean.shape:
            raise ValueError(f"x must be (..., {len(self.mean)}), got {tuple(x.shape)}")
        return F.linear(x - self.mean, self.projection)

    def extra_repr(self) -> str:
        return f"{self.projection.shape[1]}, {self.projection.shape[0]}"
