"""Runs kernels on torch's thread pool.

Numba's own pool would overwrite torch's thread count, and aborts after a fork.
"""

import array
import ctypes
import functools
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from numba.core import types
from torch import Tensor

from mlfast.kernels.cpu.compiler.entry import Header, compile_kernel
from mlfast.kernels.cpu.compiler.jit import Constant, ConstantType
from mlfast.kernels.cpu.memory import Workspace, round_up
from mlfast.kernels.cpu.target import CACHE_LINE
from mlfast.kernels.cpu.view import ViewType

# In arithmetic operations, of which a core does about 10^10 a second.
_WORTH_A_THREAD = 1 << 16  # waking a thread takes a few microseconds
BETWEEN_SIGNALS = 1 << 32  # Python handles Ctrl-C only when a launch returns

_torch_cpu = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"))))
_parallel_for = _torch_cpu.torch_parallel_for  # (begin, end, grain, callback, context)
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

_scratch_memory = Workspace()


class Scratch:
    """Stands for a row-major view that each thread has to itself. What no task writes is 0."""

    __slots__ = ("dtype", "layout", "nbytes", "shape")

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], skew: int | None = None) -> None:
        """The axis `skew` gets a stride of an odd number of lines, to use all cache sets."""
        line, strides, size = CACHE_LINE // dtype.itemsize, [0] * len(shape), 1
        for axis in reversed(range(len(shape))):
            strides[axis] = round_up(size, line) | line if axis == skew else size
            size = strides[axis] * shape[axis]
        self.dtype, self.shape, self.layout = dtype, shape, (*shape, *strides)
        self.nbytes = round_up(size, line) * dtype.itemsize


def _numba_type(kind: Any) -> types.Type:
    if kind is int:
        return types.int64
    if isinstance(kind, Constant):
        return ConstantType(kind.value)
    if isinstance(kind[0], torch.dtype):
        return ViewType(getattr(types, str(kind[0]).removeprefix("torch.")), kind[1])
    return types.BaseTuple.from_types([_numba_type(member) for member in kind[1]], kind[0])


@functools.cache
def _entry_point(kernel: Callable[..., None], signature: tuple[Hashable, ...]) -> int:
    return compile_kernel(kernel, tuple(map(_numba_type, signature)))


class Job:
    """All of a launch but the addresses of its tensors, which it appends to `tensors`."""

    def __init__(
        self,
        kernel: Callable[..., None],
        arguments: tuple[Any, ...],
        tasks: int,
        cost: int,
        tensors: list[Tensor],
    ) -> None:
        self.kernel, self.tasks, self.cost = kernel, tasks, cost
        self.workers = min(torch.get_num_threads(), tasks, 1 + tasks * cost // _WORTH_A_THREAD)
        self.tasks_at_once = self.workers * (1 + BETWEEN_SIGNALS // (cost + 1))
        self.words, self.address_slots = array.array("q", [0] * Header.SIZE), list[int]()
        self.words[Header.GRAIN] = 1 + _WORTH_A_THREAD // (cost + 1) // 2
        self.entry = _entry_point(kernel, self._append(arguments, tensors))

    def _append(self, arguments: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Hashable, ...]:
        """Add the words of `arguments`, and return what stands for their types."""
        words, kinds = self.words, list[Hashable]()
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
                kinds.append(int)
            elif isinstance(argument, tuple):
                kinds.append((type(argument), self._append(argument, tensors)))
            elif isinstance(argument, Scratch):
                words.extend((words[Header.SCRATCH_BYTES], True, *argument.layout))
                words[Header.SCRATCH_BYTES] += argument.nbytes
                kinds.append((argument.dtype, len(argument.shape)))
            elif isinstance(argument, Constant):
                kinds.append(argument)
            else:
                tensor = argument.resolve_neg()  # `z.conj().imag` holds the opposite of its values
                tensors.append(tensor)
                self.address_slots.append(len(words))
                words.extend((0, False, *tensor.shape, *tensor.stride()))
                kinds.append((tensor.dtype, tensor.ndim))
        return tuple(kinds)

    def run(self, addresses: list[int]) -> None:
        """Run all tasks on the tensors at these addresses."""
        words = self.words[:]
        for slot, address in zip(self.address_slots, addresses, strict=True):
            words[slot] = address
        scratch = _scratch_memory.take(self.workers * words[Header.SCRATCH_BYTES])
        words[Header.SCRATCH] = scratch.data_ptr()
        for first in range(0, self.tasks, self.tasks_at_once):
            words[Header.NEXT_TASK] = first
            words[Header.END_TASK] = min(first + self.tasks_at_once, self.tasks)
            if (
                _parallel_for(0, self.workers, 1, self.entry, words.buffer_info()[0])
                or words[Header.FAILED]
            ):
                raise RuntimeError(
                    f"the kernel {self.kernel.__module__}.{self.kernel.__name__} failed"
                )
        _scratch_memory.give_back(scratch)


class _Recording(threading.local):
    recorder: Any = None  # set by `replay`, to collect jobs in place of running them


recording = _Recording()


def launch(kernel: Callable[..., None], *arguments: Any, tasks: int, cost: int) -> None:
    """Run `kernel(task, *arguments)` for each task in `range(tasks)`, in any order.

    Arguments are CPU tensors, `Scratch`, `Constant`s, integers, and tuples of those. `cost` is
    the rough number of arithmetic operations in one task. The kernel is compiled on first use for
    these dtypes and ranks, and kept on disk.
    """
    if tasks == 0:
        return
    tensors: list[Tensor] = []
    job = Job(kernel, arguments, tasks, cost, tensors)
    if recording.recorder is None:
        job.run([tensor.data_ptr() for tensor in tensors])
    else:
        recording.recorder.add_job(job, tensors)
