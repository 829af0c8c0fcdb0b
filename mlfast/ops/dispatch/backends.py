"""Which implementation serves a call: one of our kernels, or the plain-torch reference."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from mlfast.ops.dispatch.availability import BACKENDS, GPU_BACKENDS, why_unusable
from mlfast.ops.dispatch.internals import is_traceable_wrapper_subclass, is_transformed

log = logging.getLogger("mlfast")

_FLOATS = (torch.float32, torch.float64)
_SLOWER = "torch is faster on this shape"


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
    previous, _request.backend = _request.backend, name
    try:
        yield
    finally:
        _request.backend = previous


def requested_backend() -> str | None:
    """The back end that this thread has asked for, if any."""
    return _request.backend


def on_gpu(tensor: Tensor) -> bool:
    """Whether the kernel in question for this tensor is one for a GPU."""
    return tensor.is_cuda or _request.backend in GPU_BACKENDS


def has_open_sizes(tensor: Tensor) -> bool:
    """Whether a graph is being made for any size, which a choice by size would narrow."""
    if not torch.compiler.is_compiling() or _request.backend:
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not all(has_static_value(size) for size in tensor.shape)


def _general_obstacle(
    tensors: list[Tensor], backend: str, dtypes: tuple[torch.dtype, ...]
) -> str | None:
    if is_transformed():
        return "a function transform or an export is active"
    is_eager = not torch.compiler.is_compiling()
    for tensor in tensors:
        if obstacle := why_unusable(backend, tensor.device):
            return obstacle
        if tensor.dtype not in dtypes:
            return f"a tensor is {tensor.dtype}"
        if is_eager and type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor):
            return f"a tensor is a {type(tensor).__name__}"
    return None


def choose_kernel(
    op: str,
    *tensors: Tensor | None,
    wins: bool | Callable[[], bool] = True,
    obstacle: str | None = None,
    dtypes: tuple[torch.dtype, ...] = _FLOATS,
    gpu: Literal["triton", "cuda"] | None = None,
    gpu_dtypes: tuple[torch.dtype, ...] = _FLOATS,
) -> str | None:
    """Return the back end whose kernel serves this call of `op`, or None for the reference.

    `obstacle` says why the kernel cannot, and `wins` whether it is faster than torch on this shape.
    A function for `wins` is asked last, and only if the kernel can run, so it may time it.

    An op that has a GPU kernel names its back end in `gpu`. Its `obstacle` and `wins` then speak of
    that kernel wherever `on_gpu` holds, so that no call pays for the other device's rules.
    """
    request, present = _request.backend, [tensor for tensor in tensors if tensor is not None]
    backend = "numba"
    if gpu is not None and (present[0].is_cuda if request is None else request == gpu):
        backend, dtypes = gpu, gpu_dtypes

    reason: str | None
    if request == "reference":
        reason = "it was asked for"
    elif any(tensor.numel() == 0 for tensor in present):
        reason = "there is nothing to compute"
    elif request is None:
        reason = (
            _SLOWER if wins is False else obstacle or _general_obstacle(present, backend, dtypes)
        )
        if not reason and not (wins() if callable(wins) else wins):
            reason = _SLOWER
    elif request != backend:
        raise RuntimeError(f"the {request} back end cannot run this {op}: it has no such kernel")
    elif reason := obstacle or _general_obstacle(present, backend, dtypes):
        raise RuntimeError(f"the {request} back end cannot run this {op}: {reason}")
    if not torch.compiler.is_compiling():
        log.debug("%s: %s", op, f"reference, because {reason}" if reason else backend)
    return None if reason else backend
