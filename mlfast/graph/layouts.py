"""Views and copies between torch's tensors and the kernels' (image, row, column, channel)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from mlfast.kernels.cpu.maps import copy_images
from mlfast.kernels.cpu.recording import temporary

_AXES = 4


def as_pixels(tensor: Tensor, axis: int) -> Tensor:
    """With the channels, which are this axis from the end, last, and with four axes in all."""
    order = [*(other for other in range(-tensor.ndim, 0) if other != axis), axis]
    sizes, strides = ([part[other] for other in order] for part in (tensor.shape, tensor.stride()))
    position, missing = int(tensor.ndim > 1 and axis != -tensor.ndim), _AXES - tensor.ndim
    # With this step, rows of a matrix can be joined into one long row of pixels.
    sizes[position:position], strides[position:position] = [1] * missing, strides[:1] * missing
    return tensor.as_strided(sizes, strides)


def from_pixels(pixels: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The opposite of `as_pixels`, for a tensor of this shape."""
    others = [size for other, size in enumerate(shape, -len(shape)) if other != axis]
    return pixels.view(*others, shape[axis]).movedim(-1, axis)


def dense_axis(tensor: Tensor) -> int:
    """The axis, from the end, whose elements lie closest together."""
    return min(
        range(-tensor.ndim, 0),
        key=lambda axis: (tensor.shape[axis] == 1, tensor.stride(axis) or 1 << 62),
    )


def permuted_temporary(dtype: torch.dtype, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A temporary whose axes lie in memory in this order."""
    block = temporary(torch.empty(0, dtype=dtype, device="meta"), *(shape[axis] for axis in order))
    return block.permute([order.index(axis) for axis in range(len(shape))])


def dense_temporary(dtype: torch.dtype, shape: Sequence[int], axis: int) -> Tensor:
    """A temporary in which this axis, from the end, lies last."""
    axis %= len(shape)
    return permuted_temporary(dtype, shape, [*(x for x in range(len(shape)) if x != axis), axis])


def dense_like(tensor: Tensor) -> Tensor:
    """`torch.empty_like`, without data: it keeps the strides, unless they overlap or leave gaps."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if tensor.permute(order).is_contiguous():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="meta")


def temporary_like(tensor: Tensor) -> Tensor:
    """A temporary that is `dense_like` it."""
    return temporary(tensor, tensor.numel()).as_strided(tensor.shape, dense_like(tensor).stride())


def fills_like(tensor: Tensor, model: Tensor) -> bool:
    """Whether it covers its memory, as a tensor that is `dense_like` the model would."""
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    return lies_at(tensor, tensor.as_strided(model.shape, dense_like(model).stride(), 0))


def copy(source: Tensor, target: Tensor) -> None:
    """`target.copy_(source)`, for one shape of any rank."""
    axes: list[list[int]] = []  # the size and the two strides, with neighbours joined
    for axis in sorted(range(target.ndim), key=target.stride, reverse=True):
        size, step, target_step = target.shape[axis], source.stride(axis), target.stride(axis)
        if axes and axes[-1][1:] == [size * step, size * target_step]:
            axes[-1] = [axes[-1][0] * size, step, target_step]
        elif size > 1:
            axes.append([size, step, target_step])
    # The kernel copies matrices, which should be as large as possible and dense on both sides.
    axes.sort(key=lambda axis: (1 in axis[1:] and axis[0] > 2, axis[0] > 2))
    sizes, *strides = zip(*[[1, 0, 0]] * (_AXES - len(axes)), *axes, strict=True)
    pair = [t.as_strided(sizes, steps) for t, steps in zip((source, target), strides, strict=True)]
    for index in itertools.product(*map(range, sizes[:-_AXES])):
        copy_images(pair[0][index], pair[1][index])


def lies_at(tensor: Tensor, place: Tensor) -> bool:
    """Whether these are the same elements of the same memory."""
    steps = zip(tensor.shape, tensor.stride(), place.stride(), strict=False)
    return (
        tensor.untyped_storage() is place.untyped_storage()
        and (tensor.shape, tensor.storage_offset()) == (place.shape, place.storage_offset())
        and all(size == 1 or step == other for size, step, other in steps)
    )


def can_view(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether `tensor.view(shape)` works."""
    try:
        tensor.view(shape)
    except (RuntimeError, ValueError):
        return False
    return True


def reshape(source: Tensor, shape: Sequence[int]) -> Tensor:
    """A view if there is one. A copy stays channels-last where it can, as after a shuffle."""
    if can_view(source, shape):
        return source.view(shape)
    out = dense_temporary(source.dtype, shape, 1 - len(shape) if len(shape) > 1 else -1)
    if not can_view(out, source.shape):
        out = dense_temporary(source.dtype, shape, -1)
    copy(source, out.view(source.shape))
    return out
