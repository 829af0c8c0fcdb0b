"""What the passes need of a way to compute a convolution or its weight's gradient.

Images are indexed (image, row, column, channel), whatever their layout in memory. A weight is seen
as its taps: (group, kernel row, kernel column, channel, filter).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.conv.sink import Sink
from mlfast.kernels.cpu.conv.strips import Source

#: How often each kind of step is taken. `rates` says how long each takes.
type Work = dict[str, float]


class Algorithm(NamedTuple):
    """One way to compute a convolution. That includes each phase of an input's gradient."""

    name: str
    supports: Callable[[Problem], bool]
    work: Callable[[Problem], Work]
    pack: Callable[[Problem, Tensor], Any]  # its result must serve images of any size
    run: Callable[[Problem, Source, Any, Sink], None]
    #: Whether it works in strips. If not, it gets no mask, and a sink that `takes_whole_pixels`.
    is_staged: bool
    #: Whether an output's bits are the same wherever the image is cut.
    is_uniform: bool = False
    #: If it can fill `Sink.totals`: for how many places, which the shapes alone decide.
    places: Callable[[Problem], int] | None = None
    #: Whether it rounds float32 factors to 16 bits, which only `precision="high"` allows.
    is_rounded: bool = False


class GradientAlgorithm(NamedTuple):
    """One way to compute the gradients of the weight and the bias."""

    name: str
    supports: Callable[[Problem], bool]
    work: Callable[[Problem], Work]
    #: Takes the inputs, the gradient and the taps. Fills the taps' gradient, and the bias's if any.
    run: Callable[[Problem, Tensor, Source, Tensor, Tensor, Tensor | None], None]
    is_staged: bool
    is_rounded: bool = False
