"""BatchNorm for training: statistics, then norm, residual and activation in one pass, and back."""
