"""Functions of symmetric matrices: V f(λ) Vᵀ.

All share one derivative, Daleckii and Krein's: in the eigenbasis, a change is multiplied entry by
entry with the divided differences (f(a) - f(b)) / (a - b). Each function writes those in a form
that stays accurate as b nears a, so repeated eigenvalues are no special case.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.ops.checks import check_floating
from mlfast.ops.dispatch.registry import public_op
from mlfast.ops.eigh import check_square, eigh, may_be_differentiated, unsigned_eigh
from mlfast.ops.eigh_derivatives import (
    differentiable,
    is_cheap_to_read,
    rounding_errors,
    with_stored_signature,
    without_second_derivative_at_ties,
)
from mlfast.ops.precision import as_dtype, full_precision, working_dtype


class _ScalarFunction(NamedTuple):
    values: Callable[[Tensor, float], Tensor]
    slopes: Callable[[Tensor, Tensor, float], Tensor]  # between a column and a row of eigenvalues


def _over(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """function(x) / x, for a function that starts like x."""
    safe = torch.where(x == 0, 1, x)
    return torch.where(x == 0, 1, function(safe) / safe)


def _root(values: Tensor) -> Tensor:
    """The square root, reading as 0 what only rounding has made negative."""
    if is_cheap_to_read(values) and values.min().item() >= 0:
        return values.sqrt()
    rounding = (
        values.shape[-1] * torch.finfo(values.dtype).eps * values.abs().amax(-1, keepdim=True)
    )
    return torch.where((values < 0) & (values >= -rounding), 0, values).sqrt()


def _log_slopes(a: Tensor, b: Tensor, _: float) -> Tensor:
    low = a.minimum(b)
    return _over(torch.log1p, (a.maximum(b) - low) / low) / low


def _exp_slopes(a: Tensor, b: Tensor, _: float) -> Tensor:
    high = a.maximum(b)
    return _over(torch.expm1, a.minimum(b) - high) * high.exp()


def _clamp_slopes(a: Tensor, b: Tensor, floor: float) -> Tensor:
    low, high = a.minimum(b), a.maximum(b)
    straddles = (low < floor) & (high >= floor)
    return torch.where(
        straddles,
        (high - floor) / torch.where(straddles, high - low, 1),
        (low >= floor).to(low.dtype),
    )


_FUNCTIONS = {
    "sqrt": _ScalarFunction(lambda x, _: _root(x), lambda a, b, _: 1 / (a.sqrt() + b.sqrt())),
    "invsqrt": _ScalarFunction(
        lambda x, _: x.rsqrt(), lambda a, b, _: -a.rsqrt() * b.rsqrt() / (a.sqrt() + b.sqrt())
    ),
    "log": _ScalarFunction(lambda x, _: x.log(), _log_slopes),
    "exp": _ScalarFunction(lambda x, _: x.exp(), _exp_slopes),
    "clamp": _ScalarFunction(lambda x, floor: x.clamp(min=floor), _clamp_slopes),
}


def _lifted(values: Tensor, vectors: Tensor) -> Tensor:
    """Eigenvalues that are only rounding error, as that error and not as the root's pole.

    The covariance of too few rows then has a finite derivative with respect to those rows.
    """
    return values.abs().maximum(rounding_errors(values, vectors)) + 0 * _root(values.detach())


def _weighted(change: Tensor, slopes: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ (vectors.mT @ change @ vectors * slopes) @ vectors.mT


def _root_derivative(change: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """A row of zeros has an infinite slope, which reaches only the entries that it belongs to."""
    eps = torch.finfo(values.dtype).eps
    if is_cheap_to_read(values) and (values[..., 0] > eps * values[..., -1]).all():
        return _weighted(change, _slopes("sqrt", values), vectors)
    slopes = _slopes("sqrt", _lifted(values, vectors))
    is_pole = slopes.isinf()
    at_poles = _weighted(change, is_pole.to(slopes.dtype), vectors).detach()
    finite = _weighted(change, torch.where(is_pole, 0, slopes), vectors)
    return finite + torch.where(at_poles == 0, 0, at_poles * math.inf)


def _slopes(name: str, values: Tensor, parameter: float = 0.0) -> Tensor:
    return _FUNCTIONS[name].slopes(values.unsqueeze(-1), values.unsqueeze(-2), parameter)


def _derivative(ctx: Any, change: Tensor) -> Tensor:
    matrix, values, vectors = ctx.saved_tensors
    is_differentiated = torch.is_grad_enabled() and matrix.requires_grad
    if is_differentiated:  # the saved eigenpairs are constants to autograd
        values, vectors = eigh(matrix)
    with full_precision(change):
        if ctx.name == "sqrt":
            result = _root_derivative(change, values, vectors)
        else:
            result = _weighted(change, _slopes(ctx.name, values, ctx.parameter), vectors)
    if is_differentiated:
        return without_second_derivative_at_ties(result, values, vectors)
    return result


class _MatrixFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    @with_stored_signature
    def forward(
        matrix: Tensor, values: Tensor, vectors: Tensor, name: str, parameter: float
    ) -> Tensor:
        with full_precision(matrix):
            return vectors * _FUNCTIONS[name].values(values, parameter).unsqueeze(-2) @ vectors.mT

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.name, ctx.parameter = inputs[3:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _derivative(ctx, gradients[0]), None, None, None, None


class _MatrixFunctionWithJvp(_MatrixFunction):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _MatrixFunction.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:3])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _derivative(ctx, tangents[0])


def _apply(name: str, A: Tensor, parameter: float = 0.0) -> Tensor:
    check_square(A)
    check_floating("A", A)
    matrix = as_dtype(A, working_dtype(A))
    matrix = matrix.lerp(matrix.mT, 0.5)
    if matrix.numel() == 0:
        return matrix.to(A.dtype)
    if may_be_differentiated(matrix):
        function = differentiable(_MatrixFunction, _MatrixFunctionWithJvp)
        result = function.apply(matrix, *unsigned_eigh(matrix.detach()), name, parameter)
    else:
        result = _MatrixFunction.forward(matrix, *unsigned_eigh(matrix), name, parameter)
    return as_dtype(result, A.dtype)


@public_op("(Tensor A) -> Tensor")
def sqrtm(A: Tensor) -> Tensor:
    """The square root of each positive semi-definite matrix in `A`, (..., n, n).

    Like the other matrix functions, it reads `(A + Aᵀ) / 2`, gives NaN for a matrix outside its
    domain, and has a gradient that is right at repeated eigenvalues.

    Examples
    --------
    >>> sqrtm(torch.tensor([[4.0, 0.0], [0.0, 9.0]]))
    tensor([[2., 0.],
            [0., 3.]])
    """
    return _apply("sqrt", A)


@public_op("(Tensor A) -> Tensor")
def invsqrtm(A: Tensor) -> Tensor:
    """The inverse square root of each positive definite matrix. See `sqrtm`."""
    return _apply("invsqrt", A)


@public_op("(Tensor A) -> Tensor")
def logm(A: Tensor) -> Tensor:
    """The logarithm of each positive definite matrix. See `sqrtm`."""
    return _apply("log", A)


@public_op("(Tensor A) -> Tensor")
def expm(A: Tensor) -> Tensor:
    """The exponential of each symmetric matrix. See `sqrtm`."""
    return _apply("exp", A)


@public_op("(Tensor A, float min) -> Tensor")
def clamp_eigenvalues(A: Tensor, min: float) -> Tensor:
    """Each symmetric matrix with its eigenvalues raised to at least `min`. See `sqrtm`."""
    if not isinstance(min, (int, float, torch.SymFloat)):
        raise TypeError(f"min must be a number, got {type(min).__name__}")
    return _apply("clamp", A, min)
