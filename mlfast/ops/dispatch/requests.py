"""The back end that a thread has asked for."""

import contextlib
import threading
from collections.abc import Iterator

from mlfast.ops.dispatch.availability import BACKENDS, why_unusable


class _Request(threading.local):  # torch.compile can guard on this, but not on a ContextVar
    def __init__(self) -> None:
        self.backend: str | None = None
        self.is_trial = False  # whether this thread exists to try out a GPU kernel


request = _Request()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one back end, even where another would be faster.

    Parameters
    ----------
    name : {"numba", "triton", "cuda", "reference"}
        In a process started with `TRITON_INTERPRET=1`, "triton" also serves CPU tensors.

    Raises
    ------
    RuntimeError
        On entry if the back end is not usable, and from any op whose arguments it cannot serve.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    if missing := why_unusable(name):
        raise RuntimeError(f"the {name} back end is not usable: {missing}")
    previous, request.backend = request.backend, name
    try:
        yield
    finally:
        request.backend = previous
