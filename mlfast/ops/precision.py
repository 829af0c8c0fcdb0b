"""The precision that ops compute in."""

import contextlib
import os
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.precision import HIGH
from mlfast.ops.dispatch.internals import constant_when_compiled


def result_dtype(tensor: Tensor) -> torch.dtype:
    """A float's own dtype, and the default one for integers and booleans."""
    return tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()


def working_dtype(tensor: Tensor) -> torch.dtype:
    """`result_dtype`, but at least float32."""
    return torch.float64 if result_dtype(tensor) == torch.float64 else torch.float32


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without its two microseconds when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def stand_in(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """For a planner: what has the shape, device and dtype of `tensor.to(dtype)`, but no values."""
    return tensor if tensor.dtype == dtype else tensor.new_empty((), dtype=dtype).expand_as(tensor)


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for this tensor's device."""
    if tensor.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a product that follows autocast takes this tensor."""
    if is_autocast(tensor) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def autocast_obstacle(tensor: Tensor) -> str | None:
    """For `choose_kernel`, in ops that follow autocast as torch's do."""
    is_lowered = is_autocast(tensor) and tensor.dtype != torch.float64
    return "autocast asks for half precision" if is_lowered else None


def replaces_autocast(
    precision: str, inputs: Sequence[Any] = (), state: Sequence[Any] = ()
) -> bool:
    """Whether our rounded products do the work that autocast gives to torch's half-precision ones.

    They are more accurate, and faster unless the processor has a matrix unit. `inputs` may be
    converted to float32. `state` may not, nor a vector, which could be a running statistic.
    """
    if precision != HIGH or not torch.is_autocast_enabled("cpu"):
        return False
    from mlfast.kernels.cpu.target import CPU_FEATURES, MULTIPLIES_HALVES

    half = torch.get_autocast_dtype("cpu")
    kept = [x for x in inputs if not (isinstance(x, Tensor) and x.dtype == half and x.ndim > 1)]
    is_faster = MULTIPLIES_HALVES and not CPU_FEATURES.get("amx-bf16")
    return is_faster and all(
        x.dtype == torch.float32 for x in (*kept, *state) if isinstance(x, Tensor)
    )


def in_float32(values: Sequence[Any]) -> list[Any]:
    """With each tensor among them converted."""
    return [as_dtype(x, torch.float32) if isinstance(x, Tensor) else x for x in values]


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Keep autocast away from matrix products on this tensor's device."""
    if is_autocast(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


# torch.compile cannot trace the flag. It only chooses a path by it: each path reads it as it runs.
@constant_when_compiled
def allows_tf32() -> bool:
    """Whether a float32 convolution on a GPU may round its operands to TF32, as cuDNN's would."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def gpu_settings() -> Hashable:
    """The settings of torch that a choice among GPU kernels may depend on."""
    cudnn = torch.backends.cudnn
    is_repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    autocast = torch.get_autocast_dtype("cuda")
    return allows_tf32(), autocast, cudnn.benchmark, is_repeatable
