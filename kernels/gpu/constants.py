"""Values that a kernel is compiled for."""

import functools
from typing import Any

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A tuple that holds tuples must end in a constant, such as this one. Triton 3.6 fills in an
# argument's constants last, and renews a tuple's type only as it fills in a direct member. So an
# inner constant, such as a stride of 1, would turn into None at the first loop.
SEAL = tl.constexpr(True)


@functools.lru_cache(maxsize=1024, typed=True)  # Triton compares the same objects much faster
def constants(values: Any) -> Any:
    """The same named tuple, with each field a compile-time constant."""
    return values._make(map(tl.constexpr, values))
