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
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, public_op
from mlfast.ops.eigh import (
    LARGEST_FUSED,
    check_square,
    choose_eigensolver,
    eigh,
    is_for_bisection,
    may_be_differentiated,
    unsigned_eigh,
    with_second_chance,
)
from mlfast.ops.eigh_derivatives import (
    differentiable,
    is_cheap_to_read,
    is_last_derivative,
    rounding_errors,
    symmetric,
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
    if is_cheap_to_read(values) and (values > eps * values.amax(-1, keepdim=True)).all():
        return _weighted(change, _slopes("sqrt", values), vectors)
    slopes = _slopes("sqrt", _lifted(values, vectors))
    is_pole = slopes.isinf()
    at_poles = _weighted(change, is_pole.to(slopes.dtype), vectors).detach()
    finite = _weighted(change, torch.where(is_pole, 0, slopes), vectors)
    return finite + torch.where(at_poles == 0, 0, at_poles * math.inf)


def _slopes(name: str, values: Tensor, parameter: float = 0.0) -> Tensor:
    return _FUNCTIONS[name].slopes(values.unsqueeze(-1), values.unsqueeze(-2), parameter)


def _derivative(
    ctx: Any, change: Tensor, matrix: Tensor, values: Tensor, vectors: Tensor
) -> Tensor:
    is_differentiated = torch.is_grad_enabled() and matrix.requires_grad
    if is_differentiated:  # the saved eigenpairs are constants to autograd
        values, vectors = eigh(matrix)
    with full_precision(change):
        if ctx.name == "sqrt":
            result = _root_derivative(change, values, vectors)
        else:
            result = _weighted(change, _slopes(ctx.name, values, ctx.parameter), vectors)
    if is_differentiated:
        return without_second_derivative_at_ties(result, values, rounding_errors(values, vectors))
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
        return _derivative(ctx, gradients[0], *ctx.saved_tensors), None, None, None, None


class _MatrixFunctionWithJvp(_MatrixFunction):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _MatrixFunction.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:3])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _derivative(ctx, tangents[0], *ctx.saved_tensors)


def _plan_fused(a: Tensor, name: str, parameter: float, keeps_vectors: bool) -> Plan:
    from mlfast.kernels.cpu.eigh.functions import matrix_function
    from mlfast.kernels.cpu.recording import Recording

    def with_torch(a: Tensor) -> tuple[Tensor, ...]:
        pairs = unsigned_eigh(symmetric(a), None)
        return _MatrixFunction.forward(a, *pairs, name, parameter), *pairs

    kernel = Recording(matrix_function, a, name, parameter, keeps_vectors)
    return with_second_chance(kernel, 1, with_torch)


def _plan_gradient(*arguments: Any) -> Plan:
    from mlfast.kernels.cpu.eigh.functions import function_gradient
    from mlfast.kernels.cpu.recording import Recording

    return Recording(function_gradient, *arguments)


def _fused_fake(a: Tensor, name: str, parameter: float, keeps_vectors: bool) -> tuple[Tensor, ...]:
    batch, n, _ = a.shape
    vectors = a.new_empty_strided((batch if keeps_vectors else 0, n, n), (n * n, 1, n))
    return a.new_empty(a.shape), a.new_empty(batch, n), vectors


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.name, ctx.parameter = inputs[1:3]


def _backward(ctx: Any, change: Tensor | None, *_: None) -> Tensor | None:
    a, values, vectors = ctx.saved_tensors
    if change is None:
        return None
    if is_last_derivative(ctx):
        return _fused_gradient(change, values, vectors, ctx.name, ctx.parameter, "numba")
    return _derivative(ctx, symmetric(change), symmetric(a), values, vectors)


_fused = KernelOp(
    "_matrix_function",
    "(Tensor a, str name, float parameter, bool keeps_vectors) -> (Tensor, Tensor, Tensor)",
    cpu=_plan_fused,
    fake=_fused_fake,
    setup_context=_setup_context,
    backward=_backward,
)
_fused_gradient = KernelOp(
    "_matrix_function_gradient",
    "(Tensor change, Tensor values, Tensor vectors, str name, float parameter) -> Tensor",
    cpu=_plan_gradient,
    fake=lambda change, *_: change.new_empty(change.shape),
)


@planned
def _apply(name: str, A: Tensor, parameter: float) -> Plan:
    check_square(A)
    check_floating("A", A)
    backend, is_differentiated = choose_eigensolver("eigh", A), may_be_differentiated(A)

    def in_one_kernel(a: Tensor) -> Tensor:
        batch = a if a.ndim == 3 else a.reshape(-1, *a.shape[-2:])
        result = _fused(batch, name, parameter, is_differentiated, backend)[0]
        return result if a.ndim == 3 else result.view(a.shape)

    def in_steps(a: Tensor) -> Tensor:
        a = symmetric(a)
        if a.numel() == 0:
            return a
        if not is_differentiated:
            return _MatrixFunction.forward(a, *unsigned_eigh(a, backend), name, parameter)
        function = differentiable(_MatrixFunction, _MatrixFunctionWithJvp)
        return function.apply(a, *unsigned_eigh(a.detach(), backend), name, parameter)

    is_fused = backend == "numba" and A.shape[-1] <= LARGEST_FUSED and not is_for_bisection(A)
    apply = in_one_kernel if is_fused else in_steps
    working, dtype = working_dtype(A), A.dtype
    return lambda _, A, __: as_dtype(apply(as_dtype(A, working)), dtype)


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
    return _apply("sqrt", A, 0.0)


@public_op("(Tensor A) -> Tensor")
def invsqrtm(A: Tensor) -> Tensor:
    """The inverse square root of each positive definite matrix. See `sqrtm`."""
    return _apply("invsqrt", A, 0.0)


@public_op("(Tensor A) -> Tensor")
def logm(A: Tensor) -> Tensor:
    """The logarithm of each positive definite matrix. See `sqrtm`."""
    return _apply("log", A, 0.0)


@public_op("(Tensor A) -> Tensor")
def expm(A: Tensor) -> Tensor:
    """The exponential of each symmetric matrix. See `sqrtm`."""
    return _apply("exp", A, 0.0)


@public_op("(Tensor A, float min) -> Tensor")
def clamp_eigenvalues(A: Tensor, min: float) -> Tensor:
    """Each symmetric matrix with its eigenvalues raised to at least `min`. See `sqrtm`."""
    if not isinstance(min, (int, float, torch.SymFloat)):
        raise TypeError(f"min must be a number, got {type(min).__name__}")
    return _apply("clamp", A, min)
