"""`fuse`: a trainable model on our ops.

No `forward` is traced. Convolutions and BatchNorm get a faster implementation of the same function,
and `nn.Sequential`, whose data flow is known, fuses neighbours.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from mlfast import ops
from mlfast.kernels.precision import HIGHEST, check_precision
from mlfast.nn.cloning import (
    PRECISION,
    Mixin,
    clone,
    in_precision_of,
    keeps_its_class,
    mix_in,
    original_class,
)
from mlfast.nn.layers import conv_arguments, counts_batches, norm_arguments
from mlfast.nn.sequential import FusedSequential, is_watched, takes_our_norm
from mlfast.ops.dispatch.internals import check_norm_input, has_own_convolution


class FastConv(Mixin):
    """Runs an `nn.Conv1d` or an `nn.Conv2d` through our op."""

    def is_ours(self, input: Tensor) -> bool:
        """Not while it is traced by fx, nor for complex numbers."""
        return isinstance(input, Tensor) and input.is_floating_point()

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_ours(input):
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        convolve = ops.conv1d if isinstance(self, nn.Conv1d) else ops.conv2d
        return in_precision_of(self, convolve, *conv_arguments(self, input, weight, bias))


def has_stock_convolution(module: nn.Module) -> bool:
    """Whether `FastConv` would keep its function."""
    kinds = [kind for kind in (nn.Conv1d, nn.Conv2d) if isinstance(module, kind)]
    return bool(kinds) and not has_own_convolution(original_class(module), kinds[0])


def is_stock(module: Any, *kinds: type) -> bool:
    """Whether calling `module` does just what one of these classes does with its weights."""
    return original_class(module) in kinds and not (is_watched(module) or is_parametrized(module))


class FastTransposed(Mixin):
    """Runs an `nn.ConvTranspose2d` through our op."""

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        is_plain = output_size is None and self.padding_mode == "zeros"
        if not (is_plain and isinstance(input, Tensor) and input.is_floating_point()):
            return super().forward(input, output_size)  # type: ignore[misc]
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return in_precision_of(self, ops.conv_transpose2d, input, self.weight, self.bias, *options)


class FastNorm(Mixin):
    """Runs an `nn.BatchNorm1d` or an `nn.BatchNorm2d` through our op."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and self.momentum is None and counts_batches(self):
            check_norm_input(self, input)  # torch's own forward would break the graph
            mean, variance = self.running_mean, self.running_var
            momentum = 1 / self.num_batches_tracked.add_(1).to(mean.dtype)
            operands = mean, variance, self.weight, self.bias, momentum, self.eps
            return torch.ops.mlfast._cumulative_norm.default(input, *operands)
        if not (isinstance(input, Tensor) and takes_our_norm(self, input.ndim)):
            return super().forward(input)  # type: ignore[misc]
        return ops.batch_norm(input, *norm_arguments(self))


_BY_CLASS: dict[type, type[Mixin]] = {
    nn.ConvTranspose2d: FastTransposed,
    nn.BatchNorm1d: FastNorm,
    nn.BatchNorm2d: FastNorm,
}


def fast_mixin(module: nn.Module) -> type[Mixin] | None:
    """What `fuse` mixes in to `module`."""
    if keeps_its_class(module):
        return None
    if has_stock_convolution(module):
        return FastConv
    if type(module).forward is nn.Sequential.forward:
        return FusedSequential
    return _BY_CLASS.get(original_class(module))


def fuse[Model: nn.Module](model: Model, *, precision: str = HIGHEST) -> Model:
    """Return a model that computes the same function on mlfast's ops, for training or inference.

    It shares `model`'s parameters and buffers, and has its state_dict keys, methods, attributes and
    hooks. `model` is not changed. See `fusion_report` for what was fused.

    Parameters
    ----------
    precision : {"highest", "high"}
        As in `freeze`, for the forward pass and both gradients of each convolution.

    Examples
    --------
    >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2))
    >>> fuse(model)[0].weight is model[0].weight
    True
    """
    check_precision(precision)
    fused = clone(model)
    for module in fused.modules():
        if mixin := fast_mixin(module):
            mix_in(mixin, module)
            if precision != HIGHEST:
                vars(module)[PRECISION] = precision
    return fused
