"""t-SNE's similarity of two points: Student's kernel w^((ν + 1) / 2), with w = 1 / (1 + r² / ν).

The kernels' maps are in units of √ν, so that w = 1 / (1 + r²).
"""

from typing import Any

from mlfast.kernels.cpu.compiler.jit import jit, specialized
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.simd import Vector, broadcast, sqrt


def _power(freedom: int) -> Any:
    @jit
    def power(w: Vector) -> Vector:
        result = broadcast(1, w) if freedom % 2 else sqrt(w)
        for _ in unrolled((freedom + 1) // 2):
            result *= w
        return result

    return power


#: `similarity(ν, w)`, for a `Constant` ν.
similarity = specialized(_power)
