"""The derivatives of a singular value decomposition and of polar factors: right, or NaN.

Let C = Uᵀ dA V. Its symmetric part turns U and V alike, over the gaps σⱼ - σᵢ, just as it turns
eigenvectors. Its skew part turns them against each other, over the sums σⱼ + σᵢ. What dA has
outside the span of the long vectors moves those, over σⱼ. The polar factor U Vᵀ lacks the first of
the three, so repeated singular values are no special case for it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.eigh_ties import CLOSE, NOISE, REPEATED
from mlfast.ops.eigh_derivatives import (
    differentiable,
    larger,
    off_diagonal,
    rotations_near_ties,
    roughened,
    rounding_errors,
    symmetric,
    turns_and_slopes,
    with_stored_signature,
    without_second_derivative_at_ties,
)
from mlfast.ops.precision import full_precision


class Factors(NamedTuple):
    """A thin SVD, or gradients or changes of one."""

    u: Tensor
    s: Tensor
    vh: Tensor

    @property
    def is_wide(self) -> bool:
        return self.u.shape[-2] < self.vh.shape[-1]

    def transposed(self) -> "Factors":
        """That of the transposed matrix."""
        return Factors(self.vh.mT, self.s, self.u.mT)

    def roughened(self) -> "Factors":
        """With `roughened` copies of the vectors, each side in its own way."""
        u, s, vh = self
        right = roughened(s, vh.mT, True, first_position=u.shape[-2] * vh.shape[-1])
        return Factors(roughened(s, u, True), s, right.mT.clone())  # not a view

    def errors(self) -> Tensor:
        """How far rounding the matrix moves each singular value."""
        return rounding_errors(self.s, self.u) + rounding_errors(self.s, self.vh.mT)


def _noise(sizes: Tensor) -> Tensor:
    return CLOSE * torch.finfo(sizes.dtype).eps * sizes.amax(-1, keepdim=True)


def _norms(columns: Tensor) -> Tensor:
    return columns.norm(dim=-2)


def _reciprocal(total: Tensor, blur: Tensor, numerator: Tensor, noise: Tensor) -> Tensor:
    """1 / total. Where that is 1 / 0, it is 0 if the numerator is too, and else NaN."""
    is_flat = (numerator.abs() <= noise) & (total <= REPEATED * blur)
    is_unknown = total <= NOISE * blur
    reciprocal = 1 / torch.where(is_flat | is_unknown, 1, total)
    return torch.where(is_flat, 0, torch.where(is_unknown, math.nan, reciprocal))


def _over_sums(twist: Tensor, factors: Factors, noise: Tensor) -> Tensor:
    """The skew part of `twist` over the sums of two singular values."""
    skew, s = (twist - twist.mT) / 2, factors.s
    sums = torch.where(off_diagonal(s), s.unsqueeze(-1) + s.unsqueeze(-2), math.inf)
    return skew * _reciprocal(sums, larger(factors.errors()), skew, noise.unsqueeze(-1))


def _outside(columns: Tensor, factors: Factors, noise: Tensor, d_s: Tensor | None = None) -> Any:
    """What `columns` have outside the span of U, over the singular values."""
    u, s, _ = factors
    if u.shape[-2] == u.shape[-1]:
        return 0
    outside = columns - u @ (u.mT @ columns)
    reciprocal = _reciprocal(s, factors.errors(), _norms(outside), noise)
    if d_s is not None:  # as in `U f(S) Vh`, the term would hold f′(0)
        reciprocal = torch.where((reciprocal == 0) & (d_s != 0), math.nan, reciprocal)
    return outside * reciprocal.unsqueeze(-2)


def _finished(gradient: Tensor, factors: Factors) -> Tensor:
    if not torch.is_grad_enabled():
        return gradient
    return without_second_derivative_at_ties(gradient, factors.s, factors.errors())


def _transposed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.mT


def _thin_columns(u: Tensor, d_u: Tensor | None, count: int) -> tuple[Tensor, Tensor | None]:
    """Further columns of a full basis follow the first ones, to which they stay orthogonal."""
    if u.shape[-1] == count or d_u is None:
        return u[..., :count], d_u
    (u, rest), (d_u, d_rest) = ((part[..., :count], part[..., count:]) for part in (u, d_u))
    turn = rest.mT @ d_rest
    # Any basis of their span would do, so only what does not depend on the basis has a gradient.
    is_unknown = (turn - turn.mT).abs().amax(-1).amax(-1, keepdim=True) > _noise(_norms(d_rest))
    return u, torch.where(is_unknown[..., None], math.nan, d_u - rest @ (d_rest.mT @ u))


def thin(u: Tensor, s: Tensor, vh: Tensor, *gradients: Tensor | None) -> tuple[Any, ...]:
    """A thin or full SVD and its three gradients, as the six of a thin one."""
    (d_u, d_s, d_vh), count = gradients, s.shape[-1]
    if u.shape[-1] == vh.shape[-2]:
        return u, s, vh, *gradients
    with full_precision(s):
        u, d_u = _thin_columns(u, d_u, count)
        v, d_v = _thin_columns(vh.mT, _transposed(d_vh), count)
    return u, s, v.mT, d_u, d_s, _transposed(d_v)


def svd_gradient(
    factors: Factors, d_u: Tensor | None, d_s: Tensor | None, d_vh: Tensor | None
) -> Tensor:
    """The gradient with respect to the matrix. At least one of the three is given."""
    if factors.is_wide:
        return svd_gradient(factors.transposed(), _transposed(d_vh), d_s, _transposed(d_u)).mT
    u, s, vh = factors
    with full_precision(s):
        if d_u is None and d_vh is None:
            return _finished(u * d_s.unsqueeze(-2) @ vh, factors)  # type: ignore[union-attr]
        d_left = torch.zeros_like(u) if d_u is None else d_u
        d_right = torch.zeros_like(vh) if d_vh is None else d_vh.mT
        left, right, sizes = u.mT @ d_left, vh @ d_right, _norms(d_left) + _norms(d_right)
        inner = rotations_near_ties(left + right, s, factors.errors(), sizes, d_s)
        inner = inner + _over_sums(left - right, factors, _noise(sizes))
        inner = inner if d_s is None else inner + d_s.diag_embed()
        outside = 0 if d_u is None else _outside(d_u, factors, _noise(sizes), d_s)
        return _finished((u @ inner + outside) @ vh, factors)


def _svd_change(factors: Factors, change: Tensor, uses_vectors: bool) -> Factors:
    if factors.is_wide:
        return _svd_change(factors.transposed(), change.mT, uses_vectors).transposed()
    u, s, vh = factors
    moved = change @ vh.mT
    core, noise = u.mT @ moved, _noise(_norms(moved))
    terms = symmetric(u.mT.abs() @ change.abs() @ vh.mT.abs())
    alike, d_s = turns_and_slopes(symmetric(core), terms, s, factors.errors(), uses_vectors)
    against = _over_sums(core, factors, noise)
    d_u = u @ (alike + against) + _outside(moved, factors, noise)
    return Factors(d_u, d_s, (alike - against).mT @ vh)


def orthogonal_derivative(factors: Factors, change: Tensor) -> Tensor:
    """The derivative of `U Vh`, which is its own adjoint."""
    if factors.is_wide:
        return orthogonal_derivative(factors.transposed(), change.mT).mT
    u, _, vh = factors
    moved = change @ vh.mT
    noise = _noise(_norms(moved))
    turned = u @ _over_sums(2 * u.mT @ moved, factors, noise)
    return _finished((turned + _outside(moved, factors, noise)) @ vh, factors)


def _with_rest(d_u: Tensor, u: Tensor) -> Tensor:
    """The change of a full basis, from that of its first columns."""
    count = d_u.shape[-1]
    return torch.cat((d_u, -u[..., :count] @ (d_u.mT @ u[..., count:])), -1)


class _Svd(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    @with_stored_signature
    def forward(
        matrix: Tensor, u: Tensor, s: Tensor, vh: Tensor, uses_vectors: bool
    ) -> tuple[Tensor, ...]:
        return u.clone(), s.clone(), vh.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*output)
        ctx.set_materialize_grads(False)
        ctx.uses_vectors = inputs[4]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling() and not ctx.uses_vectors:  # it passes zeros for None
            gradients = None, gradients[1], None
        if all(gradient is None for gradient in gradients):
            return (None,) * 5
        parts = thin(*ctx.saved_tensors, *gradients)
        return svd_gradient(Factors(*parts[:3]), *parts[3:]), None, None, None, None


class _SvdWithJvp(_Svd):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        _Svd.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        u, s, vh = ctx.saved_tensors
        factors = Factors(*thin(u, s, vh, None, None, None)[:3])
        with full_precision(s):
            d_u, d_s, d_vh = _svd_change(factors, tangents[0], ctx.uses_vectors)
            return _with_rest(d_u, u), d_s, _with_rest(d_vh.mT, vh.mT).mT


def with_derivatives(matrix: Tensor, factors: Factors, uses_vectors: bool) -> Factors:
    """Let autograd follow a thin or full SVD of `matrix`, however it was found."""
    factors = factors.roughened() if uses_vectors else factors
    return Factors(*differentiable(_Svd, _SvdWithJvp).apply(matrix, *factors, uses_vectors))
