"""`eigh`: the batched symmetric eigensolver."""

import math
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.eigh_sign import TIE_IN_EPS
from mlfast.ops.backends import runs_kernel
from mlfast.ops.checks import check_floating, check_tensors
from mlfast.ops.precision import full_precision, is_autocast, working_dtype
from mlfast.ops.registry import kernel_op, public_op

_REPEATED_IN_EPS = 8  # eigenvalues this close, relative to their size, are the same one


def leading_signs(rows: Tensor) -> Tensor:
    """The sign, shaped (..., 1), that makes the largest entry of each row positive."""
    sizes = rows.detach().abs()
    tied = sizes.amax(-1, keepdim=True) * (1 - TIE_IN_EPS * torch.finfo(rows.dtype).eps)
    leader = (sizes >= tied).to(torch.uint8).argmax(-1, keepdim=True)
    return torch.where(rows.gather(-1, leader) < 0, -1, 1).to(rows.dtype)


def _solve_with_torch(a: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the lower triangles. One non-finite matrix must not fail the whole batch."""
    lower = a.tril()
    is_finite = lower.abs().amax((-2, -1), keepdim=True).isfinite()
    values, vectors = torch.linalg.eigh(torch.where(is_finite, lower, 0))
    signs = torch.where(is_finite, leading_signs(vectors.mT), math.nan)
    return torch.where(is_finite[..., 0], values, math.nan), vectors * signs.mT


def _divide_by_gaps(numerators: Tensor, values: Tensor) -> Tensor:
    """numerators[i, j] / (values[j] - values[i]), and 0 within a repeated eigenvalue.

    Vectors of a repeated eigenvalue can turn freely among themselves. A function that has a
    gradient there does not change when they do, so those terms are 0, and not torch's 0 / 0.
    """
    gaps = values[..., None, :] - values[..., :, None]
    is_repeated = (
        gaps.abs() <= _REPEATED_IN_EPS * torch.finfo(values.dtype).eps * values[..., None].abs()
    )
    is_repeated = is_repeated | is_repeated.mT
    return torch.where(is_repeated, 0, numerators) / torch.where(is_repeated, 1, gaps)


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_values: Tensor | None, d_vectors: Tensor | None) -> Tensor | None:
    values, vectors = ctx.saved_tensors
    with full_precision(values):
        if d_vectors is None:
            return None if d_values is None else vectors * d_values[..., None, :] @ vectors.mT
        turn = vectors.mT @ d_vectors
        inner = _divide_by_gaps((turn - turn.mT) / 2, values)
        if d_values is not None:
            inner = inner + torch.diag_embed(d_values)
        return vectors @ inner @ vectors.mT


class _Reference(torch.autograd.Function):
    """torch's solver with our derivative."""

    generate_vmap_rule = True
    forward = staticmethod(_solve_with_torch)
    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_backward)


class _ReferenceWithJvp(_Reference):
    """A class apart, because torch.compile cannot trace a function that has `jvp`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        _setup_context(ctx, inputs, output)
        ctx.save_for_forward(*output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = ctx.saved_tensors
        with full_precision(values):
            change = vectors.mT @ tangents[0] @ vectors
            return change.diagonal(0, -2, -1).clone(), vectors @ _divide_by_gaps(change, values)


def _eigh_cpu(a: Tensor) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.eigh.solver import eigh

    values, rows = eigh(a)
    vectors = rows.mT
    if math.isnan(values.sum()):  # a finite matrix that did not converge gets a second chance
        unsolved = values[:, 0].isnan()
        retried = _solve_with_torch(a[unsolved].double())
        values[unsolved], vectors[unsolved] = (part.to(a.dtype) for part in retried)
    return values, vectors.detach()


def _eigh_fake(a: Tensor) -> tuple[Tensor, Tensor]:
    n = a.shape[-1]
    return a.new_empty(a.shape[:-1]), a.new_empty_strided(a.shape, (n * n, 1, n))


_eigh = kernel_op(
    "_eigh",
    "(Tensor a) -> (Tensor, Tensor)",
    cpu=_eigh_cpu,
    fake=_eigh_fake,
    setup_context=_setup_context,
    backward=_backward,
)


def _kernel_wins(a: Tensor) -> bool:
    n = a.shape[-1]
    return n <= 16 or (n <= 128 and a.numel() >= 8 * n * n)


@public_op('(Tensor A, str UPLO="L") -> (Tensor, Tensor)')
def eigh(A: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    """Compute the eigenvalues and eigenvectors of each symmetric matrix in a batch.

    As `torch.linalg.eigh`, but the largest entry of each vector is positive, a matrix with NaN or
    Inf gives NaN for itself alone, and half types are computed in float32. At a repeated eigenvalue
    the gradient leaves out rotations within its eigenspace, where torch's is NaN. That is right for
    functions of whole eigenspaces, but not for a matrix function rebuilt as `V f(values) Vᵀ`.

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
    check_tensors(A=A)
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ValueError(f"A must be square matrices, (..., n, n), got {tuple(A.shape)}")
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    if A.is_complex():
        runs_kernel("eigh", A)
        return torch.linalg.eigh(A, UPLO)
    check_floating("A", A)

    a = (A if UPLO in "Ll" else A.mT).to(working_dtype(A))
    if runs_kernel("eigh", a, wins=_kernel_wins(a)):
        values, vectors = _eigh(a.reshape(-1, *a.shape[-2:]))
        values, vectors = values.view(a.shape[:-1]), vectors.mT.view(a.shape).mT
    elif a.numel() == 0:
        values, vectors = torch.linalg.eigh(a)
    else:
        values, vectors = (
            _Reference if torch.compiler.is_compiling() else _ReferenceWithJvp
        ).apply(a)
    dtype = a.dtype if is_autocast(A) else A.dtype  # torch's eigh autocasts to float32
    return torch.return_types.linalg_eigh((values.to(dtype), vectors.to(dtype)))  # type: ignore[attr-defined]
