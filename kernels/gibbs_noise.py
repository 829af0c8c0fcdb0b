"""Which random bits decide each unit of a Gibbs chain. Every back end follows this.

Units come in groups of 64. In half-step t (2s for the hidden units of step s, then 2s + 1 for the
visible ones), unit `64 * group + 16 * word + lane` takes the top 24 bits of word `word` of
`philox((16 * group + lane, chain, t & WORD, t >> 32), seed)`. With those bits as an integer k, the
unit is on if `(k + 0.5) / 2**24 < sigmoid(field)`.
"""

GROUP = 64
COUNTERS_PER_GROUP = GROUP // 4
NOISE_BITS = 24
NOISE_LEVELS = 1 << NOISE_BITS
