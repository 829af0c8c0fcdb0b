"""The compiler back end: from a graph that torch has captured to launches of our kernels."""
