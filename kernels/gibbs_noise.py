"""Which random bits decide each unit of a Gibbs chain. Every back end follows this.

Half-step 2s samples the hidden units of step s, and half-step 2s + 1 the visible ones. Units come
in draws of 32. In half-step t, unit `32 * draw + 16 * (word // 2) + 2 * lane + word % 2` takes the
top 24 bits of word `word` of `philox((8 * draw + lane, chain, t & WORD, t >> 32), seed)`.
With those bits as an integer k, its uniform number is u = (k + 0.5) / 2**24, and with its field f
already multiplied by the inverse temperature β:

- a Bernoulli unit is on if u < sigmoid(f);
- of a Potts group, the first unit with the largest f - ln(-ln u) is on;
- a Gaussian unit is f / β + z / √β. Units i and i + 16 of a draw take z = r cos θ and z = r sin θ,
  where r = √(-2 ln u) of unit i, and θ = 2π (u - 0.5) of unit i + 16.
"""

DRAW = 32
COUNTERS_PER_DRAW = DRAW // 4
NOISE_BITS = 24
NOISE_LEVELS = 1 << NOISE_BITS
