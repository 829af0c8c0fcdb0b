"""What a call in a graph, or a stock layer, does. A field holds a node, or later its value."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from mlfast.kernels.epilogue import IDENTITY, Activation, Merge, Pool

type Value = Any


class Convolve(NamedTuple):
    """With the options of `read_geometry`."""

    input: Value
    weight: Value
    bias: Value
    axes: int
    options: tuple[Any, ...]


class Dense(NamedTuple):
    """`F.linear`."""

    input: Value
    weight: Value
    bias: Value
    is_transposed: bool = False  # the weight is (in, out)


class BatchNorm(NamedTuple):
    """With the arguments of `F.batch_norm`."""

    input: Value
    mean: Value
    variance: Value
    weight: Value
    bias: Value
    is_training: bool
    momentum: Value
    eps: Value


class Activate(NamedTuple):
    """A function of each value."""

    input: Value
    activation: Activation


class Operator(Enum):
    """Of `Arithmetic`."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()


class Arithmetic(NamedTuple):
    """Its operands' shapes say which of the next two this is."""

    input: Value
    other: Value
    operator: Operator


class PerChannel(NamedTuple):
    """Arithmetic with a number, or with one for each channel. A factor may also differ by image."""

    input: Value
    other: Value
    operator: Operator
    axis: int | None  # that of the channels, from the end; None for one number
    is_per_image: bool = False


class Join(NamedTuple):
    """The sum or the product of two tensors of one shape."""

    input: Value
    other: Value
    is_product: bool


class Pooling(NamedTuple):
    """Over windows of one size."""

    input: Value
    kind: Pool
    axes: int
    window: Any
    stride: Any
    padding: Any
    dilation: Any = 1
    rounds_up: bool = False
    counts_padding: bool = True


class AdaptivePooling(NamedTuple):
    """To a given size."""

    input: Value
    kind: Pool
    axes: int
    size: Any


class Mean(NamedTuple):
    """Over all pixels, if `axes` are those."""

    input: Value
    axes: Any
    keeps_axes: bool


class Resample(NamedTuple):
    """`F.interpolate`."""

    input: Value
    size: Any
    factor: Any
    mode: str
    aligns_corners: bool
    recomputes_factor: bool


class LayerNorm(NamedTuple):
    """Over the last axis."""

    input: Value
    weight: Value
    bias: Value
    eps: Value


class Pad(NamedTuple):
    """With zeros, by the widths of `F.pad`."""

    input: Value
    widths: Sequence[Any]


class Concatenate(NamedTuple):
    """`torch.cat`."""

    inputs: Sequence[Value]
    axis: int


class View(NamedTuple):
    """The node itself gives a view, whatever its input's strides."""

    input: Value


class Reshape(NamedTuple):
    """The same values in the same order, in the shape that the node itself gives. May be a view."""

    input: Value


class Same(NamedTuple):
    """The node returns its input."""

    input: Value


class Chain(NamedTuple):
    """What one kernel does: perhaps a product, and then its epilogue."""

    start: Convolve | Dense | View  # a view stands for its input, as it is
    axis: int | None = None  # that of the channels, from the end, once a step has needed one
    affines: tuple[BatchNorm | PerChannel, ...] = ()
    residual: Value = None
    merge: Merge = Merge.ADD_BEFORE
    activation: Activation = IDENTITY
    pooling: Pooling | None = None


type Operation = Any  # one of the above
