"""When two eigenvalues or singular values count as one, in units of their rounding errors."""

from typing import Any

ROUGH = 4  # the largest error that is added to a tied vector, relative to each entry
NOISE = 8  # nothing is known of a difference this small
REPEATED = 64  # a solver can leave the copies of one eigenvalue this far apart
CLOSE = 1000  # dividing by such a gap leaves under three digits

_PRIME = 65521


def roughness(position: Any) -> Any:
    """A fixed number in (-1, 1) for each integer, with no pattern that a loss could cancel."""
    scrambled = (position + 77) * (position + 77) % _PRIME * 40503 % _PRIME
    return (2 * scrambled + 0.5) / _PRIME - 1
