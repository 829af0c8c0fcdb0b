"""When two eigenvalues or singular values count as one, in units of their rounding errors."""

NOISE = 8  # nothing is known of a difference this small
REPEATED = 64  # a solver can leave the copies of one eigenvalue this far apart
CLOSE = 1000  # dividing by such a gap leaves under three digits
