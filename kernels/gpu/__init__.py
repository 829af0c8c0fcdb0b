"""GPU kernels: those written in Triton, and the launchers of the CUDA extension."""
