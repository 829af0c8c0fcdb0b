"""`svd` and `svdvals`: the batched singular value decomposition."""

import math
from typing import Any

import torch
from torch import Tensor

from mlfast.ops.checks import check_fits, check_floating, check_tensors
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_exporting, is_transformed
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, public_op
from mlfast.ops.eigh import may_be_differentiated, with_second_chance
from mlfast.ops.eigh_derivatives import is_last_derivative, is_readily_finite
from mlfast.ops.precision import as_dtype, is_autocast, stand_in, working_dtype
from mlfast.ops.signs import leading_signs, review
from mlfast.ops.svd_derivatives import Factors, svd_gradient, thin, with_derivatives

_LONGEST_SIDE = 128  # a float32 sum keeps LAPACK's accuracy over so many terms
_MOST_ENTRIES = 64 * 64  # of a matrix or a factor: beyond, a group of lanes falls out of cache


def _near_one(a: Tensor) -> tuple[Tensor, Tensor | None]:
    """Scale the matrices for cuSOLVER, and zero those that would make torch fail the whole batch.

    Also returns a factor for the singular values, which is NaN for those. LAPACK needs neither.
    """
    if is_readily_finite(a):
        return a, None
    peak, tiny = a.abs().amax((-2, -1))[..., None], torch.finfo(a.dtype).tiny
    factor = peak.clamp(tiny, 1 / tiny).log2().floor().exp2() + 0 * peak
    return torch.where(factor[..., None] > 0, a / factor[..., None], 0), factor


def linalg_svd(a: Tensor, is_full: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.linalg.svd` of real matrices. LAPACK is quicker on tall ones than on wide ones."""
    if a.shape[-2] >= a.shape[-1]:
        return torch.linalg.svd(a, is_full)
    v, s, uh = torch.linalg.svd(a.mT, is_full)
    return uh.mT, s, v.mT


def svd_with_torch(a: Tensor, is_full: bool) -> Factors:
    """The reference, for real matrices that autograd does not follow."""
    scaled, factor = _near_one(a)
    u, s, vh = linalg_svd(scaled, is_full)
    count, signs = s.shape[-1], leading_signs(vh)
    left_signs = signs[..., :count, :]
    if u.shape[-1] > count:
        left_signs = torch.cat((left_signs, leading_signs(u.mT[..., count:, :])), -2)
    if factor is not None:
        s, signs, left_signs = s * factor, *(x + 0 * factor[..., None] for x in (signs, left_signs))
    return Factors((u.mT * left_signs).contiguous().mT, s, (vh * signs).contiguous())


def _differentiable_with_torch(a: Tensor, is_full: bool, uses_vectors: bool) -> Factors:
    is_thin = not is_full or a.shape[-2] == a.shape[-1]
    if not is_thin or is_transformed() or not is_readily_finite(a):
        return with_derivatives(a, svd_with_torch(a.detach(), is_full), uses_vectors)
    # Where the values are clear of each other and of 0, torch's own derivatives are right.
    u, s, vh = linalg_svd(a)
    signs, needs_care = review(s, vh if uses_vectors else vh[..., :1, :1], True)
    if needs_care:
        u, s, vh = with_derivatives(a, Factors(u.detach(), s.detach(), vh.detach()), uses_vectors)
    if uses_vectors:
        u, vh = (u.mT * signs).contiguous().mT, (vh * signs).contiguous()
    return Factors(u, s, vh)


def _plan_cpu(a: Tensor, is_full: bool, wants_vectors: bool, is_rough: bool) -> Plan:
    from mlfast.kernels.cpu.recording import Recording
    from mlfast.kernels.cpu.svd.solver import svd

    kernel = Recording(svd, a, is_full, wants_vectors, is_rough)
    return with_second_chance(kernel, 1, lambda a: svd_with_torch(a, is_full))


def _plan_gradient(*arguments: Tensor | None) -> Plan:
    from mlfast.kernels.cpu.recording import Recording
    from mlfast.kernels.cpu.svd import gradient

    return Recording(gradient.svd_gradient, *arguments)


def fake_factors(a: Tensor, is_full: bool, wants_vectors: bool) -> tuple[Tensor, ...]:
    """The layout of a kernel's SVD."""
    batch, m, n = a.shape
    count, kept = torch.sym_min(m, n), batch if wants_vectors else 0
    left, right = (a.new_empty(kept, side if is_full else count, side) for side in (m, n))
    return left.mT, a.new_empty(batch, count), right


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *gradients: Tensor | None) -> Tensor | None:
    if all(gradient is None for gradient in gradients):
        return None
    parts = thin(*ctx.saved_tensors, *gradients)
    if is_last_derivative(ctx):
        return _svd_gradient(*parts, "numba")
    return svd_gradient(Factors(*parts[:3]), *parts[3:])


_svd = KernelOp(
    "_svd",
    "(Tensor a, bool is_full, bool wants_vectors, bool is_rough) -> (Tensor, Tensor, Tensor)",
    cpu=_plan_cpu,
    fake=lambda a, is_full, wants_vectors, _: fake_factors(a, is_full, wants_vectors),
    setup_context=_setup_context,
    backward=_backward,
)
_svd_gradient = KernelOp(
    "_svd_gradient",
    "(Tensor u, Tensor s, Tensor vh, Tensor? d_u, Tensor? d_s, Tensor? d_vh) -> Tensor",
    cpu=_plan_gradient,
    fake=lambda u, _, vh, *__: u.new_empty(*u.shape[:2], vh.shape[2]),
)


def check_matrices(A: Tensor) -> None:
    """Require a batch of matrices."""
    check_tensors(A=A)
    if A.ndim < 2:
        raise ValueError(f"A must be matrices, (..., m, n), got {tuple(A.shape)}")


def choose_decomposition(op: str, A: Tensor, entries: int) -> str | None:
    """`choose_kernel` for an SVD whose largest result has this many entries for each matrix."""
    m, n = A.shape[-2:]
    check_fits("the decomposition", math.prod(A.shape[:-2]) * entries, A)
    if on_gpu(A):
        return choose_kernel(op, A, obstacle="it has no GPU kernel")
    if is_exporting():
        return choose_kernel(op, A, wins=False)
    is_small = max(m, n) <= _LONGEST_SIDE and entries <= _MOST_ENTRIES
    # A group of lanes costs the same however few of them are filled.
    wins = A.numel() >= m * n * (min(m, n) // 8 + max(m, n) // 48)
    obstacle = None if is_small else "the matrices are too large"
    converted = A if A.is_complex() else stand_in(A, working_dtype(A))
    return choose_kernel(op, converted, wins=wins, obstacle=obstacle)


@planned
def _decompose(A: Tensor, is_full: bool, wants_vectors: bool) -> Plan:
    """The plan returns U, S and Vh, or S alone."""
    check_matrices(A)
    if not A.is_complex():
        check_floating("A", A)
    *batch, m, n = A.shape
    working = A.dtype if A.is_complex() else working_dtype(A)
    is_converted_back = working != A.dtype and not is_autocast(A)  # as torch's under autocast
    is_differentiated = may_be_differentiated(A)
    entries = max(m, n) ** 2 if is_full else m * n
    backend = choose_decomposition("svd" if wants_vectors else "svdvals", A, entries)

    def solve(a: Tensor) -> tuple[Tensor, ...]:
        if backend:
            matrices = a if a.ndim == 3 else a.reshape(-1, m, n)
            wishes = wants_vectors or is_differentiated, wants_vectors and is_differentiated
            factors = _svd(matrices, is_full, *wishes, backend)
            factors = factors if wants_vectors else factors[1:2]
            return factors if a.ndim == 3 else tuple(x.view(*batch, *x.shape[1:]) for x in factors)
        if a.numel() == 0 or a.is_complex():
            return torch.linalg.svd(a, is_full) if wants_vectors else (torch.linalg.svdvals(a),)
        if not (wants_vectors or is_differentiated):
            scaled, factor = _near_one(a)
            return (torch.linalg.svdvals(scaled) * (1 if factor is None else factor),)
        if not is_differentiated:
            return svd_with_torch(a, is_full)
        factors = _differentiable_with_torch(a, is_full, wants_vectors)
        return factors if wants_vectors else (factors.s,)

    def plan(A: Tensor, *_: bool) -> tuple[Tensor, ...]:
        results = solve(as_dtype(A, working))
        if is_converted_back:
            results = tuple(x.to(A.dtype) for x in results)
            if wants_vectors and is_differentiated and A.numel():  # the rounding smoothed them
                results = Factors(*results).roughened()
        return tuple(results)

    return plan


@public_op("(Tensor A, bool full_matrices=True) -> (Tensor, Tensor, Tensor)")
def svd(A: Tensor, full_matrices: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the singular value decomposition `U diag(S) Vh` of each matrix in a batch.

    As `torch.linalg.svd`, but the largest entry of each row of `Vh` is positive, a matrix with NaN
    or Inf gives NaN for itself alone, and half types are computed in float32. Derivatives are as
    `eigh`'s where a singular value repeats. For `U Vh`, use `polar`.

    Parameters
    ----------
    A : Tensor of shape (..., m, n)
    full_matrices : bool
        Whether `U` and `Vh` are square. If not, they have k = min(m, n) columns and rows.

    Returns
    -------
    U : Tensor of shape (..., m, m) or (..., m, k)
    S : Tensor of shape (..., k), descending
    Vh : Tensor of shape (..., n, n) or (..., k, n)

    Examples
    --------
    >>> svd(torch.tensor([[0.0, -2.0], [3.0, 0.0]])).S
    tensor([3., 2.])
    """
    if not isinstance(full_matrices, bool):
        raise TypeError(f"full_matrices must be a bool, got {full_matrices!r}")
    return torch.return_types.linalg_svd(_decompose(A, full_matrices, True))  # type: ignore[attr-defined]


@public_op("(Tensor A) -> Tensor")
def svdvals(A: Tensor) -> Tensor:
    """The singular values of `svd`, at a fraction of its cost where they need no gradient."""
    return _decompose(A, False, False)[0]
