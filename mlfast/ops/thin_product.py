"""A few rows times a large symmetric matrix: the step of an iterative eigensolver."""

from torch import Tensor

from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.product import product


def _general(block: Tensor, matrix: Tensor, _: bool) -> Tensor:
    return product(block, matrix)


@planned
def thin_product(block: Tensor, matrix: Tensor, is_reversed: bool) -> Plan:
    """`block @ matrix`, for operands that autograd does not follow.

    Reversing every other product changes no result, and starts it on the rows that are in cache.
    """
    if on_gpu(matrix):
        return _general
    from mlfast.kernels.cpu.eigh.images import MOST_VECTORS, images
    from mlfast.kernels.cpu.recording import Recording

    fits = 2 <= len(block) <= MOST_VECTORS < len(matrix)
    if (
        fits
        and block.is_contiguous()
        and matrix.is_contiguous()
        and choose_kernel("product", matrix)
    ):
        return Recording(images, block, matrix, is_reversed)
    return _general
