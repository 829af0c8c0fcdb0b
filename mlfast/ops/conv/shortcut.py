"""Remembers the calls that went to torch, as checking one takes as long as a small convolution."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mlfast.ops.backends import is_choice_unwatched
from mlfast.ops.conv.arguments import Options

_MOST_SIGNATURES = 4096

_left_to_torch: dict[Hashable, Options] = {}


def _describe(tensor: Tensor) -> Hashable:
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.layout,
        tensor.is_cpu,
        tensor.requires_grad,
    )


def signature(input: Any, weight: Any, bias: Any, *arguments: Any) -> Hashable:
    """All that the checks and the choice of path depend on, or None if this call must make them."""
    if not is_choice_unwatched() or type(input) is not Tensor or not input.is_cpu:
        return None
    try:
        tensors = _describe(input), _describe(weight), None if bias is None else _describe(bias)
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        hash(key := (tensors, modes, arguments))
    except (AttributeError, TypeError, RuntimeError):  # not dense tensors, or options in lists
        return None
    return key


def recall(key: Hashable) -> Options | None:
    """The checked options, if an equal call went to torch."""
    return None if key is None else _left_to_torch.get(key)


def remember(key: Hashable, options: Options) -> None:
    """Note that this call went to torch."""
    if key is not None:
        if len(_left_to_torch) >= _MOST_SIGNATURES:
            _left_to_torch.clear()
        _left_to_torch[key] = options
