"""The shapes and layouts of what the kernel ops return, and of what the kernels take."""

from typing import Any

import torch
from torch import Tensor

from mlfast.ops.conv.results import Allocate, Wanted, new_empty


def empty_like(input: Tensor, *_: Any, new: Allocate = new_empty) -> Tensor:
    """With each pixel's channels side by side."""
    return new(input, input.shape[0], *input.shape[2:], input.shape[1]).movedim(-1, 1)


def empty_moments(input: Tensor) -> Tensor:
    """The mean and the variance of each channel."""
    return input.new_empty((2, input.shape[1]), dtype=torch.float64)


def empty_gradients(
    _: Tensor, input: Tensor, weight: Tensor | None, *rest: Any, new: Allocate = new_empty
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """In the order of `Wanted`. Images that are not wanted are empty."""
    wanted, shape = Wanted(*rest[-1]), input.shape[1:2] if weight is None else weight.shape
    return (
        empty_like(input, new=new) if wanted.input else new(input, 0),
        new(input, *shape),
        new(input, *shape),
        empty_like(input, new=new) if wanted.residual else new(input, 0),
    )
