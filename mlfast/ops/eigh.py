"""`eigh`: the batched symmetric eigensolver."""

import cmath
import math
from types import ModuleType

import torch
from torch import Tensor

from mlfast.kernels.eigh_sign import TIE_IN_EPS
from mlfast.kernels.gpu import eigh as gpu_kernels
from mlfast.ops import cusolver, eigh_derivatives
from mlfast.ops.checks import check_fits, check_floating, check_tensors
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_exporting, is_transformed
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient, public_op, unplanned
from mlfast.ops.eigh_derivatives import is_cheap_to_read, with_derivatives
from mlfast.ops.precision import as_dtype, is_autocast, working_dtype

_FEWEST_UNSIGNED_ENTRIES = 1025  # below, LAPACK is done before a kernel has started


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
    return values, vectors.mul_(leading_signs(vectors.mT).mT)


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


_eigh = KernelOp(
    "_eigh",
    "(Tensor a) -> (Tensor, Tensor)",
    cpu=unplanned(lambda a: _solve_cpu(a, wants_vectors=True)),
    gpu=unplanned(lambda a: _solve_gpu(a, wants_vectors=True)),
    fake=_eigh_fake,
    setup_context=eigh_derivatives.setup_context,
    backward=eigh_derivatives.backward,
)
_eigvalsh = KernelOp(
    "_eigvalsh",
    "(Tensor a) -> Tensor",
    cpu=unplanned(lambda a: _solve_cpu(a, wants_vectors=False)[0]),
    gpu=unplanned(lambda a: _solve_gpu(a, wants_vectors=False)[0]),
    fake=lambda a: a.new_empty(a.shape[:-1]),
)


def _choose(op: str, a: Tensor, fewest_entries: int = 0) -> str | None:
    n = a.shape[-1]
    if on_gpu(a):
        obstacle = "the matrices are too large" if n > gpu_kernels.LARGEST_MATRIX else None
        return choose_kernel(op, a, obstacle=obstacle, gpu="cuda")
    # A group of lanes costs the same however few of them are filled.
    fills_lanes = not is_exporting() and n <= 256 and a.numel() >= n * n * (n // 12)
    return choose_kernel(op, a, wins=fills_lanes and a.numel() >= fewest_entries, gpu="cuda")


def _solve_with_kernel(a: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    if a.ndim == 3:
        return _eigh(a, backend)
    values, vectors = _eigh(a.reshape(-1, *a.shape[-2:]), backend)
    return values.view(a.shape[:-1]), vectors.mT.view(a.shape).mT


def unsigned_eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """`eigh` with any signs, for checked real matrices that autograd does not follow."""
    if backend := _choose("eigh", a, _FEWEST_UNSIGNED_ENTRIES):
        return _solve_with_kernel(a, backend)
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


def _solve(a: Tensor, uses_vectors: bool = True) -> tuple[Tensor, Tensor]:
    if backend := _choose("eigh", a):
        return _solve_with_kernel(a, backend)
    if a.numel() == 0 or a.is_complex():
        return _linalg(a).eigh(a)
    if may_be_differentiated(a):
        return with_derivatives(a, *_solve_with_torch(a.detach()), uses_vectors)
    return _solve_with_torch(a)


def _as_result(result: Tensor, A: Tensor) -> Tensor:
    if result.dtype == A.dtype or A.is_complex() or is_autocast(A):  # as torch's under autocast
        return result
    return result.to(A.dtype)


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
    values, vectors = _solve(_lower(A, UPLO))
    return torch.return_types.linalg_eigh((_as_result(values, A), _as_result(vectors, A)))  # type: ignore[attr-defined]


@public_op('(Tensor A, str UPLO="L") -> Tensor')
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`, at a fraction of its cost where they need no gradient."""
    a = _lower(A, UPLO)
    if may_be_differentiated(a) or a.numel() == 0:
        return _as_result(_solve(a, uses_vectors=False)[0], A)
    if backend := _choose("eigvalsh", a):
        return _as_result(_eigvalsh(a.reshape(-1, *a.shape[-2:]), backend).view(a.shape[:-1]), A)
    lower, factor = _finite_triangles(a)
    values = _linalg(a).eigvalsh(lower)
    return _as_result(values if factor is None else values * factor, A)


@public_op('(Tensor A, str UPLO="L") -> (Tensor, Tensor, Tensor)')
def eigh_ex(A: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor, Tensor]:
    """`eigh`, and an int32 status for each matrix: 0 if it was solved, 1 if it got NaN."""
    values, vectors = eigh(A, UPLO)
    return values, vectors, values.isnan().any(-1).int()
