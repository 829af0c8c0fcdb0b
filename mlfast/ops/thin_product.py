"""A few rows times a large symmetric matrix: the step of an iterative eigensolver."""

from torch import Tensor

from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.product import product


@planned
def thin_product(block: Tensor, matrix: Tensor) -> Plan:
    """`block @ matrix`, for operands that autograd does not follow."""
    if on_gpu(matrix):
        return product
    from mlfast.kernels.cpu.eigh.images import MOST_VECTORS, images
    from mlfast.kernels.cpu.recording import Recording

    fits = 2 <= len(block) <= MOST_VECTORS < len(matrix)
    if (
        fits
        and block.is_contiguous()
        and matrix.is_contiguous()
        and choose_kernel("product", matrix)
    ):
        return Recording(images, block, matrix)
    return product
