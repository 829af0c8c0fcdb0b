"""`eigh`: the batched symmetric eigensolver."""

import cmath
import inspect
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.eigh_sign import TIE_IN_EPS
from mlfast.kernels.gpu import eigh as gpu_kernels
from mlfast.ops import cusolver
from mlfast.ops.backends import is_exporting, is_transformed, on_gpu, runs_kernel
from mlfast.ops.checks import check_fits, check_floating, check_tensors, is_readable
from mlfast.ops.precision import as_dtype, full_precision, is_autocast, working_dtype
from mlfast.ops.registry import Function, kernel_op, needs_gradient, public_op

_REPEATED_IN_EPS = 8  # eigenvalues this close, relative to the largest, are the same one
_TOO_CLOSE_IN_EPS = 1000  # for a second derivative, whose error is eps / gap
_FEWEST_UNSIGNED_ENTRIES = 1025  # below, LAPACK is done before a kernel has started


def is_cheap_to_read(tensor: Tensor) -> bool:
    """Whether a shortcut may depend on this tensor's values: a GPU would have to be waited for."""
    return tensor.is_cpu and is_readable(tensor)


def leading_signs(rows: Tensor) -> Tensor:
    """The sign, shaped (..., 1), that makes the largest entry of each row positive."""
    rows = rows.detach()
    highest, lowest = rows.amax(-1, keepdim=True), rows.amin(-1, keepdim=True)
    tied = highest.maximum(-lowest) * (1 - TIE_IN_EPS * torch.finfo(rows.dtype).eps)
    leader = highest + lowest
    if not is_cheap_to_read(rows) or (highest.minimum(-lowest) >= tied).any():  # the search is slow
        leader = rows.gather(-1, (rows.abs() >= tied).max(-1, keepdim=True).indices)
    return torch.ones_like(leader).copysign(leader)


def _finite_triangles(a: Tensor) -> tuple[Tensor, Tensor | None]:
    """Zero the matrices that are not finite, because one would make torch fail the whole batch.

    Also returns a factor for the results, shaped like the eigenvalues: NaN for those, else 1. It is
    None if all are known to be finite.
    """
    if is_cheap_to_read(a) and cmath.isfinite(a.sum().item()):
        return a, None
    lower = a.tril()
    factor = 1 + 0 * lower.abs().amax((-2, -1))[..., None]
    return torch.where(factor[..., None] == 1, lower, 0), factor


def _linalg(a: Tensor) -> ModuleType:
    """torch's solvers, as they must be called for these matrices."""
    return cusolver if a.is_cuda and a.numel() != 0 else torch.linalg


def _unsigned_with_torch(a: Tensor) -> tuple[Tensor, Tensor]:
    lower, factor = _finite_triangles(a)
    try:
        values, vectors = _linalg(a).eigh(lower)
    except torch.linalg.LinAlgError:  # in float32, LAPACK can fail to converge on low ranks
        values, vectors = (part.to(a.dtype) for part in _linalg(a).eigh(lower.double()))
    if factor is None:
        return values, vectors
    return values * factor, vectors.mul_(factor[..., None])


def _solve_with_torch(a: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = _unsigned_with_torch(a)
    # Forward mode refuses a function whose result is a view.
    return values, vectors.mul_(leading_signs(vectors.mT).mT).detach()


def _rounding(values: Tensor, in_eps: int) -> Tensor:
    return in_eps * torch.finfo(values.dtype).eps * values.abs().amax(-1, keepdim=True)


def _differences(values: Tensor) -> Tensor:
    """values[j] - values[i]."""
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def _gaps(values: Tensor, ties_in_eps: int) -> tuple[Tensor, Tensor]:
    """`_differences`, and whether each is within rounding of 0."""
    gaps = _differences(values)
    return gaps, gaps.abs() <= _rounding(values, ties_in_eps)[..., None]


def _divide(numerators: Tensor, gaps: Tensor, is_left_out: Tensor) -> Tensor:
    return torch.where(is_left_out, 0, numerators) / torch.where(is_left_out, 1, gaps)


def without_second_derivative_at_ties(gradient: Tensor, values: Tensor) -> Tensor:
    """`gradient`, but with a NaN derivative where eigenvalues are too close for a right one."""
    is_tied = _gaps(values, _TOO_CLOSE_IN_EPS)[1].sum((-2, -1)) > values.shape[-1]
    zero = (values - values.detach()).sum(-1).abs()
    no_slope = torch.where(is_tied, (zero + ~is_tied).sqrt(), 0)  # √ has none at 0
    return gradient + no_slope[..., None, None]


def differentiable(plain: Any, with_jvp: Any) -> Any:
    """Choose between two autograd functions: torch.compile cannot trace one that has `jvp`."""
    if torch.compiler.is_compiling():
        return plain
    transforms = [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]
    if "Jvp" in [name for name in transforms if name in ("Grad", "Jvp")][1:]:  # torch would give 0
        raise NotImplementedError(
            "a forward-mode derivative of eigh cannot be differentiated: use jacfwd(jacrev(f))"
        )
    return with_jvp


def with_stored_signature(forward: Function) -> Function:
    """`autograd.Function.apply` asks for the signature in every call, which is slow to derive."""
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    return forward


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output)
    ctx.set_materialize_grads(False)


def _rotations(turn: Tensor, values: Tensor) -> Tensor:
    """The skew part of `turn` over the gaps between eigenvalues, with 0 on the diagonal."""
    skew = (turn - turn.mT).mul_(0.5)
    if is_cheap_to_read(values) and (values.diff() > _rounding(values, _REPEATED_IN_EPS)).all():
        gaps = _differences(values)
        gaps.diagonal(0, -2, -1).fill_(1)
        return skew / gaps
    # Vectors of a repeated eigenvalue can turn freely among themselves. A function that has a
    # gradient there does not change when they do: those terms are 0, not torch's 0 / 0.
    gaps, is_tied = _gaps(values, _REPEATED_IN_EPS)
    noise = _REPEATED_IN_EPS * torch.finfo(turn.dtype).eps * turn.abs().sum(-2, keepdim=True)
    return _divide(skew, gaps, is_tied & (skew.abs() <= noise + noise.mT))


def _backward(ctx: Any, d_values: Tensor | None, d_vectors: Tensor | None) -> Tensor | None:
    if d_values is None and d_vectors is None:
        return None
    values, vectors = ctx.saved_tensors
    with full_precision(values):
        if d_vectors is None:
            gradient = vectors * d_values[..., None, :] @ vectors.mT  # type: ignore[index]
        else:
            inner = _rotations(vectors.mT @ d_vectors, values)
            inner = inner if d_values is None else inner + torch.diag_embed(d_values)
            gradient = vectors @ inner @ vectors.mT
    return (
        without_second_derivative_at_ties(gradient, values) if torch.is_grad_enabled() else gradient
    )


class _Reference(torch.autograd.Function):
    """torch's solver with our derivative."""

    generate_vmap_rule = True
    forward = staticmethod(with_stored_signature(_solve_with_torch))
    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_backward)


class _ReferenceWithJvp(_Reference):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        _setup_context(ctx, inputs, output)
        ctx.save_for_forward(*output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = ctx.saved_tensors
        with full_precision(values):
            change = vectors.mT @ tangents[0] @ vectors
            return change.diagonal(0, -2, -1).clone(), vectors @ _divide(
                change, *_gaps(values, _REPEATED_IN_EPS)
            )


def _solve_cpu(a: Tensor, wants_vectors: bool) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.eigh.solver import eigh

    values, rows = eigh(a, wants_vectors)
    # A finite matrix that did not converge gets a second chance.
    if math.isnan(values.sum().item()):
        unsolved = values[:, 0].isnan()
        retried_values, vectors = (
            part.to(a.dtype) for part in _solve_with_torch(a[unsolved].double())
        )
        values[unsolved], rows[unsolved] = retried_values, vectors.mT[..., : rows.shape[2]]
    return values, rows.mT.detach()


def _solve_gpu(a: Tensor, wants_vectors: bool) -> tuple[Tensor, Tensor]:
    values, rows = gpu_kernels.eigh(a, wants_vectors)  # no second chance, which would need a wait
    return values, rows.mT.detach()


def _eigh_fake(a: Tensor) -> tuple[Tensor, Tensor]:
    n = a.shape[-1]
    return a.new_empty(a.shape[:-1]), a.new_empty_strided(a.shape, (n * n, 1, n))


_eigh = kernel_op(
    "_eigh",
    "(Tensor a) -> (Tensor, Tensor)",
    cpu=lambda a: _solve_cpu(a, wants_vectors=True),
    gpu=lambda a: _solve_gpu(a, wants_vectors=True),
    fake=_eigh_fake,
    setup_context=_setup_context,
    backward=_backward,
)
_eigvalsh = kernel_op(
    "_eigvalsh",
    "(Tensor a) -> Tensor",
    cpu=lambda a: _solve_cpu(a, wants_vectors=False)[0],
    gpu=lambda a: _solve_gpu(a, wants_vectors=False)[0],
    fake=lambda a: a.new_empty(a.shape[:-1]),
)


def _runs_kernel(op: str, a: Tensor, fewest_entries: int = 0) -> bool:
    n = a.shape[-1]
    if on_gpu(a):
        obstacle = "the matrices are too large" if n > gpu_kernels.LARGEST_MATRIX else None
        return runs_kernel(op, a, obstacle=obstacle, gpu="cuda")
    # A group of lanes costs the same however few of them are filled.
    fills_lanes = not is_exporting() and n <= 256 and a.numel() >= n * n * (n // 12)
    return runs_kernel(op, a, wins=fills_lanes and a.numel() >= fewest_entries, gpu="cuda")


def _solve_with_kernel(a: Tensor) -> tuple[Tensor, Tensor]:
    if a.ndim == 3:
        return _eigh(a)
    values, vectors = _eigh(a.reshape(-1, *a.shape[-2:]))
    return values.view(a.shape[:-1]), vectors.mT.view(a.shape).mT


def unsigned_eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """`eigh` with any signs, for checked real matrices that autograd does not follow."""
    if _runs_kernel("eigh", a, _FEWEST_UNSIGNED_ENTRIES):
        return _solve_with_kernel(a)
    return _unsigned_with_torch(a)


def may_be_differentiated(tensor: Tensor) -> bool:
    """If not, no autograd function is needed, and one costs more than solving a small matrix."""
    return needs_gradient(tensor) or is_transformed()


def check_square(A: Tensor) -> None:
    """Require a batch of square matrices."""
    check_tensors(A=A)
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ValueError(f"A must be square matrices, (..., n, n), got {tuple(A.shape)}")
    check_fits("the eigenproblem", A.numel(), A)


def _lower(A: Tensor, UPLO: str) -> Tensor:
    """Check the arguments. Returns matrices in working precision whose lower triangles count."""
    check_square(A)
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    lower = A if UPLO in "Ll" else A.mH
    if A.is_complex():
        return lower
    check_floating("A", A)
    return as_dtype(lower, working_dtype(A))


def _as_result(result: Tensor, A: Tensor) -> Tensor:
    if result.dtype == A.dtype or A.is_complex() or is_autocast(A):  # as torch's under autocast
        return result
    return result.to(A.dtype)


@public_op('(Tensor A, str UPLO="L") -> (Tensor, Tensor)')
def eigh(A: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    """Compute the eigenvalues and eigenvectors of each symmetric matrix in a batch.

    As `torch.linalg.eigh`, but the largest entry of each vector is positive, a matrix with NaN or
    Inf gives NaN for itself alone, and half types are computed in float32. At a repeated eigenvalue
    the gradient leaves out rotations within its eigenspace, where torch's is NaN. That is right for
    functions of whole eigenspaces, but not for `V f(values) Vᵀ`: use `sqrtm` and its kind for that.

    Parameters
    ----------
    A : Tensor of shape (..., n, n)
    UPLO : {"L", "U"}
        The triangle that is read.

    Returns
    -------
    eigenvalues : Tensor of shape (..., n), ascending
    eigenvectors : Tensor of shape (..., n, n), in columns

    Examples
    --------
    >>> eigh(torch.tensor([[2.5, 1.0], [1.0, 2.5]])).eigenvalues
    tensor([1.5000, 3.5000])
    """
    a = _lower(A, UPLO)
    if _runs_kernel("eigh", a):
        values, vectors = _solve_with_kernel(a)
    elif a.numel() == 0 or a.is_complex():
        values, vectors = _linalg(a).eigh(a)
    elif may_be_differentiated(a):
        values, vectors = differentiable(_Reference, _ReferenceWithJvp).apply(a)
    else:
        values, vectors = _solve_with_torch(a)
    return torch.return_types.linalg_eigh((_as_result(values, A), _as_result(vectors, A)))  # type: ignore[attr-defined]


@public_op('(Tensor A, str UPLO="L") -> Tensor')
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`, at a fraction of its cost where they need no gradient."""
    a = _lower(A, UPLO)
    if may_be_differentiated(a) or a.numel() == 0:
        return eigh(A, UPLO)[0]
    if _runs_kernel("eigvalsh", a):
        return _as_result(_eigvalsh(a.reshape(-1, *a.shape[-2:])).view(a.shape[:-1]), A)
    lower, factor = _finite_triangles(a)
    values = _linalg(a).eigvalsh(lower)
    return _as_result(values if factor is None else values * factor, A)


@public_op('(Tensor A, str UPLO="L") -> (Tensor, Tensor, Tensor)')
def eigh_ex(A: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor, Tensor]:
    """`eigh`, and an int32 status for each matrix: 0 if it was solved, 1 if it got NaN."""
    values, vectors = eigh(A, UPLO)
    return values, vectors, values.isnan().any(-1).int()
