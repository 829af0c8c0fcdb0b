"""`pca` of small problems on the CPU: one kernel forward, and one backward."""

from typing import Any

import torch
from torch import Tensor

from mlfast.ops.covariance import Observations
from mlfast.ops.dispatch.plans import Plan
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient
from mlfast.ops.eigh_derivatives import is_last_derivative
from mlfast.ops.pca_svd import by_svd
from mlfast.ops.resolution import ACCURACY, ERROR_IN_EPS, hopeless_share

_ERROR = ERROR_IN_EPS * torch.finfo(torch.float64).eps / ACCURACY


def fits_lanes(x: Tensor) -> bool:
    """Whether a problem to a lane is the faster way. In a small batch, it saves many calls."""
    n, d = x.shape[-2:]
    return (d <= 12 and n * d <= 1536) or (d <= 24 and n * d <= 4096 and x.numel() <= 32 * n * d)


def _plan_forward(x: Tensor, shares: Tensor | None, k: int, keeps_pairs: bool) -> Plan:
    from mlfast.kernels.cpu.eigh.components import components
    from mlfast.kernels.cpu.recording import Recording

    return Recording(components, x, shares, k, keeps_pairs, _ERROR, hopeless_share(x.dtype))


def _plan_gradient(*arguments: Tensor | None) -> Plan:
    from mlfast.kernels.cpu.eigh.components import components_gradient
    from mlfast.kernels.cpu.recording import Recording

    return Recording(components_gradient, *arguments)


def _fake(x: Tensor, shares: Tensor | None, k: int, keeps_pairs: bool) -> tuple[Tensor, ...]:
    batch, _, d = x.shape
    results = (x.new_empty((batch, *shape)) for shape in ((k, d), (k,), (d,), ()))
    kept = batch if keeps_pairs else 0
    return *results, *(x.new_empty(kept, rows, d, dtype=torch.float64) for rows in (1, d))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[4:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)
    ctx.k = inputs[2]


def _backward(ctx: Any, *gradients: Tensor | None) -> Tensor | None:
    x, shares, *pairs = ctx.saved_tensors
    given = {index: change for index, change in enumerate(gradients[:3]) if change is not None}
    if not given:
        return None
    if is_last_derivative(ctx):
        return _gradient(x, shares, *pairs, *gradients[:3], "numba")
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        results = by_svd(Observations(x, shares, 1).double(), ctx.k)
        used = [results[index].to(x.dtype) for index in given]
    return torch.autograd.grad(used, x, list(given.values()), create_graph=keeps_graph)[0]


_forward = KernelOp(
    "_pca_in_lanes",
    "(Tensor x, Tensor? shares, int k, bool keeps_pairs)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    cpu=_plan_forward,
    fake=_fake,
    setup_context=_setup_context,
    backward=_backward,
)
_gradient = KernelOp(
    "_pca_gradient",
    "(Tensor x, Tensor? shares, Tensor values, Tensor bases, Tensor? d_components,"
    " Tensor? d_variances, Tensor? d_mean) -> Tensor",
    cpu=_plan_gradient,
    fake=lambda x, *_: x.new_empty(x.shape),
)


def in_lanes(x: Tensor, shares: Tensor | None, k: int) -> tuple[Tensor, ...]:
    """`pca` of (batch, n, d), and a 1 for each problem that an SVD has to solve again."""
    return _forward(x, shares, k, needs_gradient(x), "numba")[:4]
