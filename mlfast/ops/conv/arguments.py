"""Checks a convolution's arguments and puts them in one form."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from mlfast.ops.checks import (
    check_count,
    check_fits,
    check_floating,
    check_same_dtype,
    check_shape,
    check_tensors,
)
from mlfast.ops.precision import is_autocast

Pair: TypeAlias = tuple[int, int]
IntOrPair: TypeAlias = int | Sequence[int]


class Options(NamedTuple):
    """A convolution's options, checked."""

    stride: Pair
    padding: Pair
    extra_padding: Pair  # at the bottom and right only, for "same" with an even kernel
    dilation: Pair
    groups: int
    size: Pair  # of the convolution, before pooling
    relu: bool = False
    pool: str | None = None
    pool_size: Pair = (1, 1)


def _pair(name: str, value: IntOrPair, minimum: int) -> Pair:
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one integer or two, got {value!r}")
    return check_count(name, values[0], minimum), check_count(name, values[-1], minimum)


def one_integer(name: str, value: IntOrPair) -> int:
    """Unwrap a one-dimensional option."""
    if not isinstance(value, Sequence):
        return value
    if len(value) != 1:
        raise ValueError(f"{name} must be one integer, got {value!r}")
    return value[0]


def _padding(padding: IntOrPair | str, reach: Pair, stride: Pair) -> tuple[Pair, Pair]:
    if not isinstance(padding, str):
        return _pair("padding", padding, 0), (0, 0)
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding != "same":
        raise ValueError(f"padding must be 'same', 'valid' or integers, got {padding!r}")
    if stride != (1, 1):
        raise ValueError(f"padding='same' needs stride 1, got stride {stride}")
    return (reach[0] // 2, reach[1] // 2), (reach[0] % 2, reach[1] % 2)


def output_length(length: int, reach: int, stride: int, total_padding: int) -> int:
    """The outputs along one axis, for a kernel that reaches `reach` pixels past its first."""
    return (length + total_padding - reach - 1) // stride + 1


def _check_tensors(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    check_tensors(input=input, weight=weight, bias=bias, optional=("bias",))
    check_floating("input", input)
    if not is_autocast(input):
        check_same_dtype("input", input, weight=weight, bias=bias)
    if input.ndim not in (3, 4):
        raise ValueError(
            f"input must be ([batch,] channels, height, width), got {tuple(input.shape)}"
        )
    if weight.ndim != 4 or weight.numel() == 0:
        raise ValueError(
            f"weight must be (out, in / groups, height, width), got {tuple(weight.shape)}"
        )
    if weight.shape[0] % groups:
        raise ValueError(f"groups must divide weight's {weight.shape[0]} filters, got {groups}")
    if input.shape[-3] != weight.shape[1] * groups:
        raise ValueError(
            f"input must have {weight.shape[1] * groups} channels for weight's {weight.shape[1]} "
            f"and groups={groups}, got {input.shape[-3]}"
        )
    check_shape("bias", bias, weight.shape[:1])


def check_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair | str,
    dilation: IntOrPair,
    groups: int,
) -> Options:
    """Check the arguments of `conv2d`."""
    groups = check_count("groups", groups, 1)
    _check_tensors(input, weight, bias, groups)
    stride, dilation = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    reach = (weight.shape[2] - 1) * dilation[0], (weight.shape[3] - 1) * dilation[1]
    padding, extra = _padding(padding, reach, stride)
    height, width = input.shape[-2:]
    size = (
        output_length(height, reach[0], stride[0], 2 * padding[0] + extra[0]),
        output_length(width, reach[1], stride[1], 2 * padding[1] + extra[1]),
    )
    if size[0] < 1 or size[1] < 1:
        raise ValueError(
            f"input must cover the {reach[0] + 1} x {reach[1] + 1} kernel, "
            f"got {height} x {width} with padding {padding}"
        )
    images = input.shape[0] if input.ndim == 4 else 1
    # A quarter, as the kernels may pool it before it is stored.
    check_fits("the convolution", images * weight.shape[0] * size[0] * size[1] // 4, input)
    return Options(stride, padding, extra, dilation, groups, size)


def with_activation(
    options: Options,
    input: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    pool: str | None,
    pool_size: IntOrPair,
) -> Options:
    """Check the arguments that `conv2d_relu` adds."""
    size = options.size
    if residual is not None:
        check_tensors(input=input, residual=residual)
        if not is_autocast(input):
            check_same_dtype("input", input, residual=residual)
        check_shape("residual", residual, (*input.shape[:-3], weight.shape[0], *size))
    if pool not in (None, "max", "avg"):
        raise ValueError(f"pool must be 'max', 'avg' or None, got {pool!r}")
    window = _pair("pool_size", pool_size, 1)
    if pool is not None and (window[0] > size[0] or window[1] > size[1]):
        raise ValueError(f"pool_size must fit the {size[0]} x {size[1]} convolution, got {window}")
    return options._replace(relu=True, pool=pool, pool_size=window)
