"""`covariance`, and the moments that `pca` shares with it."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.ops.checks import check_count, check_fits, check_real, check_tensors, check_values
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_exporting
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient, public_op, unplanned
from mlfast.ops.eigh_derivatives import is_last_derivative
from mlfast.ops.precision import as_dtype, full_precision, result_dtype, stand_in, working_dtype

# A float32 matrix product loses digits over many rows, so the reference takes them in pieces.
_LONGEST_SUM, _PIECES = 1 << 14, 16
_WIDEST_FUSED_GRADIENT = 512  # columns, whose d x d gradient stays in L2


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


def _plan_kernel(kernel: Callable[..., Any], x: Tensor, shares: Tensor | None, *rest: Any) -> Plan:
    """Plan `kernel(data, ...)`, as a function of x, the shares, the correction and the rest."""
    from mlfast.kernels.cpu.covariance.problems import Data
    from mlfast.kernels.cpu.recording import Recording

    def weighted(x: Tensor, shares: Tensor, correction: int, *rest: Any) -> Any:
        data = Observations(x, shares, correction)
        return kernel(Data(x, shares, data.origin(), data.divisors()), *rest)

    def unweighted(x: Tensor, _: None, correction: int, *rest: Any) -> Any:
        divisor = torch.full((), x.shape[1] - correction, dtype=x.dtype, device="cpu")
        return kernel(Data(x, x[:0, :, 0], x[:, 0], divisor.expand(len(x))), *rest)

    return weighted if shares is not None else Recording(unweighted, x, shares, *rest)


def _pixel_moments(x: Tensor, _: None, correction: int) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.covariance.pixels import pixel_sums

    (sums, products), n = pixel_sums(x), x.shape[1]
    products.baddbmm_(sums[:, :, None], sums[:, None, :], beta=n, alpha=-1)
    return sums / n, products.div_(n * (n - correction))


def _plan_moments_cpu(x: Tensor, shares: Tensor | None, correction: int) -> Plan:
    from mlfast.kernels.cpu.covariance.floats import moments

    return (
        _pixel_moments if x.dtype == torch.uint8 else _plan_kernel(moments, x, shares, correction)
    )


def _plan_gradient(*arguments: Any) -> Plan:
    from mlfast.kernels.cpu.covariance.gradient import moments_gradient

    return _plan_kernel(moments_gradient, *arguments)


def _moments_gpu(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.gpu.covariance import moments

    data = Observations(x, shares, correction)
    return moments(x, shares, data.origin(), data.divisors())


def _moments_fake(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
    (batch, _, d), dtype = x.shape, torch.float64 if x.dtype == torch.uint8 else x.dtype
    return x.new_empty(batch, d, dtype=dtype), x.new_empty(batch, d, d, dtype=dtype)


_moments_gradient = KernelOp(
    "_moments_gradient",
    "(Tensor x, Tensor? shares, int correction, Tensor offset, Tensor? d_offset, Tensor d_matrix)"
    " -> Tensor",
    cpu=_plan_gradient,
    fake=lambda x, *_: x.new_empty(x.shape),
)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor | None, int], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2], output[0])
    ctx.correction = inputs[2]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_offset: Tensor | None, d_matrix: Tensor | None) -> Tensor:
    x, shares, offset = ctx.saved_tensors
    batch, n, d = x.shape
    d_matrix = x.new_zeros(batch, d, d) if d_matrix is None else d_matrix
    if is_last_derivative(ctx) and d <= _WIDEST_FUSED_GRADIENT:
        return _moments_gradient(x, shares, ctx.correction, offset, d_offset, d_matrix, "numba")
    data = Observations(x, shares, ctx.correction)
    with full_precision(x):
        d_x = data.centred()[1] @ ((d_matrix + d_matrix.mT) / data.divisors()[:, None, None])
    if d_offset is not None:
        d_x = d_x + d_offset[:, None] / (n if shares is None else 1)
    return d_x if shares is None else d_x * shares[..., None]


_moments = KernelOp(
    "_moments",
    "(Tensor x, Tensor? shares, int correction) -> (Tensor, Tensor)",
    cpu=_plan_moments_cpu,
    gpu=unplanned(_moments_gpu),
    fake=_moments_fake,
    setup_context=_setup_context,
    backward=_backward,
)


def check_observations(x: Tensor, weights: Tensor | None, correction: int) -> None:
    """Check the arguments of `covariance`, but for their values."""
    check_tensors(x=x, weights=weights, optional=("weights",))
    check_real("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must be (..., observations, features), got {tuple(x.shape)}")
    if x.shape[-2] <= check_count("correction", correction, 0):
        raise ValueError(f"x must have at least {correction + 1} observations, got {x.shape[-2]}")
    if weights is None:
        return
    check_real("weights", weights)
    rows = x.shape[:-1]
    if not 1 <= weights.ndim <= len(rows) or weights.shape != rows[-weights.ndim :]:
        raise ValueError(
            f"weights must have shape {tuple(rows)} or ({rows[-1]},), got {tuple(weights.shape)}"
        )


def observations(x: Tensor, weights: Tensor | None, correction: int) -> Observations:
    """Convert arguments that have passed `check_observations`, and check the weights' values."""
    if weights is None:
        x = x if x.dtype == torch.uint8 else as_dtype(x, working_dtype(x))
        return Observations(x, None, correction)
    weights = weights.to(working_dtype(x))
    check_values(
        ((weights >= 0) & weights.isfinite()).all(), "weights must be finite and not negative"
    )
    shares = (weights / weights.sum(-1, keepdim=True)).expand(x.shape[:-1])
    return Observations(x.to(weights.dtype), shares, correction)


def as_one_batch(x: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With one batch axis, as the kernels take them."""
    if x.ndim == 3:
        return x, shares
    n, d = x.shape[-2:]
    return x.reshape(-1, n, d), None if shares is None else shares.reshape(-1, n)


def _kernel_wins(x: Tensor) -> bool:
    if on_gpu(x):  # one pass over the data, against the reference's four
        return True
    n, d = x.shape[-2:]
    return not is_exporting() and (8 * n >= d or d <= 64)


def _plan_moments(x: Tensor, weights: Tensor | None, _: int) -> Plan:
    """The plan takes `Observations`' fields. The planner also takes them before conversion."""
    *batch, n, d = x.shape
    check_fits("the covariance", x.numel() // n * d, x)
    is_exact = x.dtype == torch.uint8 and weights is None
    backend = choose_kernel(
        "covariance",
        x if is_exact else stand_in(x, working_dtype(x)),
        wins=_kernel_wins(x),
        obstacle="the weights need a gradient" if needs_gradient(weights) else None,
        dtypes=(torch.float32, torch.float64, torch.uint8),
        gpu="triton",
        gpu_dtypes=(torch.float32,),
    )

    def by_reference(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
        return _reference(Observations(x.double() if is_exact else x, shares, correction))

    def by_kernel(x: Tensor, shares: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
        offset, matrix = _moments(*as_one_batch(x, shares), correction, backend)
        return (
            (offset, matrix) if x.ndim == 3 else (offset.view(*batch, d), matrix.view(*batch, d, d))
        )

    return by_kernel if backend else by_reference


_planned_moments = planned(_plan_moments)


def moments(data: Observations) -> tuple[Tensor, Tensor]:
    """Return the mean minus `data.origin()`, and the covariance. For uint8 they are float64."""
    return _planned_moments(*data)


def _oracle_shrinkage(data: Observations, matrix: Tensor, average: Tensor) -> Tensor:
    """The estimate of Chen, Wiesel, Eldar and Hero (2010), without its 2 / d as in scikit-learn."""
    n, d = data.x.shape[-2:]
    count = n if data.shares is None else 1 / data.shares.square().sum(-1)[..., None, None]
    squares = (matrix / torch.where(average == 0, 1, average)).square().mean((-2, -1), keepdim=True)
    return (squares + 1) / ((count + 1) * (squares - 1 / d)).maximum(squares + 1)


def _shrunk(data: Observations, matrix: Tensor, shrinkage: float | str) -> Tensor:
    average = matrix.diagonal(0, -2, -1).mean(-1)[..., None, None]
    share = _oracle_shrinkage(data, matrix, average) if isinstance(shrinkage, str) else shrinkage
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.addcmul((1 - share) * matrix, share * average, identity)


@planned
def _covariance(x: Tensor, weights: Tensor | None, correction: int, shrinkage: Any) -> Plan:
    check_observations(x, weights, correction)
    is_share = isinstance(shrinkage, (numbers.Real, torch.SymFloat)) and 0 <= shrinkage <= 1  # type: ignore[operator]
    if not (shrinkage is None or is_share or (isinstance(shrinkage, str) and shrinkage == "oas")):
        error = ValueError if isinstance(shrinkage, (str, numbers.Real)) else TypeError
        raise error(f"shrinkage must be None, 'oas' or a number from 0 to 1, got {shrinkage!r}")
    measure, dtype = _plan_moments(x, weights, correction), result_dtype(x)
    dropped = check_count("correction", correction, 0)

    def plan(x: Tensor, weights: Tensor | None, *_: Any) -> Tensor:
        data = observations(x, weights, dropped)
        matrix = measure(*data)[1]
        return as_dtype(matrix if shrinkage is None else _shrunk(data, matrix, shrinkage), dtype)

    return plan


@public_op("(Tensor x, *, Tensor? weights=None, int correction=1, Any? shrinkage=None) -> Tensor")
def covariance(
    x: Tensor,
    *,
    weights: Tensor | None = None,
    correction: int = 1,
    shrinkage: float | str | None = None,
) -> Tensor:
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
    shrinkage : float or "oas", optional
        Move this share of the way to the identity times the mean variance, which makes the
        covariance of too few rows invertible. "oas" estimates the best share for each problem.

    Returns
    -------
    Tensor of shape (..., d, d)

    Examples
    --------
    >>> covariance(torch.tensor([[1.0, 4.0], [3.0, 0.0]]))
    tensor([[ 2., -4.],
            [-4.,  8.]])
    """
    return _covariance(x, weights, correction, shrinkage)
