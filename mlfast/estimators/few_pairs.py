"""The largest eigenpairs of a stored symmetric matrix, by the method that costs least.

Iteration takes from ten products, if the spectrum falls, to fifty or more if it is flat. It gets as
many as a direct solution would cost, so trying it at most doubles the time.
"""

import contextlib
import itertools

import torch
from torch import Tensor

from mlfast.estimators import krylov
from mlfast.ops.pca import leading_pairs
from mlfast.ops.thin_product import thin_product

_FEWEST_PRODUCTS = 16  # that are worth a try


def _affordable_products(n: int, width: int, itemsize: int) -> int:
    """The ratio of two times, each in nanoseconds on two cores."""
    direct = itemsize * n**3 / 250 + 300 * n * width
    multiplying = itemsize * n * n * max(width, 6) / 700
    orthogonalising = 100_000 + itemsize * n * width * (width + 20) / 14
    estimating = 8 * (krylov.STORED_BLOCKS * width) ** 2 * (1 + width / 60) / krylov.STORED_STRIDE
    fits = 2 * krylov.STORED_BLOCKS * width <= n
    return int(direct / (multiplying + orthogonalising + estimating)) if fits else 0


def few_pairs(
    matrix: Tensor, k: int, tolerance: float, noise: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`leading_pairs`, each with ‖A v - λ v‖ ≤ `tolerance` λ, or as little as rounding allows.

    `noise` is how far rounding may have left the matrix from being symmetric.
    """
    n, width = len(matrix), k + 2 + k // 8  # further vectors widen the gap that sets the pace
    if (products := _affordable_products(n, width, matrix.itemsize)) >= _FEWEST_PRODUCTS:
        generator, matrix = torch.Generator().manual_seed(0), matrix.contiguous()
        start = torch.randn(width, n, generator=generator, device="cpu").to(matrix)
        size = float(matrix.diagonal().abs().max()) or 1.0  # so that no square overflows
        directions = itertools.cycle((False, True))
        with contextlib.suppress(krylov.StalledError, torch.linalg.LinAlgError):
            values, rows = krylov.leading_pairs(
                lambda block: thin_product(block, matrix, next(directions)).div_(size),
                start,
                k,
                krylov.Limits(tolerance, noise / size, products),
            )
            return values * size, rows
    return leading_pairs(matrix, k)
