"""`ImagePreprocessor`: resize, convert to floats and normalise."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from mlfast.arrays import as_tensor
from mlfast.ops.checks import check_count
from mlfast.ops.columns.mapping import affine
from mlfast.ops.resize import resize
from mlfast.preprocessing.images.batches import batches, is_array, is_pillow, refuse_three_planes
from mlfast.preprocessing.images.statistics import summarise_channels

_ROUNDING = 1e-3  # by which earlier steps may have left [0, 1]


def _check_range(images: Tensor) -> None:
    if images.is_floating_point() and images.numel() > 0:
        low, high = map(float, images.detach().aminmax())
        if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
            raise ValueError(f"float images must lie between 0 and 1, got {low:g} to {high:g}")


def _stacked(pieces: Iterator[Tensor]) -> Tensor:
    parts = list(pieces)
    kinds = {(tuple(part.shape[2:]), part.dtype) for part in parts}
    if len(kinds) != 1:
        raise ValueError(
            f"images must have one size and dtype, got {sorted(kinds, key=str)[:3] or 'no image'}: "
            "size=(height, width) gives them one size"
        )
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class ImagePreprocessor(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """torchvision's `Resize`, `ToTensor` and `Normalize`, on whole batches.

    It takes what `channel_stats` takes, as uint8 or as floats from 0 to 1, and returns a float
    tensor of shape (n, channels, height, width). Calling it transforms one image, so it can be a
    Dataset's `transform`.

    Parameters
    ----------
    size : int or (height, width), optional
        An integer is the length of the shorter side. Resizing is bilinear and antialiased.
    mean, std : float or one for each channel, optional
        On the scale of 0 to 1. `fit` measures what is not given, after resizing. If both are given
        there is no need to fit.
    layout : {"CHW", "HWC"}, optional
        As in `channel_stats`.

    Attributes
    ----------
    mean_, std_ : arrays
        A constant channel gets a `std_` of 1.

    Examples
    --------
    >>> images = np.random.randint(0, 256, (10, 40, 60, 3), np.uint8)
    >>> ImagePreprocessor(32).fit_transform(images).shape
    torch.Size([10, 3, 32, 48])
    """

    def __init__(
        self, size: Any = None, *, mean: Any = None, std: Any = None, layout: str | None = None
    ) -> None:
        self.size = size
        self.mean = mean
        self.std = std
        self.layout = layout

    def fit(self, X: Any, y: Any = None) -> Self:
        """Measure the training images, in one pass and without keeping them."""
        refuse_three_planes(X)
        return self._fit(self._resized(X))

    def transform(self, X: Any) -> Tensor:
        """Return the normalised images, on their device."""
        mean, std = self._statistics()
        if len(mean) > 1 or len(std) > 1:
            refuse_three_planes(X)
        return self._normalised(self._in_order(X), mean, std)

    def fit_transform(self, X: Any, y: Any = None) -> Tensor:
        """`fit` and then `transform`, reading `X` once."""
        refuse_three_planes(X)
        images = self._in_order(X)
        return self._fit([images])._normalised(images, self.mean_, self.std_)

    def __call__(self, image: Any) -> Tensor:
        """Transform one image into (channels, height, width), or a 4-D batch as `transform`."""
        is_single = is_pillow(image) or (is_array(image) and image.ndim < 4)
        return self.transform([image])[0] if is_single else self.transform(image)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "mean_") or (self.mean is not None and self.std is not None)

    def _new_size(self, height: int, width: int) -> tuple[int, int]:
        sides = np.ravel((height, width) if self.size is None else self.size).tolist()
        if len(sides) not in (1, 2) or not all(isinstance(s, int) for s in sides):
            raise ValueError(f"size must be an integer or (height, width), got {self.size!r}")
        if len(sides) == 1:
            sides = [sides[0] * side // min(height, width) for side in (height, width)]
        return check_count("size", sides[0], 1), check_count("size", sides[1], 1)

    def _resized(self, X: Any) -> Iterator[Tensor]:
        for images in batches(X, self.layout):
            _check_range(images)
            yield resize(images, self._new_size(*images.shape[2:]))

    def _in_order(self, X: Any) -> Tensor:
        if isinstance(X, DataLoader) and isinstance(X.sampler, RandomSampler):
            raise ValueError("X must not shuffle, or the result would not match the labels")
        return _stacked(self._resized(X))

    def _given(self, name: str) -> np.ndarray:
        values = as_tensor(name, getattr(self, name)).double().numpy(force=True).flatten()
        if not np.isfinite(values).all() or (name == "std" and (values <= 0).any()):
            raise ValueError(f"mean must be finite and std positive, got {name}={values}")
        if (abs(values) > 1).any():
            raise ValueError(f"{name} must be on the scale of 0 to 1, got {values}: divide by 255")
        return values

    def _fit(self, pieces: Iterable[Tensor]) -> Self:
        summary = summarise_channels(pieces)
        spread = summary.variance.sqrt().where(~summary.is_constant(), 1)
        self.mean_, self.std_ = (
            measured.numpy(force=True) if getattr(self, name) is None else self._given(name)
            for name, measured in (("mean", summary.mean), ("std", spread))
        )
        return self

    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        if hasattr(self, "mean_"):
            return self.mean_, self.std_
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this ImagePreprocessor needs `fit`, or both mean and std")
        return self._given("mean"), self._given("std")

    def _normalised(self, images: Tensor, mean: np.ndarray, std: np.ndarray) -> Tensor:
        channels = images.shape[1]
        for given, values in ((self.mean, mean), (self.std, std)):
            if len(values) != channels and (given is None or len(values) > 1):
                raise ValueError(f"images must have {len(values)} channel(s), got {channels}")
        unit = 1 if images.is_floating_point() else 255
        return affine(images, unit * mean, 1 / (unit * std))
