"""Checks a convolution's arguments and puts them in one form: that of two axes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.convolution import Pair, Problem
from mlfast.kernels.epilogue import Pool
from mlfast.ops.checks import (
    check_count,
    check_fits,
    check_floating,
    check_same_dtype,
    check_shape,
    check_tensors,
)
from mlfast.ops.precision import is_autocast

type IntOrPair = int | Sequence[int]

POOLS = {None: Pool.NONE, "max": Pool.MAX, "avg": Pool.AVERAGE}
_AXES = {1: "length", 2: "height, width"}


class Geometry(NamedTuple):
    """The options of `torch.convolution`, in its order."""

    stride: Pair
    padding: Pair
    dilation: Pair
    is_transposed: bool
    #: At the bottom and right only: of the output if transposed, else zeros after the input.
    extra: Pair
    groups: int

    def out_size(self, size: Sequence[int], kernel: Sequence[int]) -> Pair:
        """Of the sums, for inputs and a kernel of these rows and columns."""
        lengths = []
        for axis in (0, 1):
            reach = (kernel[axis] - 1) * self.dilation[axis] - 2 * self.padding[axis]
            stride, extra = self.stride[axis], self.extra[axis]
            if self.is_transposed:
                lengths.append((size[axis] - 1) * stride + reach + extra + 1)
            else:
                lengths.append((size[axis] + extra - reach - 1) // stride + 1)
        return lengths[0], lengths[1]

    def filters(self, weight: Sequence[int]) -> int:
        """The channels of the sums, for a weight of this shape."""
        return weight[1] * self.groups if self.is_transposed else weight[0]

    def problem(self, dtype: torch.dtype, input: Sequence[int], weight: Sequence[int]) -> Problem:
        """For these shapes of four axes. That of a transposed layer runs from its outputs."""
        size, kernel = (input[2], input[3]), (weight[2], weight[3])
        sizes = size, self.out_size(size, kernel)
        return Problem(
            dtype,
            input[0],
            self.groups,
            weight[1],
            weight[0] // self.groups,
            *(sizes[::-1] if self.is_transposed else sizes),
            kernel,
            (self.stride[0], self.stride[1]),
            (self.padding[0], self.padding[1]),
            (self.dilation[0], self.dilation[1]),
        )


class Options(NamedTuple):
    """A call's options, checked."""

    axes: int  # a signal has one, and is run as an image of one row
    geometry: Geometry
    size: Pair  # of the sums
    relu: bool = False
    pool: Pool = Pool.NONE
    pool_size: Pair = (1, 1)


def per_axis(name: str, value: IntOrPair, axes: int, minimum: int) -> Pair:
    """A signal's rows get the minimum, which is the value that changes nothing."""
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} must be one integer{' or two' * (axes - 1)}, got {value!r}")
    first = check_count(name, values[0], minimum) if axes == 2 else minimum
    return first, check_count(name, values[-1], minimum)


def image_shape(tensor: Tensor, axes: int) -> tuple[int, ...]:
    """The shape of an input or a weight with all of its four axes."""
    batch = tensor.shape[0] if tensor.ndim == axes + 2 else 1
    return batch, tensor.shape[-axes - 1], tensor.shape[-2] if axes == 2 else 1, tensor.shape[-1]


def _sides(size: Sequence[int], axes: int) -> str:
    return " x ".join(map(str, size[-axes:]))


def read_geometry(
    axes: int,
    kernel: Sequence[int],
    stride: IntOrPair,
    padding: IntOrPair | str,
    dilation: IntOrPair,
    groups: int,
    output_padding: IntOrPair | None = None,
) -> Geometry:
    """Check the options. A layer with an `output_padding` is transposed."""
    stride, dilation = per_axis("stride", stride, axes, 1), per_axis("dilation", dilation, axes, 1)
    groups, extra = check_count("groups", groups, 1), (0, 0)
    if output_padding is not None:
        extra = per_axis("output_padding", output_padding, axes, 0)
        if any(extra[axis] >= max(stride[axis], dilation[axis]) for axis in (0, 1)):
            raise ValueError(f"output_padding must be less than stride or dilation, got {extra}")
    if not isinstance(padding, str) or output_padding is not None:
        padding = per_axis("padding", padding, axes, 0)  # type: ignore[arg-type]
    elif padding == "valid":
        padding = 0, 0
    elif padding != "same":
        raise ValueError(f"padding must be 'same', 'valid' or integers, got {padding!r}")
    elif stride != (1, 1):
        raise ValueError(f"padding='same' needs stride 1, got stride {stride[-axes:]}")
    else:
        reach = (kernel[0] - 1) * dilation[0], (kernel[1] - 1) * dilation[1]
        padding, extra = (reach[0] // 2, reach[1] // 2), (reach[0] % 2, reach[1] % 2)
    return Geometry(stride, padding, dilation, output_padding is not None, extra, groups)


def _check_tensors(axes: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_tensors(input=input, weight=weight, bias=bias, optional=("bias",))
    check_floating("input", input)
    if not is_autocast(input):
        check_same_dtype("input", input, weight=weight, bias=bias)
    if input.ndim not in (axes + 1, axes + 2):
        raise ValueError(
            f"input must be ([batch,] channels, {_AXES[axes]}), got {tuple(input.shape)}"
        )
    if weight.ndim != axes + 2 or weight.numel() == 0:
        raise ValueError(
            f"weight must be (channels, channels / groups, {_AXES[axes]}), "
            f"got {tuple(weight.shape)}"
        )


def check_convolution(
    axes: int, input: Tensor, weight: Tensor, bias: Tensor | None, *options: IntOrPair | str | None
) -> Options:
    """`options` are those of `read_geometry`, from the stride on."""
    _check_tensors(axes, input, weight, bias)
    (images, channels, *size), kernel = image_shape(input, axes), image_shape(weight, axes)[2:]
    geometry = read_geometry(axes, kernel, *options)  # type: ignore[arg-type]
    groups, filters = geometry.groups, geometry.filters(weight.shape)
    if weight.shape[0] % groups:
        raise ValueError(f"groups must divide weight's first axis, {weight.shape[0]}, got {groups}")
    wanted = weight.shape[0] if geometry.is_transposed else weight.shape[1] * groups
    if channels != wanted:
        raise ValueError(
            f"input must have {wanted} channels for a weight of shape {tuple(weight.shape)} "
            f"and groups={groups}, got {channels}"
        )
    check_shape("bias", bias, (filters,))
    out_size = geometry.out_size(size, kernel)
    if out_size[0] < 1 or out_size[1] < 1:
        reach = [(kernel[axis] - 1) * geometry.dilation[axis] + 1 for axis in (0, 1)]
        need = (
            "outlast the padding"
            if geometry.is_transposed
            else f"cover the {_sides(reach, axes)} kernel"
        )
        raise ValueError(
            f"input must {need}, got {_sides(size, axes)} with padding {geometry.padding[-axes:]}"
        )
    # A quarter, as the kernels may pool it before it is stored.
    check_fits("the convolution", images * filters * out_size[0] * out_size[1] // 4, input)
    return Options(axes, geometry, out_size)


def with_relu(
    options: Options,
    input: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    pool: str | None,
    pool_size: IntOrPair,
) -> Options:
    """Check the arguments that `conv2d_relu` adds."""
    axes, size = options.axes, options.size
    if residual is not None:
        check_tensors(input=input, residual=residual)
        if not is_autocast(input):
            check_same_dtype("input", input, residual=residual)
        shape = *input.shape[: -axes - 1], weight.shape[0], *size[-axes:]
        check_shape("residual", residual, shape)
    if pool not in (None, "max", "avg"):
        raise ValueError(f"pool must be 'max', 'avg' or None, got {pool!r}")
    window = per_axis("pool_size", pool_size, axes, 1)
    if pool is not None and (window[0] > size[0] or window[1] > size[1]):
        raise ValueError(
            f"pool_size must fit the convolution's {_sides(size, axes)}, got {window[-axes:]}"
        )
    return Options(axes, options.geometry, size, True, POOLS[pool], window)
