"""Launchers of the eigensolver in csrc/. They allocate only their results, and never wait."""

from torch import Tensor

from mlfast.kernels.eigh_sign import TIE_IN_EPS
from mlfast.kernels.gpu import extension
from mlfast.kernels.gpu.extension import strided

LARGEST_MATRIX = 32
MOST_FEATURES = 4
MOST_OBSERVATIONS = 256  # a warp reads 32 problems in turn, so long ones would leave the GPU idle


def eigh(matrices: Tensor, wants_vectors: bool = True) -> tuple[Tensor, Tensor]:
    """Solve the lower triangles of (batch, n, n). Returns ascending values and vectors in rows.

    A matrix that is not finite, or that does not converge, gets NaN.
    """
    batch, n, _ = matrices.shape
    values = matrices.new_empty(batch, n)
    rows = matrices.new_empty(batch, n, n if wants_vectors else 0)
    extension.launch(
        "eigh",
        matrices,
        matrices=strided(matrices),
        values=values.data_ptr(),
        vectors=rows.data_ptr() if wants_vectors else 0,
        batch=batch,
        n=n,
        tie_in_eps=TIE_IN_EPS,
    )
    return values, rows


def empty_pca(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the results of `pca`."""
    batch, _, d = x.shape
    return x.new_empty(batch, k, d), x.new_empty(batch, k), x.new_empty(batch, d)


def pca(
    x: Tensor, shares: Tensor | None, origins: Tensor, divisors: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return k components, their variances and the mean for each problem of x, (batch, n, d).

    `shares`, (batch, n), are weights that sum to 1. `origins`, (batch, d), are subtracted first.
    `divisors`, (batch,), turn scatter matrices into covariances.
    """
    batch, n, d = x.shape
    components, variances, means = empty_pca(x, k)
    extension.launch(
        "pca",
        x,
        x=strided(x),
        shares=(0, (0, 0)) if shares is None else strided(shares),
        origins=strided(origins),
        divisors=strided(divisors),
        components=components.data_ptr(),
        variances=variances.data_ptr(),
        means=means.data_ptr(),
        batch=batch,
        n=n,
        d=d,
        k=k,
        tie_in_eps=TIE_IN_EPS,
    )
    return components, variances, means
