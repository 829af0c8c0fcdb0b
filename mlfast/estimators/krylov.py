"""The largest eigenpairs of a matrix that is known only by its products: block Lanczos.

Vectors are rows, and `start` is a random block of at least k of them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.ops.eigh import leading_signs
from mlfast.ops.resolution import ERROR_IN_EPS

# In blocks of vectors: when the basis has grown to the first size, it is cut back to the second.
MOST_BLOCKS, _KEPT_BLOCKS = 8, 3
MOST_PRODUCTS = 2000
# A stored matrix's products are cheap, so its basis is larger and is solved only after every few.
STORED_BLOCKS, STORED_STRIDE = 12, 3
_ORTHOGONAL = 100  # rounding errors
_ROUNDING = 1e-13  # of a float64 product, relative to the largest eigenvalue
_SINGLE_ROUNDING = 6e-7  # the same in float32
_CLEAR = 1e6  # an eigenvalue this far above the rounding of the products can be trusted
_ERROR = ERROR_IN_EPS * torch.finfo(torch.float64).eps

_Product = Callable[[Tensor], Tensor]


class StalledError(RuntimeError):
    """The pairs were not within the tolerance after the products that were allowed."""


class Limits(NamedTuple):
    """When to stop iterating on a stored matrix."""

    tolerance: float
    noise: float  # of the matrix itself
    most_products: int


def _without(block: Tensor, basis: Tensor) -> Tensor:
    return block.addmm(block @ basis.T, basis, alpha=-1)


def _orthonormal(block: Tensor, basis: Tensor) -> Tensor:
    for _ in range(2):  # once is not enough if the block lies nearly within the basis
        block = torch.linalg.qr(_without(block, basis).T).Q.T
    return block


def _estimates(
    multiply: _Product,
    start: Tensor,
    k: int,
    most_products: int,
    blocks: int = MOST_BLOCKS,
    stride: int = 1,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """After every few products: the k largest values, their vectors v, and each A v - λ v."""
    width, block, size = len(start), start, 0
    basis, images = start.new_empty(2, blocks * width, start.shape[1])
    projected = start.new_zeros(len(basis), len(basis))  # its lower triangle
    for step in range(most_products):
        new = slice(size, size + width)
        basis[new] = _orthonormal(block, basis[:size])
        images[new], size = multiply(basis[new]), new.stop
        block = images[new]
        projected[new, :size] = block @ basis[:size].T
        if step and size // width % stride:
            continue
        values, columns = torch.linalg.eigh(projected[:size, :size].double())
        values, mixtures = values.flip(0).to(start), columns.T.flip(0).to(start)
        vectors = mixtures[:width] @ basis[:size]
        residuals = mixtures[:width] @ images[:size]
        residuals.addcmul_(vectors, values[:width, None], value=-1)
        yield values[:k], vectors[:k], residuals[:k]
        # The two span the same new directions, but a converged vector's residual has lost its own.
        block = residuals if stride == 1 else _without(block, basis[:size])
        if size == len(basis):
            size = _KEPT_BLOCKS * width
            basis[:size], images[:size] = mixtures[:size] @ basis, mixtures[:size] @ images
            projected[:size, :size] = images[:size] @ basis[:size].T
    worst = (residuals[:k].norm(dim=1) / values[:k].abs()).max()
    raise StalledError(f"the iterative solver stalled at {worst:.1e}: raise tol")


def _has_converged(values: Tensor, residuals: Tensor, tolerance: float, floor: Tensor) -> bool:
    return bool((residuals.norm(dim=1) <= tolerance * values.abs() + floor).all())


def leading_pairs(
    multiply: _Product, start: Tensor, k: int, limits: Limits
) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues of a stored matrix, descending, and their vectors.

    Each pair (λ, v) has ‖A v - λ v‖ ≤ tolerance λ, or as little as the matrix's rounding allows.
    """
    tolerance, noise, most_products = limits
    rounding = _ROUNDING if start.dtype == torch.float64 else _SINGLE_ROUNDING
    estimates = _estimates(multiply, start, k, most_products, STORED_BLOCKS, STORED_STRIDE)
    values, vectors = next(
        (values, vectors)
        for values, vectors, residuals in estimates
        if _has_converged(values, residuals, tolerance, rounding * values[0].abs() + noise)
    )
    skew = (vectors @ vectors.T - torch.ones_like(values).diag()).abs().max()
    if not skew <= _ORTHOGONAL * torch.finfo(start.dtype).eps:
        raise StalledError("the basis has lost its orthogonality")
    return values, vectors * leading_signs(vectors)


def _deflated(multiply: _Product, found: Tensor, block: Tensor) -> Tensor:
    """The product within the complement of `found`. One projection would leave its rounding."""
    image = multiply(_without(_without(block, found), found))
    return _without(_without(image, found), found)


def _next_level(
    multiply: _Product, start: Tensor, k: int, tolerance: float, spread: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of the k largest pairs that the largest does not drown. `spread` sizes the data."""
    for values, vectors, residuals in _estimates(multiply, start, k, MOST_PRODUCTS):
        largest = values[0].abs()
        floor = _ROUNDING * largest + _ERROR * spread * (largest.sqrt() + _ERROR * spread)
        least = (_CLEAR * _ROUNDING * largest).maximum(100 * floor)
        count = int((values > least).sum()) or k  # if none, only the data's rounding is left
        if _has_converged(values[:count], residuals[:count], tolerance, floor):
            return values[:count], vectors[:count]
    raise AssertionError("the estimates end only by raising")


def _polished(multiply: _Product, values: Tensor, vectors: Tensor) -> Tensor:
    """One more product, after which even a vector's smallest entries have their digits."""
    images = multiply(vectors) / values[:, None]
    return torch.linalg.solve_triangular(
        torch.linalg.cholesky(images @ images.T), images, upper=False
    )


def graded_pairs(
    multiply: _Product, start: Tensor, k: int, tolerance: float, diagonal: Tensor
) -> tuple[Tensor, Tensor]:
    """`leading_pairs` of XᵀX, for a `multiply` that goes through X, and XᵀX's `diagonal`.

    Pairs far above the others are found first and projected out, so each meets its own tolerance.
    """
    values, found, product = start.new_empty(0), start[:0], multiply
    while True:
        spread = (diagonal @ (1 - found.square().sum(0)).clamp(min=0)).sqrt()
        more, vectors = _next_level(product, start, k - len(found), tolerance, spread)
        values = torch.cat((values, more))
        if len(values) == k:
            break
        found = torch.cat((found, _polished(product, more, vectors)))
        product = functools.partial(_deflated, multiply, found)
    if len(found):
        vectors = torch.cat((found, _without(_orthonormal(vectors, found), found)))
    return values, vectors * leading_signs(vectors)
