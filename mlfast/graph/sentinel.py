"""Tells quickly that none of a model's thousands of objects has changed.

A network empties the cache, so a loop in Python would wait for memory at every step. All loops here
run in C, over lists that were made beforehand.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any

from torch import Tensor

from mlfast.graph.dict_writes import write_stamps
from mlfast.ops.dispatch.internals import dict_version, layout_check, storage_address


class ObjectSentinel:
    """Watches the class and `__dict__` of each of `objects`, and all entries of `dictionaries`."""

    def __init__(self, objects: Sequence[Any], dictionaries: Sequence[dict[str, Any]]) -> None:
        self._objects = objects
        self._classes, self._attributes = [*map(type, objects)], [*map(vars, objects)]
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
        return [*map(type, self._objects)] != self._classes or not all(
            map(is_, map(vars, self._objects), self._attributes)
        )


class TensorSentinel:
    """Watches where the elements of `tensors` lie, but not their values."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._has_layouts = tensors, layout_check(tensors)
        self._storages = [x.untyped_storage() for x in tensors]  # so that no address is reused
        # A tensor that fills its storage can start nowhere else in it.
        self._parts = [
            x for x in tensors if not x.is_contiguous() or x.nbytes < x.untyped_storage().nbytes()
        ]
        self._places = self._find_places()

    def _find_places(self) -> list[Any]:
        return [*map(storage_address, self._tensors), *map(Tensor.storage_offset, self._parts)]

    def may_have_changed(self) -> bool:
        """It also says so in a thread whose modes differ from those of its making."""
        return not self._has_layouts() or self._find_places() != self._places
