"""The demo's data sets."""

import contextlib
import enum
import io
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.extras import require

_DIGITS_SIDE = 24  # enlarged from 8, to give the convolutions something to do


class Name(enum.StrEnum):
    """The values of `--data`."""

    DIGITS = "digits"
    MNIST = "mnist"
    FASHION_MNIST = "fashion-mnist"
    CIFAR10 = "cifar10"


_TORCHVISION_NAMES = {
    Name.MNIST: "MNIST",
    Name.FASHION_MNIST: "FashionMNIST",
    Name.CIFAR10: "CIFAR10",
}


class Split(NamedTuple):
    """Labelled images."""

    images: Tensor  # (count, channels, height, width), in [0, 1]
    labels: Tensor


class UnavailableError(Exception):
    """A data set is not on disk and cannot be downloaded."""


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    small = torch.from_numpy(digits.images).float()[:, None] / 16
    images = F.interpolate(small, _DIGITS_SIDE, mode="bicubic").clamp(0, 1)
    labels = torch.from_numpy(digits.target)
    is_test = torch.arange(len(labels)) % 5 == 0
    return Split(images[~is_test], labels[~is_test]), Split(images[is_test], labels[is_test])


def _from_torchvision(name: Name, root: Path, train: bool) -> Split:
    loader = getattr(require("torchvision.datasets", "vision"), _TORCHVISION_NAMES[name])
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # older versions print each failed mirror
            dataset = loader(root, train=train, download=True)
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).strip().splitlines()[-1:])
        raise UnavailableError(
            f"{name} could not be read from {root} or downloaded: {cause}"
        ) from error
    pixels = torch.as_tensor(dataset.data)
    images = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    return Split(images / 255, torch.as_tensor(dataset.targets))


def load(name: Name, root: Path) -> tuple[Split, Split]:
    """Return the training and the test split."""
    if name == Name.DIGITS:
        return _digits()
    return _from_torchvision(name, root, train=True), _from_torchvision(name, root, train=False)
