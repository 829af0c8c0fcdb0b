"""`covariance`, and the moments that `pca` shares with it."""

import functools
from typing import Any

import torch
from torch import Tensor

from mlfast.ops.backends import runs_kernel
from mlfast.ops.checks import check_count, check_real, check_tensors, check_values
from mlfast.ops.precision import full_precision, result_dtype, working_dtype
from mlfast.ops.registry import kernel_op, needs_gradient, public_op

# A float32 matrix product loses digits over many rows, so the reference takes them in pieces.
_LONGEST_SUM, _PIECES = 1 << 14, 16

# Below, `shares` are weights that sum to 1 in each problem, or None for equal weights.


def _origin(x: Tensor, shares: Tensor | None) -> Tensor:
    """A row that counts. Subtracting it first loses no digits and makes a constant column 0."""
    if shares is None:
        return x.detach()[..., 0, :]
    return x.detach().take_along_dim(shares.argmax(-1)[..., None, None], dim=-2)[..., 0, :]


def centre(x: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the mean of the rows of `x`, and the rows minus that mean."""
    origin = _origin(x, shares)
    offsets = x - origin[..., None, :]
    if shares is None:
        mean = offsets.mean(-2)
    else:
        offsets = torch.where((shares[..., None] != 0) | offsets.isfinite(), offsets, 0)
        mean = (offsets * shares[..., None]).sum(-2)
    return origin + mean, offsets - mean[..., None, :]


def _moments_reference(x: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor]:
    mean, centred = centre(x, shares)
    weighted = centred if shares is None else centred * shares[..., None]
    pieces = 1 if x.shape[-2] <= _LONGEST_SUM else _PIECES
    pairs = zip(weighted.tensor_split(pieces, -2), centred.tensor_split(pieces, -2), strict=True)
    with full_precision(x):
        scatter = functools.reduce(torch.add, [left.mT @ right for left, right in pairs])
    return mean, scatter if shares is None else (scatter + scatter.mT) / 2


def _moments_cpu(x: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.covariance import moments

    return moments(x, shares, _origin(x, shares))


def _moments_fake(x: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, _, d = x.shape
    return x.new_empty(batch, d), x.new_empty(batch, d, d)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor | None], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_mean: Tensor, d_scatter: Tensor) -> tuple[Tensor, None]:
    x, shares = ctx.saved_tensors
    _, centred = centre(x, shares)
    from_mean = d_mean[:, None] / x.shape[1] if shares is None else d_mean[:, None]
    with full_precision(x):
        d_x = torch.baddbmm(from_mean, centred, d_scatter + d_scatter.mT)
    return d_x if shares is None else d_x * shares[..., None], None


_moments = kernel_op(
    "_moments",
    "(Tensor x, Tensor? shares) -> (Tensor, Tensor)",
    cpu=_moments_cpu,
    fake=_moments_fake,
    setup_context=_setup_context,
    backward=_backward,
)


def check_observations(
    x: Tensor, weights: Tensor | None, correction: int
) -> tuple[Tensor, Tensor | None]:
    """Check the arguments. Returns `x` in working precision, and each row's share of the weight."""
    check_tensors(x=x, weights=weights, optional=("weights",))
    check_real("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must be (..., observations, features), got {tuple(x.shape)}")
    if x.shape[-2] <= check_count("correction", correction, 0):
        raise ValueError(f"x must have at least {correction + 1} observations, got {x.shape[-2]}")
    x = x.to(working_dtype(x))
    if weights is None:
        return x, None

    check_real("weights", weights)
    rows = x.shape[:-1]
    if not 1 <= weights.ndim <= len(rows) or weights.shape != rows[-weights.ndim :]:
        raise ValueError(
            f"weights must have shape {tuple(rows)} or ({rows[-1]},), got {tuple(weights.shape)}"
        )
    weights = weights.to(x.dtype)
    check_values(
        ((weights >= 0) & weights.isfinite()).all(), "weights must be finite and not negative"
    )
    return x, (weights / weights.sum(-1, keepdim=True)).expand(rows)


def divisor(x: Tensor, shares: Tensor | None, correction: int) -> Tensor | int:
    """What turns a scatter matrix into a covariance."""
    if shares is None:
        return x.shape[-2] - correction
    return 1 - correction * shares.square().sum(-1)[..., None, None]


def _kernel_wins(x: Tensor) -> bool:
    return x.numel() >= 1 << 14


def mean_and_covariance(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
    """The two moments of the result of `check_observations`."""
    *batch, n, d = x.shape
    obstacle = "the weights need a gradient" if needs_gradient(shares) else None
    if runs_kernel("covariance", x, shares, wins=_kernel_wins(x), obstacle=obstacle):
        mean, scatter = _moments(
            x.reshape(-1, n, d), None if shares is None else shares.reshape(-1, n)
        )
        mean, scatter = mean.view(*batch, d), scatter.view(*batch, d, d)
    else:
        mean, scatter = _moments_reference(x, shares)
    return mean, scatter / divisor(x, shares, correction)


@public_op("(Tensor x, *, Tensor? weights=None, int correction=1) -> Tensor")
def covariance(x: Tensor, *, weights: Tensor | None = None, correction: int = 1) -> Tensor:
    """Compute the covariance matrix of the columns of each matrix in a batch.

    The result is as accurate for data far from 0 as for centred data. Half types are computed in
    float32, and autocast is ignored.

    Parameters
    ----------
    x : Tensor of shape (..., n, d)
        n observations of d features. This is the transpose of what `torch.cov` takes.
    weights : Tensor of shape (..., n) or (n,), optional
        Like `numpy.cov`'s `aweights`. A row of weight 0 is ignored, even if it holds NaN. A problem
        whose weights are all 0 gives NaN.
    correction : int
        1 for the unbiased estimate, 0 for the maximum-likelihood one.

    Returns
    -------
    Tensor of shape (..., d, d)

    Examples
    --------
    >>> covariance(torch.tensor([[1.0, 4.0], [3.0, 0.0]]))
    tensor([[ 2., -4.],
            [-4.,  8.]])
    """
    rows, shares = check_observations(x, weights, correction)
    return mean_and_covariance(rows, shares, correction)[1].to(result_dtype(x))
