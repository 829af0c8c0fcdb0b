"""How each kind of unit turns its field and its random bits into a value.

`mlfast.kernels.gibbs_noise` states the rules. Tiles are (chains, units), in whole draws.
"""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from mlfast.kernels import gibbs_noise
from mlfast.kernels.gpu.constants import IS_INTERPRETED
from mlfast.kernels.gpu.rbm.matrices import Matrix, load

_DRAW = tl.constexpr(gibbs_noise.DRAW)
_COUNTERS = tl.constexpr(gibbs_noise.COUNTERS_PER_DRAW)
_BITS = tl.constexpr(gibbs_noise.NOISE_BITS)
_LEVELS = tl.constexpr(float(gibbs_noise.NOISE_LEVELS))
_TURN = tl.constexpr(2 * math.pi)


@triton.jit
def noise_levels(
    seed: tl.tensor,
    chain: tl.tensor,
    first_unit: tl.tensor,
    half_step: tl.tensor,
    units: tl.constexpr,
) -> tl.tensor:
    """The 24 random bits of each unit, as float32. `chain` is a column, and `half_step` int64."""
    chains: tl.constexpr = chain.shape[0]
    lane = first_unit // _DRAW * _COUNTERS + tl.arange(0, units // _DRAW * _COUNTERS)[None, :]
    lane, chain = tl.broadcast(lane.to(tl.uint32), chain.to(tl.uint32))
    key = tl.load(seed) | tl.load(seed + 1) << 32
    w0, w1, w2, w3 = tl.philox(
        key, lane, chain, half_step.to(tl.uint32), (half_step >> 32).to(tl.uint32)
    )
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))  # (chain, counter, word // 2, word % 2)
    words = words.reshape(chains, units // _DRAW, _COUNTERS, 2, 2).permute(0, 1, 3, 2, 4)
    return (words.reshape(chains, units) >> (32 - _BITS)).to(tl.float32)


@triton.jit
def _minus_log_uniform(level: tl.tensor) -> tl.tensor:
    """-ln u. Near 1, float32 cannot hold u, so the half step is added to the logarithm."""
    rounded = level + 0.5
    return ((rounded - level) - 0.5) / rounded - tl.log(rounded * (1 / _LEVELS))


@triton.jit
def bernoulli(field: tl.tensor, beta: tl.tensor, level: tl.tensor) -> tl.tensor:
    """u < sigmoid(β field), as u e^(-β field) < 1 - u: both tails keep their digits."""
    return ((level + 0.5) * tl.exp(-beta * field) < (-level + _LEVELS) - 0.5).to(tl.float32)


@triton.jit
def gaussian(field: tl.tensor, beta: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Box and Muller's method."""
    halves = level.reshape(field.shape[0], field.shape[1] // _DRAW, 2, _DRAW // 2)
    for_radius, for_angle = halves.permute(0, 1, 3, 2).split()
    radius = tl.sqrt(2 * _minus_log_uniform(for_radius))
    angle = (for_angle - (_LEVELS - 1) / 2) * (_TURN / _LEVELS)
    if IS_INTERPRETED:
        cosine, sine = tl.cos(angle), tl.sin(angle)
    else:  # within 5e-7 between -π and π, and without the branches for huge angles
        cosine, sine = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    normal = tl.join(radius * cosine, radius * sine).permute(0, 1, 3, 2)
    return field + normal.reshape(field.shape) * tl.rsqrt(beta)


@triton.jit
def potts(field: tl.tensor, beta: tl.tensor, level: tl.tensor) -> tl.tensor:
    """A key for `choose_states`: the field plus Gumbel noise."""
    return beta * field - tl.log(_minus_log_uniform(level))


@triton.jit
def choose_states(
    keys: Matrix, chain: tl.tensor, unit: tl.tensor, n_states: tl.tensor
) -> tl.tensor:
    """1 for each unit whose key is the first largest of its group."""
    first = unit // n_states * n_states
    best = load(keys, chain, first)
    winner = tl.zeros(best.shape, tl.int32)
    for state in range(1, n_states):
        key = load(keys, chain, first + state)
        best, winner = tl.where(key > best, key, best), tl.where(key > best, state, winner)
    return (winner == unit % n_states).to(tl.float32)
