"""Tells in a few microseconds that none of a model's thousands of objects has changed.

A network empties the cache, so asking each object in Python waits for memory at every step. A
sentinel instead reads the words that hold the answers, all at once. Where those words lie is found
by experiment, on objects of our own.
"""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.ops.dispatch.internals import dict_version, native_address, storage_address

_WORD = ctypes.sizeof(ctypes.c_size_t)
_INLINE_AXES = 5  # torch keeps the sizes of a tensor with more axes elsewhere


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _offset_of(value: int, address: int) -> int:
    """Of the first word that holds `value`, in the object at `address`, which must have one."""
    return next(at for at in itertools.count(0, _WORD) if _word_at(address + at) == value)


class _Words:
    """Some words of memory, and what they held."""

    def __init__(self, addresses: Sequence[int]) -> None:
        first = min(addresses, default=id(self))
        self._indices = (np.array(addresses, np.intp) - first) // _WORD
        span = ctypes.c_size_t * (1 + int(self._indices.max(initial=0)))
        self._read = np.frombuffer(span.from_address(first), np.uintp).take
        self._seen = self._read(self._indices).tobytes()

    def have_changed(self) -> bool:
        return self._read(self._indices).tobytes() != self._seen


class _Probe:
    def __init__(self) -> None:
        self.value = 0


@functools.cache
def _version_offset() -> int | None:
    """Of the word that grows with each write to a dict. Python 3.14 has none."""
    attributes, offsets = vars(probe := _Probe()), range(0, dict.__basicsize__, _WORD)
    states = []
    for write in (attributes.__setitem__, probe.__setattr__, attributes.__setitem__):
        write("value", 1 + len(states))
        states.append([_word_at(id(attributes) + at) for at in offsets])
    return next((at for at, a, b, c in zip(offsets, *states, strict=True) if a < b < c), None)


class ObjectSentinel:
    """Watches the class of each of `objects`, and all entries of `dictionaries`."""

    def __init__(self, objects: Sequence[Any], dictionaries: Sequence[dict[str, Any]]) -> None:
        self._kept = objects, dictionaries, [*map(type, objects)]  # so that no address is reused
        of_class, of_version = _offset_of(id(type(self)), id(self)), _version_offset()
        words = [id(each) + of_class for each in objects]
        words += [id(each) + of_version for each in dictionaries] if of_version else []
        self._words, self._asked = _Words(words), () if of_version else dictionaries
        self._versions = [*map(dict_version, self._asked)]

    def has_changed(self) -> bool:
        """Whether any of those has been written to."""
        return self._words.have_changed() or [*map(dict_version, self._asked)] != self._versions


class _TensorOffsets(NamedTuple):
    native: int  # in the Python object
    data: int  # in the native storage
    whole: list[int]  # in the native tensor: its storage, its offset in that, and its rank
    axes: list[tuple[int, int]]  # there too: each size and stride


@functools.cache
def _tensor_offsets() -> _TensorOffsets:
    sizes, strides, start = (11, 13, 17, 19, 23), (29, 31, 37, 41, 43), 47
    with torch.inference_mode(False):
        probe = torch.empty(1 << 12, device="cpu").as_strided(sizes, strides, start)
    storage = native_address(probe.untyped_storage())
    find = functools.partial(_offset_of, address=native_address(probe))
    return _TensorOffsets(
        _offset_of(native_address(probe), id(probe)),
        _offset_of(storage_address(probe), storage),
        [find(storage), find(start), find(probe.ndim)],
        [(find(size), find(stride)) for size, stride in zip(sizes, strides, strict=True)],
    )


class TensorSentinel:
    """Watches where the elements of `tensors` lie, but not their values."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        offsets, storages = _tensor_offsets(), [x.untyped_storage() for x in tensors]
        self._kept = tensors, storages
        self._sees_all = all(x.ndim <= _INLINE_AXES for x in tensors)
        self._owners = _Words([id(x) + offsets.native for x in tensors])
        layouts = [
            native_address(x) + at
            for x in tensors
            for at in itertools.chain(offsets.whole, *offsets.axes[: x.ndim])
        ]
        self._layouts = _Words(layouts + [native_address(x) + offsets.data for x in storages])

    def may_have_changed(self) -> bool:
        """A native tensor is read only once it is known to have the same owner, and so to exist."""
        return not self._sees_all or self._owners.have_changed() or self._layouts.have_changed()
