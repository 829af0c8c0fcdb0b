"""Antialiased bilinear resizing, for `mlfast.preprocessing`, which checks the arguments."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.kernels.resize_filter import WEIGHT_BITS, Filter, triangle_filter
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned


def _mix_rows(images: Tensor, taps: Filter) -> Tensor:
    starts, weights = (part.to(images.device) for part in taps)
    shape = (*images.shape[:2], len(starts), images.shape[3])
    total = images.new_full(shape, 1 << (WEIGHT_BITS - 1), dtype=torch.int32)
    for tap, weight in enumerate(weights.T):
        total.addcmul_(images.index_select(2, starts + tap), weight[:, None])
    return total.bitwise_right_shift_(WEIGHT_BITS).clamp_(max=255).byte()


@planned
def _resize(images: Tensor, size: tuple[int, int]) -> Plan:
    if images.shape[2:] == size:
        return lambda images, _: images
    if images.is_floating_point():
        return functools.partial(F.interpolate, mode="bilinear", antialias=True)
    (height, width), (new_height, new_width) = images.shape[2:], size
    # Each pass rounds, so their order shows. Pillow 13 begins with the rows if that saves much.
    if width != new_width and height - new_height > 2 * max(width - new_width, 0):
        return lambda images, size: resize(resize(images, (new_height, width)), size)
    down, across = map(triangle_filter, images.shape[2:], size)
    if not choose_kernel("resize", images, dtypes=(torch.uint8,)):
        return lambda images, _: _mix_rows(_mix_rows(images.mT, across).mT, down)
    from mlfast.kernels.cpu.resize import plan_resize

    kernel = plan_resize(images, across, down)
    return lambda images, _: kernel(images)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (n, channels, height, width) images. uint8 gives Pillow's result, on any device."""
    return _resize(images, size)
