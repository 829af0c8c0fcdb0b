"""Convolution, alone or fused with a residual, ReLU and pooling."""

from mlfast.ops.conv.functional import conv1d, conv1d_relu, conv2d, conv2d_relu, conv_transpose2d

__all__ = ["conv1d", "conv1d_relu", "conv2d", "conv2d_relu", "conv_transpose2d"]
