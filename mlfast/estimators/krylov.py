"""The largest eigenpairs of a matrix that is known only by its costly products.

The method is block Lanczos with restarts, which keep the basis small beside a long side.

Vectors are rows, and `start` is a random block of at least k of them.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mlfast.ops.lanczos import orthonormal, without
from mlfast.ops.resolution import ERROR_IN_EPS
from mlfast.ops.signs import leading_signs

# In blocks of vectors: when the basis has grown to the first size, it is cut back to the second.
MOST_BLOCKS, _KEPT_BLOCKS = 8, 3
MOST_PRODUCTS = 2000
_ROUNDING = 1e-13  # of a float64 product, relative to the largest eigenvalue
_CLEAR = 1e6  # an eigenvalue this far above the rounding of the products can be trusted
_ERROR = ERROR_IN_EPS * torch.finfo(torch.float64).eps

_Product = Callable[[Tensor], Tensor]


class StalledError(RuntimeError):
    """The pairs were not within the tolerance after the products that were allowed."""


def _estimates(
    multiply: _Product, start: Tensor, k: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """After each product: the k largest values, their vectors v, and each A v - λ v."""
    width, block, size = len(start), start, 0
    basis, images = start.new_empty(2, MOST_BLOCKS * width, start.shape[1])
    projected = start.new_zeros(len(basis), len(basis))  # its lower triangle
    for _ in range(MOST_PRODUCTS):
        new = slice(size, size + width)
        basis[new] = orthonormal(block, basis[:size])
        images[new], size = multiply(basis[new]), new.stop
        projected[new, :size] = images[new] @ basis[:size].T
        values, columns = torch.linalg.eigh(projected[:size, :size].double())
        values, mixtures = values.flip(0).to(start), columns.T.flip(0).to(start)
        vectors = mixtures[:width] @ basis[:size]
        residuals = mixtures[:width] @ images[:size]
        residuals.addcmul_(vectors, values[:width, None], value=-1)
        yield values[:k], vectors[:k], residuals[:k]
        block = residuals
        if size == len(basis):
            size = _KEPT_BLOCKS * width
            basis[:size], images[:size] = mixtures[:size] @ basis, mixtures[:size] @ images
            projected[:size, :size] = images[:size] @ basis[:size].T
    worst = (residuals[:k].norm(dim=1) / values[:k].abs()).max()
    raise StalledError(f"the iterative solver stalled at {worst:.1e}: raise tol")


def _has_converged(values: Tensor, residuals: Tensor, tolerance: float, floor: Tensor) -> bool:
    return bool((residuals.norm(dim=1) <= tolerance * values.abs() + floor).all())


def _deflated(multiply: _Product, found: Tensor, block: Tensor) -> Tensor:
    """The product within the complement of `found`. One projection would leave its rounding."""
    image = multiply(without(without(block, found), found))
    return without(without(image, found), found)


def _next_level(
    multiply: _Product, start: Tensor, k: int, tolerance: float, spread: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of the k largest pairs that the largest does not drown. `spread` sizes the data."""
    for values, vectors, residuals in _estimates(multiply, start, k):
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
    """The k largest pairs of XᵀX, for a `multiply` that goes through X, and XᵀX's `diagonal`.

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
        vectors = torch.cat((found, without(orthonormal(vectors, found), found)))
    return values, vectors * leading_signs(vectors)
