"""`eigh`: the batched symmetric eigensolver."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.gpu import eigh as gpu_kernels
from mlfast.ops import cusolver, eigh_derivatives
from mlfast.ops.checks import check_fits, check_floating, check_tensors
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_exporting, is_transformed
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient, public_op, unplanned
from mlfast.ops.eigh_derivatives import (
    is_last_derivative,
    is_readily_finite,
    roughened,
    with_derivatives,
)
from mlfast.ops.precision import as_dtype, is_autocast, stand_in, working_dtype
from mlfast.ops.signs import leading_signs, review

LARGEST_FUSED = 64  # beyond, products across lanes fall out of cache, and torch's are faster
_LARGEST_FUSED_ALONE = 32  # if the other lanes are empty
_LARGEST_BISECTED = 256


def _finite_triangles(a: Tensor) -> tuple[Tensor, Tensor | None]:
    """Zero the matrices that are not finite, because one would make torch fail the whole batch.

    Also returns a factor for the results, shaped like the eigenvalues: NaN for those, else 1. It is
    None if all are known to be finite.
    """
    if is_readily_finite(a):
        return a, None
    lower = a.tril()
    factor = 1 + 0 * lower.abs().amax((-2, -1))[..., None]
    return torch.where(factor[..., None] == 1, lower, 0), factor


def _linalg(a: Tensor) -> ModuleType:
    """torch's solvers, as they must be called for these matrices."""
    return cusolver if a.is_cuda and a.numel() != 0 else torch.linalg


def _eigh_of_finite(a: Tensor) -> tuple[Tensor, Tensor]:
    try:
        return _linalg(a).eigh(a)
    except torch.linalg.LinAlgError:  # in float32, LAPACK can fail to converge on low ranks
        values, vectors = _linalg(a).eigh(a.double())
        return values.to(a.dtype), vectors.to(a.dtype)


def _unsigned_with_torch(a: Tensor) -> tuple[Tensor, Tensor]:
    lower, factor = _finite_triangles(a)
    values, vectors = _eigh_of_finite(lower)
    if factor is None:
        return values, vectors
    return values * factor, vectors.mul_(factor[..., None])


def eigh_with_torch(a: Tensor) -> tuple[Tensor, Tensor]:
    """The reference, for real matrices that autograd does not follow."""
    values, vectors = _unsigned_with_torch(a)
    return values, vectors.mul_(leading_signs(vectors.mT).mT)


def _differentiable_with_torch(a: Tensor, uses_vectors: bool) -> tuple[Tensor, Tensor]:
    if a.shape[-1] == 1:  # torch 2.11 fails to compile the general gradient for any batch size
        return (a + 0 * a)[..., 0], 1 + 0 * a  # NaN if it is not finite
    if is_transformed() or not is_readily_finite(a):
        return with_derivatives(a, *eigh_with_torch(a.detach()), uses_vectors)
    # Where no eigenvalues are close, torch's own derivatives are right, and take less Python.
    values, vectors = _eigh_of_finite(a)
    signs, needs_care = review(values, vectors.mT, False)
    if needs_care:
        values, vectors = with_derivatives(a, values.detach(), vectors.detach(), uses_vectors)
    return values, vectors * signs.mT if uses_vectors else vectors


def with_second_chance(kernel: Plan, position: int, solve: Callable[[Tensor], Any]) -> Plan:
    """`kernel`, and then `solve` in float64 for the matrices whose values, at `position`, are NaN.

    So a finite matrix that did not converge still gets an answer.
    """

    def plan(a: Tensor, *_: Any) -> tuple[Tensor, ...]:
        results = kernel(a)
        if math.isnan(results[position].sum().item()):
            unsolved = results[position][:, 0].isnan()
            for result, better in zip(results, solve(a[unsolved].double()), strict=True):
                if len(result):  # else it is not wanted
                    result[unsolved] = better.to(a.dtype)
        return results

    return plan


def _plan_cpu(a: Tensor, is_rough: bool, wants_vectors: bool = True) -> Plan:
    from mlfast.kernels.cpu.eigh import leading, solver
    from mlfast.kernels.cpu.recording import Recording

    def with_care(unsolved: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = (result.to(dtype) for result in eigh_with_torch(unsolved))
        return values, roughened(values, vectors) if is_rough else vectors

    dtype = a.dtype
    if wants_vectors and is_for_bisection(a):
        return with_second_chance(Recording(leading.eigh, a, is_rough), 0, with_care)
    return with_second_chance(Recording(solver.eigh, a, wants_vectors, is_rough), 0, with_care)


def _plan_values_cpu(a: Tensor) -> Plan:
    solve = _plan_cpu(a, is_rough=False, wants_vectors=False)
    return lambda a: solve(a)[0]


def _plan_gradient(*arguments: Tensor | None) -> Plan:
    from mlfast.kernels.cpu.eigh.gradient import eigh_gradient
    from mlfast.kernels.cpu.recording import Recording

    return Recording(eigh_gradient, *arguments)


def _solve_gpu(a: Tensor, is_rough: bool, wants_vectors: bool = True) -> tuple[Tensor, Tensor]:
    values, rows = gpu_kernels.eigh(a, wants_vectors)  # no second chance, which would need a wait
    vectors = rows.mT.detach()
    return values, vectors.copy_(roughened(values, vectors)) if is_rough else vectors


def _eigh_fake(a: Tensor, _: bool) -> tuple[Tensor, Tensor]:
    n = a.shape[-1]
    return a.new_empty(a.shape[:-1]), a.new_empty_strided(a.shape, (n * n, 1, n))


def _backward(ctx: Any, d_values: Tensor | None, d_vectors: Tensor | None) -> Tensor | None:
    values, vectors = ctx.saved_tensors
    largest = LARGEST_FUSED if fills_lanes(vectors) else _LARGEST_FUSED_ALONE
    if is_last_derivative(ctx) and values.shape[-1] <= largest:
        if d_values is None and d_vectors is None:
            return None
        return _eigh_gradient(values, vectors, d_values, d_vectors, "numba")
    return eigh_derivatives.gradient(values, vectors, d_values, d_vectors)


_eigh_gradient = KernelOp(
    "_eigh_gradient",
    "(Tensor values, Tensor vectors, Tensor? d_values, Tensor? d_vectors) -> Tensor",
    cpu=_plan_gradient,
    fake=lambda _, vectors, *__: vectors.new_empty(vectors.shape),
)
_eigh = KernelOp(
    "_eigh",
    "(Tensor a, bool is_rough) -> (Tensor, Tensor)",
    cpu=_plan_cpu,
    gpu=unplanned(_solve_gpu),
    fake=_eigh_fake,
    setup_context=eigh_derivatives.setup_context,
    backward=_backward,
)
_eigvalsh = KernelOp(
    "_eigvalsh",
    "(Tensor a) -> Tensor",
    cpu=_plan_values_cpu,
    gpu=unplanned(lambda a: _solve_gpu(a, is_rough=False, wants_vectors=False)[0]),
    fake=lambda a: a.new_empty(a.shape[:-1]),
)


def fills_lanes(a: Tensor) -> bool:
    """Whether our CPU kernel beats LAPACK. A group of lanes costs the same however few are used."""
    n = a.shape[-1]
    return n <= 256 and a.numel() >= n * n * (n // 12)


def is_for_bisection(a: Tensor) -> bool:
    """Whether they are best solved one at a time. In float64 that is no faster than LAPACK."""
    is_single = working_dtype(a) == torch.float32
    return is_single and a.shape[-1] <= _LARGEST_BISECTED and not fills_lanes(a)


def choose_eigensolver(op: str, a: Tensor) -> str | None:
    """`choose_kernel` for symmetric matrices."""
    n, obstacle, wins = a.shape[-1], None, True
    if not on_gpu(a):
        wins = not is_exporting() and (fills_lanes(a) or (op == "eigh" and is_for_bisection(a)))
    elif n > gpu_kernels.LARGEST_MATRIX:
        obstacle = "the matrices are too large"
    converted = a if a.is_complex() else stand_in(a, working_dtype(a))
    return choose_kernel(op, converted, wins=wins, obstacle=obstacle, gpu="cuda")


def _solve_with_kernel(
    kernel: Plan, a: Tensor, backend: str, is_rough: bool = False
) -> tuple[Tensor, Tensor]:
    if a.ndim == 3:
        return kernel(a, is_rough, backend)
    values, vectors = kernel(a.reshape(-1, *a.shape[-2:]), is_rough, backend)
    return values.view(a.shape[:-1]), vectors.view(a.shape)


def unsigned_eigh(a: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    """`eigh` with any signs, for checked real matrices that autograd does not follow."""
    return _solve_with_kernel(_eigh, a, backend) if backend else _unsigned_with_torch(a)


def may_be_differentiated(tensor: Tensor) -> bool:
    """If not, no autograd function is needed, and one costs more than solving a small matrix."""
    return needs_gradient(tensor) or is_transformed()


def check_square(A: Tensor) -> None:
    """Require a batch of square matrices."""
    check_tensors(A=A)
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ValueError(f"A must be square matrices, (..., n, n), got {tuple(A.shape)}")
    check_fits("the eigenproblem", A.numel(), A)


def _plan_solver(A: Tensor, UPLO: str, wants_vectors: bool) -> Plan:
    """Check the arguments. The plan returns the values, and the vectors if they are wanted."""
    check_square(A)
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    if not A.is_complex():
        check_floating("A", A)
    working = A.dtype if A.is_complex() else working_dtype(A)
    is_converted_back = working != A.dtype and not is_autocast(A)  # as torch's under autocast
    is_differentiated, is_torchs = may_be_differentiated(A), A.numel() == 0 or A.is_complex()
    is_rough = is_differentiated and wants_vectors and not is_torchs
    backend = choose_eigensolver("eigh" if wants_vectors else "eigvalsh", A)
    kernel = _eigh.within_plan()

    def solve(a: Tensor) -> tuple[Tensor, ...]:
        if not (wants_vectors or is_differentiated or a.numel() == 0):
            return (_values_alone(a, backend),)
        if backend:
            return _solve_with_kernel(kernel, a, backend, is_rough)
        if is_torchs:
            return _linalg(a).eigh(a)
        if is_differentiated:
            return _differentiable_with_torch(a, wants_vectors)
        return eigh_with_torch(a)

    def plan(A: Tensor, *_: Any) -> tuple[Tensor, ...]:
        results = solve(as_dtype(A if UPLO in "Ll" else A.mH, working))
        if not is_converted_back:
            return results
        results = tuple(result.to(A.dtype) for result in results)
        if is_rough:  # the rounding smoothed them
            return results[0], roughened(results[0], results[1])
        return results

    return plan


def _values_alone(a: Tensor, backend: str | None) -> Tensor:
    if backend:
        return _eigvalsh(a.reshape(-1, *a.shape[-2:]), backend).view(a.shape[:-1])
    lower, factor = _finite_triangles(a)
    values = _linalg(a).eigvalsh(lower)
    return values if factor is None else values * factor


_solve = planned(_plan_solver)


@public_op('(Tensor A, str UPLO="L") -> (Tensor, Tensor)')
def eigh(A: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    """Compute the eigenvalues and eigenvectors of each symmetric matrix in a batch.

    As `torch.linalg.eigh`, but the largest entry of each vector is positive, a matrix with NaN or
    Inf gives NaN for itself alone, and half types are computed in float32. Where an eigenvalue
    repeats, the derivatives of the other eigenpairs and of a projector are finite, unlike torch's.
    That of `V f(values) Vᵀ` is NaN there: `sqrtm` and its kind have the right one.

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
    return torch.return_types.linalg_eigh(_solve(A, UPLO, True))  # type: ignore[attr-defined]


@public_op('(Tensor A, str UPLO="L") -> Tensor')
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`, at a fraction of its cost where they need no gradient."""
    return _solve(A, UPLO, False)[0]


@public_op('(Tensor A, str UPLO="L") -> (Tensor, Tensor, Tensor)')
def eigh_ex(A: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor, Tensor]:
    """`eigh`, and an int32 status for each matrix: 0 if it was solved, 1 if it got NaN."""
    values, vectors = eigh(A, UPLO)
    return values, vectors, values.isnan().any(-1).int()
