"""Drop-in operators. Each is also registered under `torch.ops.mlfast`."""

from mlfast.ops.conv import conv1d_relu, conv2d, conv2d_relu
from mlfast.ops.covariance import covariance
from mlfast.ops.eigh import eigh
from mlfast.ops.free_energy import free_energy
from mlfast.ops.gibbs import gibbs
from mlfast.ops.linear import linear_relu
from mlfast.ops.pca import pca

__all__ = [
    "conv1d_relu",
    "conv2d",
    "conv2d_relu",
    "covariance",
    "eigh",
    "free_energy",
    "gibbs",
    "linear_relu",
    "pca",
]
