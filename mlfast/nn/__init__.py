"""Modules over mlfast's ops."""

from mlfast.nn.layers import ConvReLU2d

__all__ = ["ConvReLU2d"]
