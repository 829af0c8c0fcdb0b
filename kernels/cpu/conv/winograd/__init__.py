"""Winograd's method, for 3 x 3 and 5 x 5 kernels at stride 1, and for signals."""
