"""The processor that kernels are compiled for."""

import os
import platform

import torch
from llvmlite import binding

CACHE_LINE = 64  # bytes
CPU_NAME = binding.get_host_cpu_name()
CPU_FEATURES = binding.get_host_cpu_features()


def _vector_bits() -> int:
    native = 512 if CPU_FEATURES.get("avx512f") else 256 if CPU_FEATURES.get("avx") else 128
    # LLVM splits or widens vectors to fit the hardware, so any width runs on any processor.
    bits = os.environ.get("MLFAST_VECTOR_BITS", str(native))
    if bits not in ("128", "256", "512"):
        raise ValueError(f"MLFAST_VECTOR_BITS must be 128, 256 or 512, got {bits!r}")
    return int(bits)


VECTOR_BITS = _vector_bits()

_IS_NEON = VECTOR_BITS == 128 and platform.machine() in ("aarch64", "arm64")
REGISTER_COUNT = 32 if VECTOR_BITS == 512 or _IS_NEON else 16

#: How many registers a kernel treats as one vector, widest first. Six rows of the widest, a row of
#: factors and one more register must fit.
VECTOR_REGISTERS = (4, 2, 1) if REGISTER_COUNT == 32 else (2, 1)

#: Whether pairs of int16 multiply faster than floats do.
MULTIPLIES_HALVES = bool(CPU_FEATURES.get("avx2"))

#: torch's BLAS, MKL, leaves out AVX-512 on AMD's processors, and reaches half of their peak.
OUTRUNS_BLAS = (
    VECTOR_BITS == 512 and CPU_NAME.startswith("znver") and torch.backends.mkl.is_available()
)


def lane_count(dtype: torch.dtype) -> int:
    """How many elements of `dtype` fill one register."""
    return VECTOR_BITS // (8 * dtype.itemsize)
