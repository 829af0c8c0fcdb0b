"""Means, covariances and Gram matrices, in one pass over memory and with no centred copy."""
