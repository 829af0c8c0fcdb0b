"""What the covariance kernels for floats take and give."""

from typing import NamedTuple

from mlfast.kernels.cpu.view import View


class Data(NamedTuple):
    """A batch of problems."""

    x: View  # (batch, n, d)
    weights: View  # (batch, n), or no rows for weights of 1
    origin: View  # (batch, d): subtracted first, so that means are held as small offsets
    divisors: View  # (batch,)


class Moments(NamedTuple):
    """The results for each segment of the rows."""

    totals: View  # (segments, batch) sums of weights
    means: View  # (segments, batch, d), relative to the origin
    scatters: View  # (segments, batch, d, d), divided
