"""Sizes and buffers, for the Python side of a kernel."""

import ctypes
import itertools
import math
import mmap
import threading

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.sizes import ceil_div, round_up

_HUGE_PAGE = 2 << 20
_LARGEST_KEPT = 256 << 20
_LARGE_RESULT = 1 << 19  # bytes
# In bytes. Each is smaller than the last by more than the C library adds to align a block.
_margins = itertools.cycle(range(32 << 10, 0, -128))


jit(ceil_div)
jit(round_up)


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Ask Linux to back a large new tensor with 2 MiB pages, as NumPy does for its arrays.

    Faulting in 4 KiB pages can take longer than the kernel that fills them.
    """
    if fresh.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = round_up(fresh.data_ptr(), mmap.PAGESIZE)
        length = ctypes.c_size_t(fresh.data_ptr() + fresh.nbytes - start)
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)
    return fresh


def release_freed_memory() -> None:
    """Hand glibc's holes back to the system, after one-off work whose results lie between them."""
    if hasattr(ctypes.pythonapi, "malloc_trim"):
        ctypes.pythonapi.malloc_trim(0)


def new_result(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`torch.empty_strided` of a dense layout, which fits where an earlier one like it was freed.

    glibc looks for an aligned block only in a hole larger than it. A training step frees and makes
    many tensors of one size, and without a shrinking margin would hold twice the memory it uses.
    """
    count = math.prod(shape)
    if count * dtype.itemsize < _LARGE_RESULT:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    block = torch.empty(count + next(_margins) // dtype.itemsize, dtype=dtype, device="cpu")
    block[count:].zero_()  # saving a tensor writes all of its storage
    return with_huge_pages(block).as_strided_(shape, strides)


class Workspace(threading.local):
    """Memory that one Python thread reuses from call to call, up to a limit.

    The C library hands large blocks back to the system, so each call would fault them in again.
    """

    def __init__(self) -> None:
        self._spare: Tensor | None = None

    def take(self, nbytes: int) -> Tensor:
        """At least `nbytes` uninitialised bytes."""
        spare, self._spare = self._spare, None
        if spare is not None and spare.nbytes >= nbytes:
            return spare
        del spare
        return with_huge_pages(torch.empty(nbytes, dtype=torch.uint8, device="cpu"))

    def give_back(self, block: Tensor) -> None:
        """Keep a block from `take` for the next call."""
        if block.nbytes <= _LARGEST_KEPT:
            self._spare = block


def sum_partials(partials: Tensor) -> Tensor:
    """Sum over the first axis, in place. Unlike `torch.sum`, the order of additions is fixed."""
    count = len(partials)
    while (half := count // 2) > 0:
        partials[:half].add_(partials[count - half : count])
        count -= half
    return partials[0]
