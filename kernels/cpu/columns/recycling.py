"""Large results, in the memory of the last one that was dropped.

Clearing new pages takes the system as long as a map takes to fill them, and the C library returns
every large block to it. We keep one block, which the system takes back as soon as it needs memory.
"""

import collections
import contextlib
import mmap
import sys
import weakref

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.memory import with_huge_pages

_SMALLEST = 32 << 20  # the C library reuses smaller blocks by itself
# A Python built against old headers, as conda's is, lacks the name of Linux's constant.
_MADV_FREE = 8 if sys.platform == "linux" else getattr(mmap, "MADV_FREE", 0)

_spare = collections.deque[mmap.mmap](maxlen=1)  # whose methods need no lock


def _keep(block: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # a block that the system could not take back is unmapped
        block.madvise(_MADV_FREE)
        _spare.append(block)


def _take(nbytes: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        if nbytes <= len(block := _spare.pop()) <= 2 * nbytes:
            return block
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)


def empty_result(count: int, dtype: torch.dtype) -> Tensor:
    """An uninitialised vector."""
    nbytes = count * dtype.itemsize
    if nbytes < _SMALLEST or not _MADV_FREE:
        return with_huge_pages(torch.empty(count, dtype=dtype, device="cpu"))
    block = _take(nbytes)
    owner = np.frombuffer(block, np.uint8, nbytes)  # lives as long as any view of the tensor
    weakref.finalize(owner, _keep, block).atexit = False
    return with_huge_pages(torch.from_numpy(owner).view(dtype))
