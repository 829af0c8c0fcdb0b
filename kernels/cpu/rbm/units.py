"""How each kind of unit turns its field and its random bits into a value.

`mlfast.kernels.gibbs_noise` states the rules.
"""

import math

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.functions import cos_sin, exp, log
from mlfast.kernels.cpu.simd import Vector, broadcast, concatenate, convert, halves, sqrt, where
from mlfast.kernels.cpu.view import View
from mlfast.kernels.gibbs_noise import NOISE_LEVELS


@jit
def is_on(field: Vector, noise: Vector) -> Vector:
    """u < sigmoid(field), as u e^-field < 1 - u: no division, and both tails keep their digits."""
    level = convert(noise, field)
    return (level + 0.5) * exp(-field) < (NOISE_LEVELS - level) - 0.5


@jit
def _minus_log_uniform(level: Vector) -> Vector:
    """-ln u. Near 1, float32 cannot hold u, so the half step is added to the logarithm."""
    rounded = level + 0.5
    return ((rounded - level) - 0.5) / rounded - log(rounded * (1 / NOISE_LEVELS))


@jit
def bernoulli(field: Vector, beta: float, noise: Vector) -> Vector:
    """0 or 1."""
    return where(is_on(beta * field, noise), broadcast(1, field), 0)


@jit
def gaussian(field: Vector, beta: float, noise: Vector) -> Vector:
    """Box and Muller's method."""
    for_radius, for_angle = halves(convert(noise, field))
    radius = sqrt(_minus_log_uniform(for_radius) * (2 / beta))
    cosine, sine = cos_sin((for_angle - (NOISE_LEVELS - 1) / 2) * (2 * math.pi / NOISE_LEVELS))
    return field + concatenate(radius * cosine, radius * sine)


@jit
def potts(field: Vector, beta: float, noise: Vector) -> Vector:
    """A key for `choose_states`: the field plus Gumbel noise."""
    return beta * field - log(_minus_log_uniform(convert(noise, field)))


@jit
def choose_states(keys: View, n_states: int) -> None:
    """Replace each group of keys with the one-hot code of its largest."""
    for first in range(0, len(keys), n_states):
        best = first
        for unit in range(first + 1, first + n_states):
            best = unit if keys[unit] > keys[best] else best
        for unit in range(first, first + n_states):
            keys[unit] = unit == best
