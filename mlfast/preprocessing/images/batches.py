"""Images as users hold them, as (n, channels, height, width) tensors."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mlfast.arrays import as_tensor
from mlfast.ops.precision import working_dtype

LAYOUTS = ("CHW", "HWC")

_BATCH_VALUES = 1 << 22  # of single images, stacked at a time
_PILLOW_MODES = {"1": "L", "P": "RGB", "CMYK": "RGB", "YCbCr": "RGB"}  # not intensities as they are


def is_pillow(image: Any) -> bool:
    """Whether this is one of Pillow's images."""
    return hasattr(image, "getbands")


def is_array(images: Any) -> bool:
    """Whether this is an array or a tensor."""
    return isinstance(images, (np.ndarray, Tensor))


def _pixels(images: Any) -> Tensor:
    """uint8, or floats in working precision."""
    if is_pillow(images) and images.mode in _PILLOW_MODES:
        images = images.convert(_PILLOW_MODES[images.mode])
    if not (is_array(images) or is_pillow(images)):
        raise TypeError(f"an image must be an array, a tensor or Pillow's, got {images!r:.60}")
    pixels = images if isinstance(images, Tensor) else as_tensor("images", images)
    if pixels.is_floating_point():
        return pixels.to(working_dtype(pixels))
    if pixels.dtype != torch.uint8:
        is_wider = pixels.dtype in (torch.int16, torch.int32, torch.int64)
        if not is_wider or ((pixels < 0) | (pixels > 255)).any():
            raise ValueError(
                f"images must be integers from 0 to 255 or floats, got {pixels.dtype} of another "
                "range: convert them to floats from 0 to 1"
            )
    return pixels.byte()


def _has_channels_last(shape: tuple[int, ...], is_tensor: bool) -> bool:
    """Whether the last of an image's three axes is that of its channels."""
    is_first, is_last = shape[0] <= 4, shape[2] <= 4
    if not is_first and not is_last:
        raise ValueError(
            f"an image of shape {shape} has no axis of 1 to 4 channels: set layout='CHW' or 'HWC'"
        )
    if is_first and is_last:  # so small an image that only custom tells
        is_first, is_last = shape[0] in (1, 3), shape[2] in (1, 3)
    return not is_tensor if is_first == is_last else is_last


def ambiguous_shape(images: Any) -> ValueError:
    """The error for three axes, of which one may be a channel's."""
    return ValueError(
        f"images of shape {tuple(images.shape)} may be one colour image or several grey ones: "
        "add the axis of the batch or of the channel"
    )


def refuse_three_planes(images: Any) -> None:
    """Raise for an array of three planes, where it matters whether they are colours or images."""
    if is_array(images) and images.ndim == 3 and len(images) == 3:
        raise ambiguous_shape(images)


def as_batch(images: Any, layout: str | None, is_single: bool = False) -> Tensor:
    """One array of images, or one image. Grey images need no axis for their channel."""
    pixels = _pixels(images)[None] if is_single else _pixels(images)
    if pixels.ndim not in (3, 4) or 0 in pixels.shape[1:]:
        expected = "an image must have 2 or 3" if is_single else "a batch must have 3 or 4"
        raise ValueError(
            f"{expected} axes, and pixels, got shape {tuple(pixels.shape[is_single:])}"
        )
    if pixels.ndim == 3:
        if not is_single and pixels.shape[2] <= 4 < pixels.shape[1]:
            raise ambiguous_shape(pixels)
        return pixels[:, None]
    if is_pillow(images) or layout is not None:
        is_last = is_pillow(images) or layout == "HWC"
    else:
        is_last = _has_channels_last(tuple(pixels.shape[1:]), isinstance(images, Tensor))
    return pixels.movedim(3, 1) if is_last else pixels


def _items(images: Iterable[Any]) -> Iterator[Any]:
    """Each image or batch, without its label."""
    if isinstance(images, Dataset) and not isinstance(images, IterableDataset):
        images = map(images.__getitem__, range(len(images)))  # type: ignore[arg-type]
    return (item[0] if isinstance(item, (tuple, list)) else item for item in images)


def _joined(pieces: Iterator[Tensor]) -> Iterator[Tensor]:
    """Stack neighbours of the same kind, as a call for each small image would be slow."""
    for _, alike in itertools.groupby(pieces, lambda piece: (piece.shape, piece.dtype)):
        for first in alike:
            rest = [*itertools.islice(alike, _BATCH_VALUES // max(first.numel(), 1))]  # noqa: B031
            yield torch.cat([first, *rest]) if rest else first


def batches(images: Any, layout: str | None) -> Iterator[Tensor]:
    """Read an array, a DataLoader, a Dataset or any iterable of images or of 4-D batches, once."""
    if layout is not None and layout not in LAYOUTS:
        raise ValueError(f"layout must be 'CHW', 'HWC' or None, got {layout!r}")
    if is_pillow(images) or (is_array(images) and images.dtype != object):
        pieces: Iterable[Tensor] = [as_batch(images, layout, is_pillow(images))]
    elif isinstance(images, DataLoader) and images.batch_sampler is not None:
        pieces = (as_batch(batch, layout) for batch in _items(images))
    else:
        pieces = _joined(as_batch(i, layout, getattr(i, "ndim", 3) < 4) for i in _items(images))

    channels, seen = None, 0
    for piece in pieces:
        channels = channels or piece.shape[1]
        if piece.shape[1] != channels:
            raise ValueError(
                f"image {seen} has {piece.shape[1]} channel(s), but those before it have {channels}"
            )
        seen += len(piece)
        yield piece
