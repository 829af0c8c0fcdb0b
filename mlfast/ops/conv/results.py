"""The shapes and layouts of what the kernel ops return, on any device and for the compiler."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.epilogue import Pool
from mlfast.ops.conv.arguments import Geometry
from mlfast.ops.dispatch.internals import suggest_memory_format

Allocate = Callable[..., Tensor]  # takes the arguments of `Tensor.new_empty`, with sizes apart


class Wanted(NamedTuple):
    """The gradients to compute."""

    input: bool
    weight: bool
    bias: bool
    residual: bool


def new_empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """The default `Allocate`."""
    return like.new_empty(shape, dtype=dtype)


def _is_channels_last(tensor: Tensor) -> bool:
    return suggest_memory_format(tensor) == torch.channels_last


def _images(new: Allocate, shape: Sequence[int], *operands: Tensor) -> Tensor:
    """In the memory format that torch's convolution gives the results of these operands."""
    if not any(map(_is_channels_last, operands)):
        return new(operands[0], *shape)
    return new(operands[0], shape[0], shape[2], shape[3], shape[1]).permute(0, 3, 1, 2)


def empty_outputs(
    input: Tensor, weight: Tensor, _: Any, __: Any, *options: Any, new: Allocate = new_empty
) -> tuple[Tensor, Tensor]:
    """The forward op's output, and its mask: (image, row, column, channel)."""
    *fields, _, pool, keep_mask = options
    geometry, window = Geometry(*fields), 1 if pool == Pool.NONE else 2
    rows, columns = (
        size // window for size in geometry.out_size(input.shape[2:], weight.shape[2:])
    )
    images, filters = input.shape[0], geometry.filters(weight.shape)
    mask_shape = images if keep_mask else 0, rows, columns, filters
    out = _images(new, (images, filters, rows, columns), input, weight)
    return out, new(input, *mask_shape, dtype=torch.uint8)


def empty_gradients(
    gradient: Tensor,
    _: Tensor,
    input: Tensor,
    weight: Tensor,
    *options: Any,
    new: Allocate = new_empty,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """In the order of `Wanted`. One that is not wanted is empty."""
    fields, wanted, (images, filters) = options[:-2], Wanted(*options[-1]), gradient.shape[:2]
    size = Geometry(*fields).out_size(input.shape[2:], weight.shape[2:])
    has_parameters = wanted.weight or wanted.bias
    return (
        _images(new, input.shape, input, weight) if wanted.input else new(input, 0),
        _images(new, weight.shape, weight) if has_parameters else new(input, 0),
        new(input, filters if wanted.bias else 0),
        _images(new, (images, filters, *size), input, weight) if wanted.residual else new(input, 0),
    )
