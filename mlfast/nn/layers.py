"""Layers with a fused ReLU. Each has its stock counterpart's arguments and state_dict."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mlfast import ops


class ConvReLU2d(nn.Conv2d):
    """`nn.Conv2d`, ReLU and optionally pooling, as one op.

    Takes the arguments of `nn.Conv2d`, and `pool` and `pool_size` as in `ops.conv2d_relu`.
    """

    def __init__(
        self,
        *args: Any,
        pool: str | None = None,
        pool_size: int | tuple[int, int] = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.pool, self.pool_size = pool, pool_size

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = (
                F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode),
                0,
            )
        return ops.conv2d_relu(
            input,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            residual=residual,
            pool=self.pool,
            pool_size=self.pool_size,
        )

    def extra_repr(self) -> str:
        pooling = f", pool={self.pool!r}, pool_size={self.pool_size}" if self.pool else ""
        return super().extra_repr() + pooling
