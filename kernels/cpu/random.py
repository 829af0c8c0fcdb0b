"""Random bits for kernels, laid out as `mlfast.kernels.gibbs_noise` describes."""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.simd import Vector, broadcast, concatenate, lane_numbers, split_lanes
from mlfast.kernels.gibbs_noise import COUNTERS_PER_DRAW, NOISE_BITS, NOISE_LEVELS
from mlfast.kernels.philox import WORD, philox

jit(philox)


@jit
def draw_noise(seed: tuple[int, int], chain: int, half_step: int, draw: int) -> Vector:
    """The 24 random bits of each unit in a draw, as int32."""
    lane = lane_numbers(COUNTERS_PER_DRAW) + draw * COUNTERS_PER_DRAW
    when = broadcast(half_step, lane)
    w0, w1, w2, w3 = philox((lane, broadcast(chain, lane), when & WORD, when >> 32), seed)
    words = split_lanes(concatenate(w0 | w1 << 32, w2 | w3 << 32))
    return words >> (32 - NOISE_BITS) & (NOISE_LEVELS - 1)
