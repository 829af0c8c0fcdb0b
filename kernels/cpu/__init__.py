"""CPU kernels: Numba over explicit vectors, run on torch's thread pool."""
