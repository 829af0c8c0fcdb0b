"""What follows a product, for ops and kernels of every device alike.

    out = pool(activation(sums * scale + bias + residual))

The residual may instead be added to the activation's result, or multiply it.
"""

import math
from enum import IntEnum
from typing import NamedTuple


class Curve(IntEnum):
    """The shape of an activation."""

    CLAMP = 0  # between `low` and `high`
    LEAKY = 1
    SIGMOID = 2
    SILU = 3
    GELU = 4
    GELU_TANH = 5
    HARDSIGMOID = 6
    HARDSWISH = 7


#: Those without an exponential.
CHEAP_CURVES = Curve.CLAMP, Curve.LEAKY, Curve.HARDSIGMOID, Curve.HARDSWISH


class Activation(NamedTuple):
    """A function of each value."""

    curve: Curve = Curve.CLAMP
    low: float = -math.inf
    high: float = math.inf
    slope: float = 0.0  # of `LEAKY`, below 0


IDENTITY, RELU = Activation(), Activation(low=0.0)


class Merge(IntEnum):
    """How a residual joins the sums."""

    ADD_BEFORE = 0  # the activation
    ADD_AFTER = 1
    MULTIPLY_AFTER = 2


class Pool(IntEnum):
    """How a window of pixels becomes one."""

    NONE = 0
    MAX = 1
    AVERAGE = 2


class Epilogue(NamedTuple):
    """Pooling is over 2 x 2 windows, and only after `RELU` with a residual before it."""

    activation: Activation = IDENTITY
    merge: Merge = Merge.ADD_BEFORE
    pool: Pool = Pool.NONE
