"""Which implementation serves a call: one of our kernels, or the plain-torch reference."""

import logging
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from mlfast.ops.dispatch.availability import GPU_BACKENDS, why_unusable
from mlfast.ops.dispatch.internals import is_traceable_wrapper_subclass, is_transformed
from mlfast.ops.dispatch.requests import request
from mlfast.ops.dispatch.trials import why_untrusted
from mlfast.ops.precision import autocast_dtype

log = logging.getLogger("mlfast")

_FLOATS = (torch.float32, torch.float64)
_SLOWER = "torch is faster on this shape"


def on_gpu(tensor: Tensor) -> bool:
    """Whether the kernel in question for this tensor is one for a GPU."""
    return tensor.is_cuda or request.backend in GPU_BACKENDS


def has_open_sizes(tensor: Tensor) -> bool:
    """Whether a graph is being made for any size, which a choice by size would narrow."""
    if not torch.compiler.is_compiling() or request.backend:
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


def _why_not_by_default(
    op: str,
    first: Tensor,
    backend: str,
    dtypes: tuple[torch.dtype, ...],
    wins: bool | Callable[[], bool],
) -> str | None:
    """Of a kernel that can run. One for a GPU is checked only if it may be used or timed."""
    if backend in GPU_BACKENDS and (callable(wins) or wins):
        dtype = autocast_dtype(first) if autocast_dtype(first) in dtypes else first.dtype
        if doubt := why_untrusted(op, backend, first.device, dtype):
            return doubt
    return None if (wins() if callable(wins) else wins) else _SLOWER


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
    that kernel wherever `on_gpu` holds, so that no call pays for the other device's rules. Unless
    it was asked for, it must also have passed its trial in `trial_calls.py` on that device.
    """
    asked, present = request.backend, [tensor for tensor in tensors if tensor is not None]
    backend = "numba"
    if gpu is not None and (present[0].is_cuda if asked is None else asked == gpu):
        backend, dtypes = gpu, gpu_dtypes

    reason: str | None
    if asked == "reference":
        reason = "it was asked for"
    elif any(tensor.numel() == 0 for tensor in present):
        reason = "there is nothing to compute"
    elif asked is None:
        reason = (
            (_SLOWER if wins is False else obstacle)
            or _general_obstacle(present, backend, dtypes)
            or _why_not_by_default(op, present[0], backend, dtypes, wins)
        )
    elif asked != backend:
        raise RuntimeError(f"the {asked} back end cannot run this {op}: it has no such kernel")
    elif reason := obstacle or _general_obstacle(present, backend, dtypes):
        raise RuntimeError(f"the {asked} back end cannot run this {op}: {reason}")
    if not torch.compiler.is_compiling():
        log.debug("%s: %s", op, f"reference, because {reason}" if reason else backend)
    return None if reason else backend
