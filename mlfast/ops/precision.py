"""The precision that statistics and samplers are computed in."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def result_dtype(tensor: Tensor) -> torch.dtype:
    """A float's own dtype, and the default one for integers and booleans."""
    return tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()


def working_dtype(tensor: Tensor) -> torch.dtype:
    """`result_dtype`, but at least float32."""
    return torch.float64 if result_dtype(tensor) == torch.float64 else torch.float32


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for this tensor's device."""
    if tensor.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast_obstacle(tensor: Tensor) -> str | None:
    """For `runs_kernel`, in ops that follow autocast as torch's do."""
    is_lowered = is_autocast(tensor) and tensor.dtype != torch.float64
    return "autocast asks for half precision" if is_lowered else None


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Keep autocast away from matrix products on this tensor's device."""
    if is_autocast(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()
