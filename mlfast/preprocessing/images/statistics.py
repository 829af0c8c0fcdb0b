"""`channel_stats`."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from mlfast.ops.columns.summary import Summary, summarise
from mlfast.ops.precision import working_dtype
from mlfast.preprocessing.images.batches import batches, refuse_three_planes

_BLOCK_VALUES = 1 << 22  # held as floats at a time


class ChannelStats(NamedTuple):
    """The arguments of torchvision's `Normalize`."""

    mean: Tensor
    std: Tensor


def _of_block(images: Tensor) -> Summary:
    """Summarise memory as the table that it is, and then pool the columns of each channel."""
    channels, floats = images.shape[1], images.to(working_dtype(images))
    if floats.stride(1) == 1 and channels > 1:
        table = floats.movedim(1, 3).flatten(2).flatten(0, 1)
    else:
        table = floats.flatten(2).flatten(0, 1).T
    total = Summary(*(field.view(-1, channels) for field in summarise(table))).pooled()
    if total.count.sum() < images.numel() or not total.variance.isfinite().all():
        raise ValueError("images must be finite, got NaN or inf")
    unit = 1 if images.is_floating_point() else 255
    return Summary(
        *(field / unit**power for field, power in zip(total, (0, 1, 2, 1, 1), strict=True))
    )


def summarise_channels(pieces: Iterable[Tensor]) -> Summary:
    """Pool over all pixels of all batches, with uint8 scaled to [0, 1]."""
    summaries = (
        _of_block(block)
        for piece in pieces
        if len(piece) > 0
        for block in piece.split(1 + _BLOCK_VALUES // piece[0].numel())
    )
    first = next(summaries, None)
    if first is None:
        raise ValueError("images must have at least one image, got none")
    return functools.reduce(Summary.merged, summaries, first)


def channel_stats(images: Any, *, layout: str | None = None) -> ChannelStats:
    """Return each channel's mean and standard deviation over all pixels of all images.

    The images are read once, and need not have one size. uint8 counts as 0 to 1, as after
    torchvision's `ToTensor`.

    Parameters
    ----------
    images : array, tensor, Dataset, DataLoader or iterable
        Labels that come with the images are ignored.
    layout : {"CHW", "HWC"}, optional
        By default, the channels are on whichever of the two axes has a length of 1 to 4.

    Examples
    --------
    >>> import torch
    >>> channel_stats([torch.zeros(8, 8), torch.ones(8, 8)])
    ChannelStats(mean=tensor([0.5000]), std=tensor([0.5000]))
    """
    refuse_three_planes(images)
    summary = summarise_channels(batches(images, layout))
    return ChannelStats(summary.mean.float(), summary.variance.sqrt().float())
