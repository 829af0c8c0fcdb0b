"""The largest eigenpairs of a matrix that is known only by its products: block Lanczos."""

from collections.abc import Callable

import torch
from torch import Tensor

from mlfast.ops.eigh import leading_signs

# In blocks of vectors: when the basis has grown to the first size, it is cut back to the second.
MOST_BLOCKS, _KEPT_BLOCKS = 8, 3
_MOST_PRODUCTS = 2000
ROUNDING = 1e-13  # of a float64 product, relative to the largest eigenvalue


def _orthonormal(block: Tensor, basis: Tensor) -> Tensor:
    for _ in range(2):  # once is not enough if the block lies nearly within the basis
        block = torch.linalg.qr(block - basis @ (basis.T @ block)).Q
    return block


def leading_pairs(
    multiply: Callable[[Tensor], Tensor], start: Tensor, k: int, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues, descending, and their vectors in rows.

    `start` is a random block of at least k columns. Each pair (λ, v) that is returned has
    ‖A v - λ v‖ ≤ `tolerance` λ, or as little as float64 allows beside the largest λ.
    """
    width, block = start.shape[1], start
    basis = images = start[:, :0]
    for _ in range(_MOST_PRODUCTS):
        block = _orthonormal(block, basis)
        basis, images = torch.cat((basis, block), 1), torch.cat((images, multiply(block)), 1)
        values, mixtures = (part.flip(-1) for part in torch.linalg.eigh(basis.T @ images))
        vectors = basis @ mixtures[:, :width]
        block = images @ mixtures[:, :width] - vectors * values[:width]
        residual = block[:, :k].norm(dim=0)
        if (residual <= tolerance * values[:k].abs() + ROUNDING * values[0].abs()).all():
            rows = vectors[:, :k].T
            return values[:k], (rows * leading_signs(rows)).contiguous()
        if basis.shape[1] >= MOST_BLOCKS * width:
            kept = mixtures[:, : _KEPT_BLOCKS * width]
            basis, images = basis @ kept, images @ kept
    raise RuntimeError(
        f"the iterative solver stalled at {(residual / values[:k]).max():.1e}: raise tol"
    )
