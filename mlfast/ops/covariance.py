"""`covariance`, and the moments that `pca` shares with it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.ops.checks import check_count, check_fits, check_real, check_tensors, check_values
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_exporting
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient, public_op, unplanned
from mlfast.ops.precision import as_dtype, full_precision, result_dtype, working_dtype

# A float32 matrix product loses digits over many rows, so the reference takes them in pieces.
_LONGEST_SUM, _PIECES = 1 << 14, 16


class Observations(NamedTuple):
    """Checked arguments."""

    x: Tensor  # (..., n, d) in working precision, or uint8 if there are no weights
    shares: Tensor | None  # (..., n): weights that sum to 1 in each problem
    correction: int

    def origin(self) -> Tensor:
        """A row that counts. Subtracting it first loses no digits and makes a constant column 0."""
        x = self.x.detach()
        if self.shares is None:
            return x.select(-2, 0)
        return x.take_along_dim(self.shares.argmax(-1)[..., None, None], dim=-2)[..., 0, :]

    def divisors(self) -> Tensor:
        """What turns each problem's scatter matrix into its covariance."""
        if self.shares is None:
            return self.x.new_full((), self.x.shape[-2] - self.correction).expand(self.x.shape[:-2])
        # 1 - Σ s², as twice the sum over pairs, which does not cancel if one share is nearly 1.
        unshared = 2 * (self.shares[..., 1:] * self.shares[..., :-1].cumsum(-1)).sum(-1)
        return (1 - self.correction) + self.correction * unshared

    def centred(self) -> tuple[Tensor, Tensor]:
        """Return the mean minus the origin, and the rows minus the mean."""
        rows = self.x - self.origin().unsqueeze(-2)
        if self.shares is None:
            offset = rows.mean(-2)
            return offset, rows.sub_(offset.unsqueeze(-2))
        rows = torch.where((self.shares[..., None] != 0) | rows.isfinite(), rows, 0)
        offset = (rows * self.shares[..., None]).sum(-2)
        return offset, rows - offset[..., None, :]

    def weighted_rows(self) -> tuple[Tensor, Tensor]:
        """Return the mean, and the centred rows times the roots of their shares."""
        (offset, rows), shares = self.centred(), self.shares
        if shares is not None:
            # The inner `where` keeps the root's infinite slope at 0 out of the gradient.
            roots = torch.where(shares != 0, torch.where(shares != 0, shares, 1).sqrt(), 0)
            rows = rows * roots[..., None]
        return self.origin() + offset, rows

    def double(self) -> "Observations":
        """The same in float64."""
        if self.shares is None or self.shares.dtype == torch.float64:
            return Observations(self.x.double(), self.shares, self.correction)
        shares = self.shares.double()
        return Observations(self.x.double(), shares / shares.sum(-1, keepdim=True), self.correction)


def _scatter(left: Tensor, right: Tensor) -> Tensor:
    with full_precision(right):
        if right.shape[-2] <= _LONGEST_SUM:
            return left.mT @ right
        pairs = zip(left.tensor_split(_PIECES, -2), right.tensor_split(_PIECES, -2), strict=True)
        return functools.reduce(torch.add, [a.mT @ b for a, b in pairs])


def _reference(data: Observations) -> tuple[Tensor, Tensor]:
    offset, centred = data.centred()
    if data.shares is None:
        return offset, _scatter(centred, centred) / (centred.shape[-2] - data.correction)
    scatter = _scatter(centred * data.shares[..., None], centred)
    return offset, (scatter + scatter.mT) / 2 / data.divisors()[..., None, None]


def _moments_cpu(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.covariance.floats import moments
    from mlfast.kernels.cpu.covariance.pixels import pixel_sums

    if x.dtype == torch.uint8:
        (sums, products), n = pixel_sums(x), x.shape[1]
        scatter = products.sub_((sums[:, :, None] * sums[:, None, :]).div_(n))
        return sums / n, scatter.div_(n - correction)
    data = Observations(x, shares, correction)
    return moments(x, shares, data.origin(), data.divisors())


def _moments_gpu(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.gpu.covariance import moments

    data = Observations(x, shares, correction)
    return moments(x, shares, data.origin(), data.divisors())


def _moments_fake(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
    (batch, _, d), dtype = x.shape, torch.float64 if x.dtype == torch.uint8 else x.dtype
    return x.new_empty(batch, d, dtype=dtype), x.new_empty(batch, d, d, dtype=dtype)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor | None, int], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.correction = inputs[2]


def _backward(ctx: Any, d_offset: Tensor, d_matrix: Tensor) -> tuple[Tensor, None, None]:
    x, shares = ctx.saved_tensors
    data = Observations(x, shares, ctx.correction)
    from_mean = d_offset[:, None] / x.shape[1] if shares is None else d_offset[:, None]
    with full_precision(x):
        d_scatter = (d_matrix + d_matrix.mT) / data.divisors()[:, None, None]
        d_x = torch.baddbmm(from_mean, data.centred()[1], d_scatter)
    return d_x if shares is None else d_x * shares[..., None], None, None


_moments = KernelOp(
    "_moments",
    "(Tensor x, Tensor? shares, int correction) -> (Tensor, Tensor)",
    cpu=unplanned(_moments_cpu),
    gpu=unplanned(_moments_gpu),
    fake=_moments_fake,
    setup_context=_setup_context,
    backward=_backward,
)


def check_observations(x: Tensor, weights: Tensor | None, correction: int) -> Observations:
    """Check the arguments of `covariance`."""
    check_tensors(x=x, weights=weights, optional=("weights",))
    check_real("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must be (..., observations, features), got {tuple(x.shape)}")
    correction = check_count("correction", correction, 0)
    if x.shape[-2] <= correction:
        raise ValueError(f"x must have at least {correction + 1} observations, got {x.shape[-2]}")
    if weights is None:
        return Observations(
            x if x.dtype == torch.uint8 else as_dtype(x, working_dtype(x)), None, correction
        )

    check_real("weights", weights)
    rows = x.shape[:-1]
    if not 1 <= weights.ndim <= len(rows) or weights.shape != rows[-weights.ndim :]:
        raise ValueError(
            f"weights must have shape {tuple(rows)} or ({rows[-1]},), got {tuple(weights.shape)}"
        )
    weights = weights.to(working_dtype(x))
    check_values(
        ((weights >= 0) & weights.isfinite()).all(), "weights must be finite and not negative"
    )
    shares = (weights / weights.sum(-1, keepdim=True)).expand(rows)
    return Observations(x.to(weights.dtype), shares, correction)


def _kernel_wins(x: Tensor) -> bool:
    if on_gpu(x):  # one pass over the data, against the reference's four
        return True
    n, d = x.shape[-2:]
    return not is_exporting() and x.numel() * (d + 64) >= 1 << 23 and 8 * n >= d


def moments(data: Observations) -> tuple[Tensor, Tensor]:
    """Return the mean minus `data.origin()`, and the covariance. For uint8 they are float64."""
    x, shares, correction = data
    *batch, n, d = x.shape
    check_fits("the covariance", x.numel() // n * d, x)
    obstacle = "the weights need a gradient" if needs_gradient(shares) else None
    backend = choose_kernel(
        "covariance",
        x,
        shares,
        wins=_kernel_wins(x),
        obstacle=obstacle,
        dtypes=(torch.float32, torch.float64, torch.uint8),
        gpu="triton",
        gpu_dtypes=(torch.float32,),
    )
    if backend is None:
        return _reference(data._replace(x=x.double()) if x.dtype == torch.uint8 else data)
    offset, matrix = _moments(
        x.reshape(-1, n, d), None if shares is None else shares.reshape(-1, n), correction, backend
    )
    return offset.view(*batch, d), matrix.view(*batch, d, d)


@public_op("(Tensor x, *, Tensor? weights=None, int correction=1) -> Tensor")
def covariance(x: Tensor, *, weights: Tensor | None = None, correction: int = 1) -> Tensor:
    """Compute the covariance matrix of the columns of each matrix in a batch.

    The result is as accurate for data far from 0 as for centred data. Half types are computed in
    float32, uint8 without weights exactly, and autocast is ignored.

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
    return as_dtype(moments(check_observations(x, weights, correction))[1], result_dtype(x))
