"""Holds each GPU kernel to the reference on the user's device, before it is first chosen there."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from mlfast.kernels.forking import preparing
from mlfast.ops.dispatch.internals import constant_when_compiled
from mlfast.ops.dispatch.requests import request, use_backend
from mlfast.ops.dispatch.trial_calls import TRIALS, Draw, Trial

_LOOSEST = 0.01  # a few roundings to bfloat16

_passed = set[tuple[Trial, torch.device, torch.dtype]]()
_failed = set[tuple[Trial, torch.device]]()


def _compare(found: Tensor, expected: Tensor) -> None:
    """Require half of the dtype's digits, which rounding always leaves and a fault hardly ever."""
    tolerance = min(torch.finfo(found.dtype).eps ** 0.5, _LOOSEST)
    error = (found.detach().cpu() - expected.detach()).abs().max() / expected.detach().abs().max()
    if not error <= tolerance:
        raise ArithmeticError(f"a result is off by {error:.2g} of its size")


def _run(trial: Trial, backend: str, device: torch.device, dtype: torch.dtype) -> None:
    request.is_trial = True
    with torch.autograd.set_multithreading_enabled(False):
        with use_backend(backend):
            found = trial.call(Draw(device, dtype))
        with use_backend("reference"):
            expected = trial.call(Draw(torch.device("cpu"), torch.float64))
    for pair in zip(found, expected, strict=True):
        _compare(*pair)


def _decide(trial: Trial, backend: str, device: torch.device, dtype: torch.dtype) -> None:
    # A new thread has none of the caller's modes, hooks, autocast or compiler.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_run, trial, backend, device, dtype).exception()
    if error is None:
        _passed.add((trial, device, dtype))
        return
    if isinstance(error, torch.OutOfMemoryError):  # which says nothing about the kernel
        raise error
    _failed.add((trial, device))
    warnings.warn(
        f"mlfast's {trial.name} kernel failed its check on {device} in {dtype}, so torch does "
        f"that work instead. Please report this. {type(error).__name__}: {error}",
        RuntimeWarning,
        stacklevel=1,
    )


@constant_when_compiled
def why_untrusted(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What keeps the GPU kernel of `op` from being chosen by default. The first call tries it."""
    trial = TRIALS[op]
    if (trial, device, dtype) not in _passed:
        with preparing:
            if (trial, device, dtype) not in _passed and (trial, device) not in _failed:
                if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    return "its kernel cannot be checked while a CUDA graph is captured"
                _decide(trial, backend, device, dtype)
    return "its kernel failed a check on this device" if (trial, device) in _failed else None
