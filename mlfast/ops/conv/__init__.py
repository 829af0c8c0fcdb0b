"""Convolution fused with ReLU and pooling."""

from mlfast.ops.conv.conv2d_relu import conv2d_relu

__all__ = ["conv2d_relu"]
