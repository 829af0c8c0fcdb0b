"""Counts the writes to chosen dicts, all together, with one of CPython's dict watchers.

The watcher is machine code, as it is called while exceptions unwind and while objects are freed.
"""

import atexit
import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any

from mlfast.ops.dispatch.availability import why_unusable

_CALLBACK = """
define i32 @{name}(i32 %event, ptr %dict, ptr %key, ptr %value) {{
  %old = atomicrmw add ptr inttoptr (i64 {address} to ptr), i64 1 monotonic
  ret i32 0
}}
"""

_count = ctypes.c_int64()


@functools.cache
def _watcher() -> int | None:
    if why_unusable("numba"):
        return None
    from mlfast.kernels.cpu.compiler import machine_code

    source = _CALLBACK.format(name=machine_code.ENTRY, address=ctypes.addressof(_count))
    callback = machine_code.load(machine_code.assemble([source]))
    try:
        watcher = ctypes.pythonapi.PyDict_AddWatcher(ctypes.c_void_p(callback))
    except RuntimeError:  # an interpreter has room for only a few
        return None
    atexit.register(ctypes.pythonapi.PyDict_ClearWatcher, watcher)  # before `_count` is freed
    return watcher


def write_stamps(dictionaries: Iterable[dict[Any, Any]]) -> Callable[[], object]:
    """Return a function whose result stays equal only while none of these is written to."""
    if (watcher := _watcher()) is None:
        return object
    for dictionary in dictionaries:
        ctypes.pythonapi.PyDict_Watch(watcher, ctypes.py_object(dictionary))
    return lambda: _count.value
