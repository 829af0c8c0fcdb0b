"""Argument checks that several ops share. An error names the argument, what came and what fits."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlfast.ops.dispatch.internals import assert_when_run, has_function_transforms

_MEMORY = math.inf  # Windows promises no memory that it lacks, so there an allocation just fails
if hasattr(os, "sysconf"):
    _MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_dense(tensor: Tensor) -> bool:
    """Whether it is described by a shape and strides."""
    return tensor.layout == torch.strided and not tensor.is_nested


def check_tensors(*, optional: tuple[str, ...] = (), **tensors: Tensor | None) -> None:
    """Require dense tensors on one device. Those named in `optional` may be None."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor) or not isinstance(first, Tensor):
            raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
        if not is_dense(tensor):
            raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
        if tensor.device != first.device:
            raise ValueError(
                f"{name} must be on {first.device} like {first_name}, got {tensor.device}"
            )


def check_same_dtype(like_name: str, like: Tensor, **tensors: Tensor | None) -> None:
    """Require that `tensors` have the dtype of `like`."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != like.dtype:
            raise TypeError(f"{name} must be {like.dtype} like {like_name}, got {tensor.dtype}")


def check_real(name: str, tensor: Tensor) -> None:
    """Refuse complex numbers."""
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, got {tensor.dtype}")


def check_floating(name: str, tensor: Tensor) -> None:
    """Require a real floating-point dtype."""
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Require exactly this shape."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def check_count(name: str, value: int, minimum: int) -> int:
    """Require an integer of at least `minimum`, and return it as a Python integer."""
    if not isinstance(value, (int, torch.SymInt)):
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return value


def check_fits(work: str, values: int, like: Tensor) -> None:
    """Refuse work that holds more values at once than fit, before the system kills the process."""
    if not torch.compiler.is_compiling() and type(values) is int and like.is_cpu:
        needed = values * like.itemsize
        if needed > _MEMORY:
            raise MemoryError(
                f"{work} needs at least {needed / 2**30:,.0f} GiB, "
                f"and this machine has {_MEMORY / 2**30:,.0f} GiB"
            )


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may branch on this tensor's value: it is real, and no graph is being made."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_captured or has_function_transforms() or torch.jit.is_tracing())


def read_scalars(*scalars: Tensor) -> Sequence[Any]:
    """As Python's numbers if they can be read, which are many times quicker to compute with."""
    return [scalar.item() for scalar in scalars] if all(map(is_readable, scalars)) else scalars


def check_values(holds: Tensor | bool, message: str) -> None:
    """Require that a boolean scalar is true: now if it can be read, else when the graph runs."""
    if not isinstance(holds, Tensor) or is_readable(holds):
        if not holds:
            raise ValueError(message)
    elif not (has_function_transforms() or holds.is_meta):
        assert_when_run(holds, message)
