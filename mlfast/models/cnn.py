"""A convolutional classifier."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlfast.nn import ConvReLU2d
from mlfast.ops.checks import check_count


def _widths(name: str, widths: int | Sequence[int]) -> list[int]:
    return [
        check_count(name, width, 1)
        for width in (widths if isinstance(widths, Sequence) else [widths])
    ]


class CNN(nn.Module):
    """Blocks of 3 x 3 convolution, ReLU and 2 x 2 max pooling, then fully connected layers.

    Parameters
    ----------
    input_shape : (channels, height, width)
    channels : sequence of int
        The filters in each block.
    hidden : int or sequence of int
        The widths of the hidden fully connected layers.
    n_classes : int
        The logits to output.

    Examples
    --------
    >>> CNN((1, 28, 28), (32, 64), 128, 10)(torch.rand(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        channels: Sequence[int],
        hidden: int | Sequence[int],
        n_classes: int,
    ) -> None:
        super().__init__()
        self.input_shape = tuple(_widths("input_shape", input_shape))
        if len(self.input_shape) != 3:
            raise ValueError(f"input_shape must be (channels, height, width), got {input_shape}")
        filters = [self.input_shape[0], *_widths("channels", channels)]
        size = [side >> (len(filters) - 1) for side in self.input_shape[1:]]
        if 0 in size:
            raise ValueError(
                f"input_shape {input_shape} is too small to be halved by {len(filters) - 1} blocks"
            )

        blocks = (
            ConvReLU2d(*pair, 3, padding=1, pool="max") for pair in itertools.pairwise(filters)
        )
        # The weights' layout sets the activations', and the kernels prefer this one.
        self.features = nn.Sequential(*blocks).to(memory_format=torch.channels_last)
        widths = [filters[-1] * math.prod(size), *_widths("hidden", hidden)]
        self.head = nn.Sequential(nn.Flatten())
        for pair in itertools.pairwise(widths):
            self.head.extend([nn.Linear(*pair), nn.ReLU()])
        self.head.append(nn.Linear(widths[-1], check_count("n_classes", n_classes, 1)))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of (batch, *input_shape) images."""
        if images.shape[1:] != self.input_shape:
            raise ValueError(
                f"images must be (batch, *{self.input_shape}), got {tuple(images.shape)}"
            )
        return self.head(self.features(images))
