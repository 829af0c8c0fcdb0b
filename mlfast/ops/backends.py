"""Which implementation serves a call: one of our kernels, or the plain-torch reference."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_log = logging.getLogger("mlfast")

#: Each back end, and why it cannot be used, if it cannot.
BACKENDS: dict[str, str | None] = {
    "numba": None,
    "triton": "mlfast has no Triton kernels yet",
    "cuda": "mlfast has no CUDA kernels yet",
    "reference": None,
}


class _Request(threading.local):  # torch.compile can guard on this, but not on a ContextVar
    def __init__(self) -> None:
        self.backend: str | None = None


_request = _Request()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one back end, even where another would be faster.

    Parameters
    ----------
    name : {"numba", "triton", "cuda", "reference"}

    Raises
    ------
    RuntimeError
        On entry if the back end is not usable, and from any op whose arguments it cannot serve.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    if BACKENDS[name] is not None:
        raise RuntimeError(f"the {name} back end is not usable: {BACKENDS[name]}")
    previous, _request.backend = _request.backend, name
    try:
        yield
    finally:
        _request.backend = previous


def is_transformed() -> bool:
    """Whether something is at work that needs standard operators.

    A custom op's derivative is lost on torch.func and forward-mode AD, in part silently.
    """
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()
    )


def _general_obstacle(
    tensors: tuple[Tensor | None, ...], dtypes: tuple[torch.dtype, ...]
) -> str | None:
    if is_transformed():
        return "a function transform or an export is active"
    for tensor in tensors:
        if tensor is None:
            continue
        if not tensor.is_cpu:
            return f"a tensor is on {tensor.device}"
        if tensor.dtype not in dtypes:
            return f"a tensor is {tensor.dtype}"
        if not torch.compiler.is_compiling() and is_traceable_wrapper_subclass(tensor):
            return f"a tensor is a {type(tensor).__name__}"
    return None


def runs_kernel(
    op: str,
    *tensors: Tensor | None,
    wins: bool = True,
    obstacle: str | None = None,
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float64),
) -> bool:
    """Decide whether our kernel serves this call of `op`.

    `obstacle` says why the kernel cannot, and `wins` whether it is faster than torch on this shape.
    """
    if _request.backend == "reference":
        reason = "it was asked for"
    elif any(tensor is not None and tensor.numel() == 0 for tensor in tensors):
        reason = "there is nothing to compute"
    elif _request.backend is None:
        reason = (
            (obstacle or _general_obstacle(tensors, dtypes) or "")
            if wins
            else "torch is faster on this shape"
        )
    elif reason := obstacle or _general_obstacle(tensors, dtypes) or "":
        raise RuntimeError(f"the {_request.backend} back end cannot run this {op}: {reason}")
    if not torch.compiler.is_compiling():
        _log.debug("%s: %s", op, f"reference, because {reason}" if reason else "numba")
    return not reason
