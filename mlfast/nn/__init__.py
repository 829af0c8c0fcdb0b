"""Modules over mlfast's ops, and the rewriting of existing models onto them."""

from mlfast.nn.freeze import freeze
from mlfast.nn.fuse import fuse
from mlfast.nn.layers import ConvReLU1d, ConvReLU2d, LinearReLU
from mlfast.nn.projection import PCAProjection
from mlfast.nn.report import fusion_report

__all__ = [
    "ConvReLU1d",
    "ConvReLU2d",
    "LinearReLU",
    "PCAProjection",
    "freeze",
    "fuse",
    "fusion_report",
]
