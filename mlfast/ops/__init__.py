"""Drop-in operators. Each is also registered under `torch.ops.mlfast`."""

from mlfast.ops.conv import conv1d, conv1d_relu, conv2d, conv2d_relu, conv_transpose2d
from mlfast.ops.covariance import covariance
from mlfast.ops.eigh import eigh, eigh_ex, eigvalsh
from mlfast.ops.linear import linear_relu
from mlfast.ops.matrix_functions import clamp_eigenvalues, expm, invsqrtm, logm, sqrtm
from mlfast.ops.neighbors import nearest_neighbors
from mlfast.ops.norm.functional import batch_norm
from mlfast.ops.pca import pca
from mlfast.ops.polar import polar
from mlfast.ops.rbm.free_energy import free_energy
from mlfast.ops.rbm.gibbs import gibbs
from mlfast.ops.svd import svd, svdvals

__all__ = [
    "batch_norm",
    "clamp_eigenvalues",
    "conv1d",
    "conv1d_relu",
    "conv2d",
    "conv2d_relu",
    "conv_transpose2d",
    "covariance",
    "eigh",
    "eigh_ex",
    "eigvalsh",
    "expm",
    "free_energy",
    "gibbs",
    "invsqrtm",
    "linear_relu",
    "logm",
    "nearest_neighbors",
    "pca",
    "polar",
    "sqrtm",
    "svd",
    "svdvals",
]
