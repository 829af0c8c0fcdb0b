"""`polar`: the nearest orthogonal matrix or rotation, and the stretch that is left."""

from typing import Any

import torch
from torch import Tensor

from mlfast.ops.checks import check_floating
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, public_op
from mlfast.ops.eigh import may_be_differentiated, with_second_chance
from mlfast.ops.eigh_derivatives import (
    differentiable,
    is_last_derivative,
    symmetric,
    with_stored_signature,
)
from mlfast.ops.precision import as_dtype, full_precision, working_dtype
from mlfast.ops.svd import check_matrices, choose_decomposition, fake_factors, svd, svd_with_torch
from mlfast.ops.svd_derivatives import Factors, orthogonal_derivative


def _oriented(factors: Factors, is_rotation: bool) -> Factors:
    """Where `U Vh` is a reflection, undo it along the direction in which that costs least."""
    if not is_rotation:
        return factors
    u, s, vh = factors
    is_reflection = torch.linalg.det(u.detach()) * torch.linalg.det(vh.detach()) < 0
    is_last = torch.arange(s.shape[-1], device=s.device) == s.shape[-1] - 1
    signs = torch.where(is_reflection[..., None] & is_last, -1, 1)
    return Factors(u * signs.unsqueeze(-2), s * signs, vh)


def _multiplied(factors: Factors) -> tuple[Tensor, Tensor]:
    u, s, vh = factors
    with full_precision(s):
        return u @ vh, symmetric(vh.mT * s.unsqueeze(-2) @ vh)


def _gradient(ctx: Any, d_orthogonal: Tensor | None, d_stretch: Tensor | None) -> Tensor | None:
    matrix, *saved = ctx.saved_tensors
    factors = Factors(*saved)
    if torch.is_grad_enabled() and matrix.requires_grad:  # the saved SVD is a constant to autograd
        factors = _oriented(Factors(*svd(matrix, False)), ctx.is_rotation)
    with full_precision(matrix):
        if d_stretch is None:
            return None if d_orthogonal is None else orthogonal_derivative(factors, d_orthogonal)
        d_stretch = symmetric(d_stretch)  # P = UᵀA
        change = matrix @ d_stretch if d_orthogonal is None else matrix @ d_stretch + d_orthogonal
        return orthogonal_derivative(factors, change) + factors.u @ (factors.vh @ d_stretch)


class _Polar(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    @with_stored_signature
    def forward(
        matrix: Tensor, u: Tensor, s: Tensor, vh: Tensor, is_rotation: bool
    ) -> tuple[Tensor, Tensor]:
        return _multiplied(Factors(u, s, vh))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.set_materialize_grads(False)
        ctx.is_rotation = inputs[4]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradient(ctx, *gradients), None, None, None, None


class _PolarWithJvp(_Polar):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _Polar.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:4])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        matrix, u, s, vh = ctx.saved_tensors
        with full_precision(matrix):
            turn = orthogonal_derivative(Factors(u, s, vh), tangents[0])
            return turn, symmetric(turn.mT @ matrix + vh.mT @ (u.mT @ tangents[0]))


def _plan_cpu(a: Tensor, is_rotation: bool, keeps_vectors: bool) -> Plan:
    from mlfast.kernels.cpu.recording import Recording
    from mlfast.kernels.cpu.svd import solver

    def with_torch(a: Tensor) -> tuple[Tensor, ...]:
        factors = _oriented(svd_with_torch(a, False), is_rotation)
        return *_multiplied(factors), *factors

    return with_second_chance(Recording(solver.polar, a, is_rotation, keeps_vectors), 3, with_torch)


def _plan_gradient(*arguments: Tensor | None) -> Plan:
    from mlfast.kernels.cpu.recording import Recording
    from mlfast.kernels.cpu.svd.gradient import polar_gradient

    return Recording(polar_gradient, *arguments)


def _fake(a: Tensor, is_rotation: bool, keeps_vectors: bool) -> tuple[Tensor, ...]:
    batch, _, n = a.shape
    return a.new_empty(a.shape), a.new_empty(batch, n, n), *fake_factors(a, False, keeps_vectors)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    ctx.is_rotation = inputs[1]


def _backward(ctx: Any, *gradients: Tensor | None) -> Tensor | None:
    if is_last_derivative(ctx):
        return _polar_gradient(*ctx.saved_tensors[1:], *gradients[:2], "numba")
    return _gradient(ctx, *gradients[:2])


_polar = KernelOp(
    "_polar",
    "(Tensor a, bool is_rotation, bool keeps_vectors) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    cpu=_plan_cpu,
    fake=_fake,
    setup_context=_setup_context,
    backward=_backward,
)
_polar_gradient = KernelOp(
    "_polar_gradient",
    "(Tensor u, Tensor s, Tensor vh, Tensor? d_orthogonal, Tensor? d_stretch) -> Tensor",
    cpu=_plan_gradient,
    fake=lambda u, _, vh, *__: u.new_empty(*u.shape[:2], vh.shape[2]),
)


@planned
def _factorise(A: Tensor, is_rotation: bool) -> Plan:
    check_matrices(A)
    check_floating("A", A)
    *batch, m, n = A.shape
    if not isinstance(is_rotation, bool):
        raise TypeError(f"rotation must be a bool, got {is_rotation!r}")
    if is_rotation and m != n:
        raise ValueError(f"A must be square matrices for rotation=True, got {tuple(A.shape)}")
    backend = choose_decomposition("polar", A, max(m, n) * n)
    working, is_differentiated = working_dtype(A), may_be_differentiated(A)

    def solve(a: Tensor) -> tuple[Tensor, ...]:
        if backend:
            matrices = a if a.ndim == 3 else a.reshape(-1, m, n)
            u, p = _polar(matrices, is_rotation, is_differentiated, backend)[:2]
            return (u, p) if a.ndim == 3 else (u.view(a.shape), p.view(*batch, n, n))
        if a.numel() == 0:
            return a.clone(), a.mT @ a
        factors = _oriented(svd_with_torch(a.detach(), False), is_rotation)
        if not is_differentiated:
            return _multiplied(factors)
        return differentiable(_Polar, _PolarWithJvp).apply(a, *factors, is_rotation)

    def plan(A: Tensor, _: bool) -> tuple[Tensor, Tensor]:
        u, p = solve(as_dtype(A, working))
        return as_dtype(u, A.dtype), as_dtype(p, A.dtype)

    return plan


@public_op("(Tensor A, *, bool rotation=False) -> (Tensor, Tensor)")
def polar(A: Tensor, *, rotation: bool = False) -> tuple[Tensor, Tensor]:
    """Compute the polar decomposition `A = U P` of each matrix in a batch.

    `U` is the orthogonal matrix nearest to `A`. Its gradient is finite wherever one exists, also
    at repeated singular values, such as the identity's. A matrix with NaN or Inf gives NaN for
    itself alone.

    Parameters
    ----------
    A : Tensor of shape (..., m, n)
    rotation : bool
        Give the nearest matrix with determinant +1, as rigid alignment needs. `A` must be square.

    Returns
    -------
    U : Tensor of shape (..., m, n)
        With orthonormal columns, or rows if m < n.
    P : Tensor of shape (..., n, n)
        Symmetric and positive semi-definite, but for one negative eigenvalue if `rotation` is set
        and `A` has a negative determinant.

    Examples
    --------
    >>> polar(torch.tensor([[3.0, 0.0], [0.0, -2.0]]), rotation=True)[1].diagonal()
    tensor([ 3., -2.])
    """
    return _factorise(A, rotation)
