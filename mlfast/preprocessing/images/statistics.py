"""`channel_stats`."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from mlfast.ops.columns.summary import Summary, summarise_pixels
from mlfast.preprocessing.images.batches import batches, refuse_three_planes


class ChannelStats(NamedTuple):
    """The arguments of torchvision's `Normalize`."""

    mean: Tensor
    std: Tensor


def _of_batch(images: Tensor) -> Summary:
    total = summarise_pixels(images.detach())
    if total.count.sum() < images.numel() or not total.variance.isfinite().all():
        raise ValueError("images must be finite, got NaN or inf")
    unit = 1 if images.is_floating_point() else 255
    return Summary(
        *(field / unit**power for field, power in zip(total, (0, 1, 2, 1, 1), strict=True))
    )


def summarise_channels(pieces: Iterable[Tensor]) -> Summary:
    """Pool over all pixels of all batches, with uint8 scaled to [0, 1]."""
    summaries = (_of_batch(piece) for piece in pieces if len(piece) > 0)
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
