"""One launch of a kernel, with its arguments put in the form that compiled code reads."""

import array
import functools
import struct
from collections.abc import Callable, Hashable
from typing import Any

import torch
from numba.core import types
from torch import Tensor

from mlfast.kernels.cpu.compiler.entry import IN_SCRATCH, compile_kernel
from mlfast.kernels.cpu.compiler.jit import Constant, ConstantType
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.target import CACHE_LINE
from mlfast.kernels.cpu.view import ViewType

type Place = tuple[int, int]  # the index of a base address, and an offset in bytes


class Scratch:
    """Stands for a row-major view that each thread has to itself."""

    __slots__ = ("dtype", "is_zeroed", "layout", "nbytes", "shape")

    def __init__(
        self,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        skew: int | None = None,
        is_zeroed: bool = True,
    ) -> None:
        """The axis `skew` gets a stride of an odd number of lines, to use all cache sets."""
        line, strides, size = CACHE_LINE // dtype.itemsize, [0] * len(shape), 1
        for axis in reversed(range(len(shape))):
            strides[axis] = round_up(size, line) | line if axis == skew else size
            size = strides[axis] * shape[axis]
        self.dtype, self.shape, self.layout = dtype, shape, (*shape, *strides)
        self.nbytes, self.is_zeroed = round_up(size, line) * dtype.itemsize, is_zeroed


def _numba_type(kind: Any) -> types.Type:
    if kind in (int, float):
        return types.int64 if kind is int else types.float64
    if isinstance(kind, Constant):
        return ConstantType(kind.value)
    if isinstance(kind[0], torch.dtype):
        return ViewType(getattr(types, str(kind[0]).removeprefix("torch.")), kind[1])
    return types.BaseTuple.from_types([_numba_type(member) for member in kind[1]], kind[0])


@functools.cache
def entry_point(kernel: Callable[..., None], signature: tuple[Hashable, ...]) -> int:
    """The address of `kernel`, compiled for arguments of these kinds."""
    return compile_kernel(kernel, tuple(map(_numba_type, signature)))


class Job:
    """A kernel, its tasks and its arguments. It can run once each tensor has a `Place`."""

    def __init__(
        self, kernel: Callable[..., None], arguments: tuple[Any, ...], tasks: int, cost: int
    ) -> None:
        self.kernel, self.tasks, self.cost = kernel, tasks, cost
        self.label = ""  # the kind of layer that it belongs to, in a network
        self.stage: Any = None  # that layer, if it can be cut into bands
        self.parts: list[Job] = []  # the jobs that it runs in its tasks
        self.words, self.tensors, self.slots = array.array("q"), list[Tensor](), list[int]()
        # Scratch that starts as zeros lies above a thread's scratch address, and the rest below.
        self.zeroed_bytes = self.unzeroed_bytes = 0
        self.entry = entry_point(kernel, self._append(arguments))

    def _append(self, arguments: tuple[Any, ...]) -> tuple[Hashable, ...]:
        """Add the words of `arguments`, and return what stands for their types."""
        words, kinds = self.words, list[Hashable]()
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
                kinds.append(int)
            elif isinstance(argument, tuple):
                kinds.append((type(argument), self._append(argument)))
            elif isinstance(argument, Scratch):
                words.extend((IN_SCRATCH, self._reserve(argument), *argument.layout))
                kinds.append((argument.dtype, len(argument.shape)))
            elif isinstance(argument, Constant):
                kinds.append(argument)
            elif isinstance(argument, float):
                words.frombytes(struct.pack("d", argument))
                kinds.append(float)
            else:
                tensor = argument.resolve_neg()  # `z.conj().imag` holds the opposite of its values
                self.tensors.append(tensor)
                self.slots.append(len(words))
                words.extend((0, 0, *tensor.shape, *tensor.stride()))
                kinds.append((tensor.dtype, tensor.ndim))
        return tuple(kinds)

    def _reserve(self, scratch: Scratch) -> int:
        if scratch.is_zeroed:
            self.zeroed_bytes += scratch.nbytes
            return self.zeroed_bytes - scratch.nbytes
        self.unzeroed_bytes += scratch.nbytes
        return -self.unzeroed_bytes

    def place(self, places: list[Place]) -> None:
        """Say where each of `tensors` is."""
        for slot, place in zip(self.slots, places, strict=True):
            self.words[slot], self.words[slot + 1] = place
