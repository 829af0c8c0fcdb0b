"""Finds the tensors behind a Dataset, so that it need not be read item by item."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from mlfast.arrays import as_tensor

_IMAGES_AT_ONCE = 256  # as floats, they stay in the cache between transforms


def whole_columns(dataset: Any, rows: Tensor | None = None) -> Sequence[Tensor] | None:
    """Return the items at `rows`, or all, stacked. None if reading one may do more than index."""
    if type(dataset) is Subset:
        indices = as_tensor("indices", dataset.indices).long().cpu()
        return whole_columns(dataset.dataset, indices if rows is None else indices[rows])
    if type(dataset) is TensorDataset:
        return [column if rows is None else column[rows] for column in dataset.tensors]
    if "torchvision" in sys.modules and _is_plain_image_set(dataset):
        pixels, labels = np.asarray(dataset.data), torch.as_tensor(dataset.targets)
        if rows is not None:
            pixels, labels = pixels[rows.numpy()], labels[rows]
        if len(pixels) == len(labels) > 0 and pixels.dtype == np.uint8:
            return [_transformed(pixels, dataset.transform), labels.long()]
    return None


def _is_plain_image_set(dataset: Any) -> bool:
    from torchvision import datasets

    readers = (datasets.MNIST.__getitem__, datasets.CIFAR10.__getitem__)  # most kin inherit these
    return (
        type(dataset).__module__.startswith("torchvision.")
        and type(dataset).__getitem__ in readers
        and dataset.target_transform is None
        and _is_pixelwise(dataset.transform)
    )


def _is_pixelwise(transform: Any) -> bool:
    """Whether it makes a tensor of a picture, and treats each pixel alone and always alike."""
    from torchvision import transforms
    from torchvision.transforms import v2

    is_chain = type(transform) in (transforms.Compose, v2.Compose)
    kinds = [type(step) for step in (transform.transforms if is_chain else [transform])]
    return (
        bool(kinds)
        and kinds[0] in (transforms.ToTensor, v2.ToTensor, v2.ToImage)
        and set(kinds[1:]) <= {transforms.Normalize, v2.Normalize, v2.ToDtype}
    )


def _transformed(pixels: np.ndarray, transform: Any) -> Tensor:
    """Run the user's own transform on tall pictures of many images, so the values are its own."""
    from PIL import Image

    def convert(images: np.ndarray) -> Tensor:
        tall = transform(Image.fromarray(np.concatenate(images))).as_subclass(Tensor)
        return tall.unflatten(1, images.shape[:2]).transpose(0, 1)

    first = convert(pixels[:1])
    out = first.new_empty(len(pixels), *first.shape[1:])
    for start in range(0, len(pixels), _IMAGES_AT_ONCE):
        out[start : start + _IMAGES_AT_ONCE] = convert(pixels[start : start + _IMAGES_AT_ONCE])
    return out
