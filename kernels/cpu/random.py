"""Random bits for kernels, laid out as `mlfast.kernels.gibbs_noise` describes."""

import numpy as np

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.simd import Vector, broadcast, concatenate, convert, lane_numbers
from mlfast.kernels.gibbs_noise import COUNTERS_PER_GROUP, NOISE_BITS
from mlfast.kernels.philox import WORD, philox

jit(philox)


@jit
def group_noise(seed: tuple[int, int], chain: int, half_step: int, group: int) -> Vector:
    """The 24 random bits of each unit in a group."""
    lane = lane_numbers(COUNTERS_PER_GROUP) + group * COUNTERS_PER_GROUP
    when = broadcast(half_step, lane)
    words = philox((lane, broadcast(chain, lane), when & WORD, when >> 32), seed)
    bits = concatenate(concatenate(words[0], words[1]), concatenate(words[2], words[3]))
    return convert(convert(bits, np.uint32) >> (32 - NOISE_BITS), np.int32)
