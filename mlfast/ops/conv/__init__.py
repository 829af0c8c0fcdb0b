"""Convolution, alone or fused with a residual, ReLU and pooling."""

from mlfast.ops.conv.functional import conv1d_relu, conv2d, conv2d_relu

__all__ = ["conv1d_relu", "conv2d", "conv2d_relu"]
