"""The largest eigenpairs of a matrix that is known only by its products: block Lanczos."""

from collections.abc import Callable

import torch
from torch import Tensor

from mlfast.ops.eigh import leading_signs

# In blocks of vectors: when the basis has grown to the first size, it is cut back to the second.
MOST_BLOCKS, _KEPT_BLOCKS = 8, 3
MOST_PRODUCTS = 2000
ROUNDING = 1e-13  # of a float64 product, relative to the largest eigenvalue


class StalledError(RuntimeError):
    """The pairs were not within the tolerance after the products that were allowed."""


def _orthonormal(block: Tensor, basis: Tensor) -> Tensor:
    for _ in range(2):  # once is not enough if the block lies nearly within the basis
        block = torch.linalg.qr(block.addmm(block @ basis.T, basis, alpha=-1).T).Q.T
    return block


def leading_pairs(
    multiply: Callable[[Tensor], Tensor],
    start: Tensor,
    k: int,
    tolerance: float,
    most_products: int = MOST_PRODUCTS,
) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues, descending, and their vectors.

    Vectors are rows, and `start` is a random block of at least k. Each pair (λ, v) that is returned
    has ‖A v - λ v‖ ≤ `tolerance` λ, or as little as float64 allows beside the largest λ.
    """
    width, block, size = len(start), start, 0
    basis, images = start.new_empty(2, MOST_BLOCKS * width, start.shape[1])
    projected = start.new_zeros(len(basis), len(basis))  # its lower triangle
    for _ in range(most_products):
        new = slice(size, size + width)
        basis[new] = _orthonormal(block, basis[:size])
        images[new], size = multiply(basis[new]), new.stop
        projected[new, :size] = images[new] @ basis[:size].T
        values, columns = torch.linalg.eigh(projected[:size, :size])
        values, mixtures = values.flip(0), columns.T.flip(0)
        vectors = mixtures[:width] @ basis[:size]
        block = (mixtures[:width] @ images[:size]).addcmul_(vectors, values[:width, None], value=-1)
        residual, sizes = block[:k].norm(dim=1), values[:k].abs()
        if (residual <= tolerance * sizes + ROUNDING * sizes[0]).all():
            return values[:k], vectors[:k] * leading_signs(vectors[:k])
        if size == len(basis):
            size = _KEPT_BLOCKS * width
            basis[:size], images[:size] = mixtures[:size] @ basis, mixtures[:size] @ images
            projected[:size, :size] = images[:size] @ basis[:size].T
    raise StalledError(f"the iterative solver stalled at {(residual / sizes).max():.1e}: raise tol")
