"""Values that a kernel is compiled for."""

import functools
from typing import Any

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@functools.lru_cache(maxsize=1024, typed=True)  # Triton compares the same objects much faster
def constants(values: Any) -> Any:
    """The same named tuple, with each field a compile-time constant."""
    return values._make(map(tl.constexpr, values))
