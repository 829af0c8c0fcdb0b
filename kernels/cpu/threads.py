"""Runs kernels on torch's thread pool.

Numba's own pool would overwrite torch's thread count, and aborts after a fork.
"""

import array
import ctypes
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numba.core import types

from mlfast.kernels.cpu.compiler.entry import Header, compile_kernel
from mlfast.kernels.cpu.memory import CACHE_LINE, round_up
from mlfast.kernels.cpu.view import ViewType

# In arithmetic operations, of which a core does about 10^10 a second.
_WORTH_A_THREAD = 1 << 16  # waking a thread takes a few microseconds
BETWEEN_SIGNALS = 1 << 32  # Python handles Ctrl-C only when a launch returns

_torch_cpu = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"))))
_parallel_for = _torch_cpu.torch_parallel_for  # (begin, end, grain, callback, context)
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2


@dataclass(slots=True)
class Scratch:
    """Stands for a view that each thread has to itself. It starts as zeros and outlives a task."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None  # the axes from outermost to innermost in memory

    def strides(self) -> list[int]:
        strides, stride = [0] * len(self.shape), 1
        for axis in reversed(self.order or range(len(self.shape))):
            strides[axis] = stride
            stride *= self.shape[axis]
        return strides


class _Job:
    """A kernel's arguments, as the words that its entry point reads."""

    def __init__(self, arguments: tuple[Any, ...], workers: int) -> None:
        self.words = array.array("q", [0] * len(Header))
        self._scratch_slots: list[int] = []
        self._scratch_bytes = 0
        self.signature = tuple(map(self._append, arguments))
        if self._scratch_slots:
            self._scratch = torch.zeros(
                workers * self._scratch_bytes, dtype=torch.uint8, device="cpu"
            )
            for slot in self._scratch_slots:
                self.words[slot] += self._scratch.data_ptr()
                self.words[slot + 1] = self._scratch_bytes

    def _append(self, argument: Any) -> Hashable:
        """Add the words of `argument`, and return what stands for its type."""
        if isinstance(argument, int):
            self.words.append(argument)
            return int
        if isinstance(argument, tuple):
            return type(argument), tuple(map(self._append, argument))
        if isinstance(argument, Scratch):
            self._scratch_slots.append(len(self.words))
            self.words.extend((self._scratch_bytes, 0, *argument.shape, *argument.strides()))
            size = math.prod(argument.shape) * argument.dtype.itemsize
            self._scratch_bytes += round_up(size, CACHE_LINE)
        else:
            self.words.extend((argument.data_ptr(), 0, *argument.shape, *argument.stride()))
        return argument.dtype, len(argument.shape)


def _numba_type(kind: Any) -> types.Type:
    if kind is int:
        return types.int64
    if isinstance(kind[0], torch.dtype):
        return ViewType(getattr(types, str(kind[0]).removeprefix("torch.")), kind[1])
    return types.BaseTuple.from_types([_numba_type(member) for member in kind[1]], kind[0])


@functools.cache
def _entry_point(kernel: Callable[..., None], signature: tuple[Hashable, ...]) -> int:
    return compile_kernel(kernel, tuple(map(_numba_type, signature)))


def launch(kernel: Callable[..., None], *arguments: Any, tasks: int, cost: int) -> None:
    """Run `kernel(task, *arguments)` for each task in `range(tasks)`, in any order.

    Arguments are CPU tensors, `Scratch`, integers, and tuples or named tuples of those. `cost` is
    the rough number of arithmetic operations in one task. The kernel is compiled on first use for
    these dtypes and ranks, and kept on disk.
    """
    if tasks == 0:
        return
    workers = min(torch.get_num_threads(), tasks, 1 + tasks * cost // _WORTH_A_THREAD)
    job = _Job(arguments, workers)
    entry, words = _entry_point(kernel, job.signature), job.words
    words[Header.GRAIN] = 1 + _WORTH_A_THREAD // (cost + 1) // 2
    tasks_at_once = workers * (1 + BETWEEN_SIGNALS // (cost + 1))
    for first in range(0, tasks, tasks_at_once):
        words[Header.NEXT_TASK], words[Header.END_TASK] = first, min(first + tasks_at_once, tasks)
        if _parallel_for(0, workers, 1, entry, words.buffer_info()[0]) or words[Header.FAILED]:
            raise RuntimeError(f"the kernel {kernel.__module__}.{kernel.__name__} failed")
