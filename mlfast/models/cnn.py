"""A convolutional classifier."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.models.arguments import check_choice, check_dropout, check_widths
from mlfast.models.mlp import dense_layers
from mlfast.nn import ConvReLU1d, ConvReLU2d, fuse
from mlfast.nn.cloning import in_precision_of
from mlfast.nn.layers import PixelRows
from mlfast.nn.sequential import flat_layers, run_layers
from mlfast.ops.checks import check_count

_PIXEL_ROWS = PixelRows()
_BLOCKS = {1: ConvReLU1d, 2: ConvReLU2d}
_LAYERS: dict[int, dict[str, Any]] = {
    1: {"conv": nn.Conv1d, "norm": nn.BatchNorm1d, "max": nn.MaxPool1d, "avg": nn.AvgPool1d},
    2: {"conv": nn.Conv2d, "norm": nn.BatchNorm2d, "max": nn.MaxPool2d, "avg": nn.AvgPool2d},
}


def _normalised_block(axes: int, *conv: int, pool: str | None, pool_size: int) -> nn.Module:
    """`conv` is the first arguments of the convolution, whose bias the norm would remove."""
    kinds = _LAYERS[axes]
    block = nn.Sequential(kinds["conv"](*conv, bias=False), kinds["norm"](conv[1]), nn.ReLU())
    return fuse(block.append(kinds[pool](pool_size)) if pool else block)


def _per_block(name: str, values: int | Sequence[int], blocks: int) -> tuple[int, ...]:
    sizes = check_widths(name, values)
    if len(sizes) not in (1, blocks):
        raise ValueError(
            f"{name} must be one number, or one for each of {blocks} blocks, got {values}"
        )
    return sizes * blocks if len(sizes) == 1 else sizes


class CNN(nn.Module):
    """Blocks of convolution, ReLU and pooling, then fully connected layers.

    Each convolution is padded by `kernel_size // 2` zeros.

    Parameters
    ----------
    input_shape : (channels, length) or (channels, height, width)
    channels : sequence of int
        The filters in each block.
    hidden : int or sequence of int
        The widths of the hidden fully connected layers.
    n_classes : int
        The logits to output.
    kernel_size, stride, pool_size : int or sequence of int
        One for all blocks, or one for each.
    pool : {"max", "avg", None}
    dropout : float
        The share of each fully connected layer's inputs that training sets to 0.
    batch_norm : bool
        Whether BatchNorm follows each convolution.

    Examples
    --------
    >>> CNN((1, 28, 28), (32, 64), 128, 10)(torch.rand(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    >>> CNN((3, 500), (16, 16), (), 4, kernel_size=(9, 5), pool="avg")(torch.rand(5, 3, 500)).shape
    torch.Size([5, 4])
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        channels: Sequence[int],
        hidden: int | Sequence[int],
        n_classes: int,
        *,
        kernel_size: int | Sequence[int] = 3,
        stride: int | Sequence[int] = 1,
        pool: str | None = "max",
        pool_size: int | Sequence[int] = 2,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.input_shape = check_widths("input_shape", input_shape)
        depth, *size = self.input_shape
        if len(size) not in _BLOCKS:
            raise ValueError(
                "input_shape must be (channels, length) or (channels, height, width), "
                f"got {input_shape}"
            )
        channels, hidden = check_widths("channels", channels), check_widths("hidden", hidden)
        n_classes = check_count("n_classes", n_classes, 1)
        pool = None if pool is None else check_choice("pool", pool, ("max", "avg"))
        given = {"kernel_size": kernel_size, "stride": stride, "pool_size": pool_size}
        by_block = {name: _per_block(name, sizes, len(channels)) for name, sizes in given.items()}
        self.config = {
            "input_shape": self.input_shape,
            "channels": channels,
            "hidden": hidden,
            "n_classes": n_classes,
            "pool": pool,
            "dropout": (dropout := check_dropout(dropout)),
            "batch_norm": bool(batch_norm),
            **by_block,
        }

        axes, self.features = len(size), nn.Sequential()
        block: Any = functools.partial(_normalised_block, axes) if batch_norm else _BLOCKS[axes]
        for filters, kernel, step, window in zip(channels, *by_block.values(), strict=True):
            self.features.append(
                block(depth, filters, kernel, step, kernel // 2, pool=pool, pool_size=window)
            )
            convolved = ((side - kernel % 2) // step + 1 for side in size)
            depth, size = filters, [side // (window if pool else 1) for side in convolved]
            if 0 in size:
                raise ValueError(
                    f"input_shape {input_shape} is too small for {len(self.features)} blocks"
                )
        # The weights' layout sets the activations', and the kernels prefer this one.
        self.features.to(memory_format=torch.channels_last)
        self.head = dense_layers([depth * math.prod(size), *hidden, n_classes], "relu", dropout)
        if dropout:
            self.head.insert(0, nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of (batch, *input_shape). A single channel's axis may be left out."""
        if (1, *x.shape[1:]) == self.input_shape:
            x = x.unsqueeze(1)
        if x.shape[1:] != self.input_shape:
            raise ValueError(f"x must be (batch, *{self.input_shape}), got {tuple(x.shape)}")
        layers = flat_layers((self.features, _PIXEL_ROWS, self.head))
        return in_precision_of(self.features, run_layers, self, layers, x)
