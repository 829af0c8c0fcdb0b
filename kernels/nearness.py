"""What the neighbour search and its reference agree on."""

# Squared distances between unit vectors, which are twice the cosine distance.
NEARLY_PARALLEL = 1e-4  # below this, 2 - 2 cos has lost digits, and differences take over
PARALLEL = 1e-30  # below this, only the rounding of the two lengths is left

MISSING = -1  # the index where NaN or Inf leaves a row without a neighbour
