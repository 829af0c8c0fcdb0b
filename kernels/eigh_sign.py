"""The sign of an eigenvector. Every back end follows this.

The entry of largest magnitude is positive. Entries within `TIE_IN_EPS` rounding errors of it count
as tied, and the first of them decides: otherwise rounding would pick the sign of (1, -1) / √2.
"""

TIE_IN_EPS = 128
