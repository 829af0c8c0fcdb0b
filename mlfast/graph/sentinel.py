"""Tells in a few microseconds that none of a model's thousands of objects has changed.

A network empties the cache, so asking each object in Python waits for memory at every step. A
sentinel instead reads the words that hold the answers, all at once. Where those words lie is found
by experiment, on objects of our own. If an experiment fails, everything is asked in Python.
"""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.graph.dict_writes import write_stamps
from mlfast.ops.dispatch.internals import dict_version, native_address, storage_address

_WORD = ctypes.sizeof(ctypes.c_size_t)
_INLINE_AXES = 5  # torch keeps the sizes of a tensor with more axes elsewhere
_OBJECT_WORDS = 32  # more than any of the objects that are searched has
_CLASS_OFFSET = object.__basicsize__ - _WORD

#: Where an object keeps the address of its `__dict__`.
_place_of_dict = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(
    ("_PyObject_GetDictPtr", ctypes.pythonapi)
)


def _offset_of(value: int, address: int) -> int:
    """Of the first word that holds `value`, in the object at `address`. Raises if none does."""
    for offset in range(0, _OBJECT_WORDS * _WORD, _WORD):
        if ctypes.c_size_t.from_address(address + offset).value == value:
            return offset
    raise LookupError(value)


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


class ObjectSentinel:
    """Watches the class and `__dict__` of each of `objects`, and all entries of `dictionaries`."""

    def __init__(self, objects: Sequence[Any], dictionaries: Sequence[dict[str, Any]]) -> None:
        # These are kept so that no address is reused.
        self._kept = objects, [*map(type, objects)], [*map(vars, objects)]
        classes = [id(each) + _CLASS_OFFSET for each in objects]
        self._words = _Words([*classes, *map(_place_of_dict, objects)])
        self._dictionaries, self._versions = dictionaries, [*map(dict_version, dictionaries)]
        # torch's version of an empty dict misses an `update`.
        self._empty = [each for each in dictionaries if type(each) is dict and not each]
        self._stamp, self._checked_at = write_stamps(dictionaries), object()

    def has_changed(self) -> bool:
        """Whether any of those has been written to."""
        if (stamp := self._stamp()) != self._checked_at:  # it may be another model's write
            if any(self._empty) or [*map(dict_version, self._dictionaries)] != self._versions:
                return True
            self._checked_at = stamp
        return self._words.have_changed()


class _TensorOffsets(NamedTuple):
    native: int  # in the Python object
    data: int  # in the native storage
    whole: list[int]  # in the native tensor: its storage, its offset in that, and its rank
    axes: list[tuple[int, int]]  # there too: each size and stride


def _find_offsets(sizes: Sequence[int], strides: Sequence[int], start: int) -> _TensorOffsets:
    with torch.inference_mode(False):
        probe = torch.empty(1 << 13, device="cpu").as_strided(sizes, strides, start)
    storage = native_address(probe.untyped_storage())
    find = functools.partial(_offset_of, address=native_address(probe))
    return _TensorOffsets(
        _offset_of(native_address(probe), id(probe)),
        _offset_of(storage_address(probe), storage),
        [find(storage), find(start), find(probe.ndim)],
        [(find(size), find(stride)) for size, stride in zip(sizes, strides, strict=True)],
    )


@functools.cache
def _tensor_offsets() -> _TensorOffsets | None:
    """Two tensors must agree, or a word may have held its value by chance."""
    try:
        found = _find_offsets((11, 13, 17, 19, 23), (29, 31, 37, 41, 43), 47)
        again = _find_offsets((14, 12, 10, 9), (53, 59, 61, 67), 71)
    except LookupError:
        return None
    return found if found._replace(axes=found.axes[:-1]) == again else None


class TensorSentinel:
    """Watches where the elements of `tensors` lie, but not their values."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        offsets, storages = _tensor_offsets(), [x.untyped_storage() for x in tensors]
        self._kept = tensors, storages
        self._sees_all = offsets is not None and all(x.ndim <= _INLINE_AXES for x in tensors)
        if offsets is None:
            return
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
