"""BatchNorm, and the op that normalises, adds a residual and activates in one pass."""
