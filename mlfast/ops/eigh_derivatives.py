"""The derivatives of a symmetric eigendecomposition: right, or NaN.

A change dA turns vector j towards vector i by (vᵢᵀ dA vⱼ) / (λⱼ - λᵢ). At a repeated eigenvalue
that is a division by 0, and what is right depends on the function that uses the vectors. A
projector, or one that ignores them, has no such term. `V f(λ) Vᵀ` has one that holds f′(λ), which
cannot be seen from here, and so gets NaN.

The gradient of the values tells the two apart: it is f′(λ) vᵀ W v, for the loss's weights W. But
vectors as regular as a diagonal matrix's can make that exactly 0 where vᵢᵀ W vⱼ is not. So if
autograd follows them, the vectors of a repeated value are `roughened`, as a dense matrix's are.
"""

import cmath
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.kernels.eigh_ties import CLOSE, NOISE, REPEATED, ROUGH, roughness
from mlfast.ops.checks import is_readable
from mlfast.ops.dispatch.internals import derivative_transforms, is_transformed
from mlfast.ops.precision import full_precision


def is_cheap_to_read(tensor: Tensor) -> bool:
    """Whether a shortcut may depend on this tensor's values: a GPU would have to be waited for."""
    return tensor.is_cpu and is_readable(tensor)


def is_readily_finite(tensor: Tensor) -> bool:
    """Whether one cheap sum shows that all its values are."""
    return is_cheap_to_read(tensor) and cmath.isfinite(tensor.detach().sum().item())


def is_last_derivative(ctx: Any) -> bool:
    """Whether a CPU kernel may do this backward pass: nothing is going to differentiate it."""
    return ctx.backend == "numba" and not torch.is_grad_enabled() and not is_transformed()


def rounding_errors(values: Tensor, vectors: Tensor) -> Tensor:
    """How far rounding the matrix moves each eigenvalue: by the entries that its vector meets."""
    squares = vectors.detach().square()
    diagonal = (squares * values.detach().abs().unsqueeze(-2)).sum(-1, keepdim=True)
    return torch.finfo(values.dtype).eps * (squares * diagonal).sum(-2)


def symmetric(matrix: Tensor) -> Tensor:
    """(A + Aᵀ) / 2."""
    return matrix.lerp(matrix.mT, 0.5)


def _differences(values: Tensor) -> Tensor:
    """values[j] - values[i]."""
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def larger(values: Tensor) -> Tensor:
    """max(values[i], values[j])."""
    return values.unsqueeze(-2).maximum(values.unsqueeze(-1))


def off_diagonal(like: Tensor) -> Tensor:
    """A mask for pairs of the values in `like`."""
    return ~torch.eye(like.shape[-1], dtype=torch.bool, device=like.device)


def _ties(values: Tensor, errors: Tensor, distance: int) -> Tensor:
    """Which two eigenvalues are within `distance` of their own rounding errors."""
    return (_differences(values).abs() <= distance * larger(errors)) & off_diagonal(values)


def _closeness(values: Tensor) -> Tensor:
    """A gap wider than this needs no care, whatever the vectors."""
    return CLOSE * torch.finfo(values.dtype).eps * values.abs().amax(-1, keepdim=True)


def are_close(values: Tensor) -> Tensor:
    """Whether any two of each matrix's ascending eigenvalues need care. NaN does not."""
    return (values.diff() <= _closeness(values)).any(-1)


def roughened(
    values: Tensor, vectors: Tensor, are_singular: bool = False, first_position: int = 0
) -> Tensor:
    """A copy, with rounding errors in the columns whose values repeat, or are singular and 0.

    Each entry moves by a few of its last bits, and a 0 by the square of the machine epsilon.
    """
    eps, sizes = torch.finfo(vectors.dtype).eps, values.detach().abs()
    width = REPEATED * eps * sizes.amax(-1, keepdim=True)
    is_near = F.pad(values.detach().diff().abs() <= width, (1, 1))
    is_tied = is_near[..., :-1] | is_near[..., 1:] | ((sizes <= width) & are_singular)
    if is_cheap_to_read(is_tied) and not is_tied.any():
        return vectors.clone()
    length, count = vectors.shape[-2:]
    positions = torch.arange(count * length, device=vectors.device).view(count, length).T
    steps = eps * roughness(first_position + positions).to(vectors.dtype)
    is_tied = F.pad(is_tied, (0, count - values.shape[-1])).unsqueeze(-2)
    return vectors + steps * is_tied * (ROUGH * vectors.detach() + eps)


def _divide(numerators: Tensor, gaps: Tensor, is_left_out: Tensor) -> Tensor:
    return torch.where(is_left_out, 0, numerators) / torch.where(is_left_out, 1, gaps)


def _zero_without_slope(x: Tensor, condition: Tensor) -> Tensor:
    """Zeros, whose derivative with respect to `x` is NaN where `condition` holds."""
    zero = (x - x.detach()).abs()
    return torch.where(condition, (zero + ~condition).sqrt(), 0)  # √ has none at 0


def without_second_derivative_at_ties(gradient: Tensor, values: Tensor, errors: Tensor) -> Tensor:
    """`gradient`, but with a NaN derivative where eigenvalues are too close for a right one."""
    has_tie = _ties(values, errors, CLOSE).flatten(-2).any(-1)
    return gradient + _zero_without_slope(values.sum(-1), has_tie)[..., None, None]


def _may_depend_on_values(turn: Tensor, d_values: Tensor, noise: Tensor) -> Tensor:
    """For which two vectors the function may be `V f(λ) Vᵀ` with f′ ≠ 0.

    Its `turn` is 2 f(λ) W for some symmetric W, and its `d_values` are f′(λ) times W's diagonal.
    """
    has_slope = larger(d_values.abs()) > 0
    diagonal_is_blind = larger(turn.diagonal(0, -2, -1).abs()) <= noise
    return has_slope | (diagonal_is_blind & (turn.abs() > noise))


def rotations_near_ties(
    turn: Tensor, values: Tensor, errors: Tensor, sizes: Tensor, d_values: Tensor | None
) -> Tensor:
    """The skew part of `turn` over the gaps. `sizes` are the norms of the vectors' gradients."""
    skew, gaps = (turn - turn.mT) / 2, _differences(values)
    widths, blur = gaps.detach().abs(), larger(errors)
    is_pair, is_tied = off_diagonal(values), widths <= REPEATED * blur
    noise = NOISE * torch.finfo(turn.dtype).eps * larger(sizes)
    # The function does not change when these two close vectors turn into each other.
    is_flat = is_pair & (skew.abs() <= noise) & (widths <= _closeness(values)[..., None])
    is_unknown = is_pair & ~is_flat & (widths <= NOISE * blur)
    is_zero = is_flat
    if d_values is not None:
        is_zero = is_flat & ~_may_depend_on_values(turn, d_values, noise)
        # A term as large as the values' own would be lost in the noise.
        is_drowned = is_tied | (noise > widths * d_values.abs().amax(-1)[..., None, None])
        is_unknown = is_unknown | (is_flat & ~is_zero & is_drowned)
    constant = skew.detach() if torch.is_grad_enabled() else skew
    skew = skew - torch.where(is_zero, constant, 0)  # 0, but with its derivative
    rotations = _divide(skew, gaps, ~is_pair | (is_zero & is_tied))
    if torch.is_grad_enabled():  # as `jvp`, for its double-backward form
        rotations = rotations + _zero_without_slope(skew, is_tied & is_pair)
    return torch.where(is_unknown, math.nan, rotations)


def _careful_rotations(
    turn: Tensor, values: Tensor, vectors: Tensor, d_values: Tensor | None = None
) -> Tensor:
    errors, sizes = rounding_errors(values, vectors), turn.norm(dim=-2)
    return rotations_near_ties(turn, values, errors, sizes, d_values)


def turns_and_slopes(
    change: Tensor, terms: Tensor, values: Tensor, errors: Tensor, uses_vectors: bool
) -> tuple[Tensor, Tensor]:
    """How a symmetric change, in the vectors' basis, turns them and moves the values.

    `terms` is the size of the terms that each of its entries is a sum of. A change that couples two
    tied vectors makes them jump, and no finite turn leaves them eigenvectors.
    """
    is_tied = _ties(values, errors, REPEATED)
    is_split = is_tied & (change.abs() > REPEATED * torch.finfo(change.dtype).eps * terms)
    rotations = _divide(change, _differences(values), is_tied | ~off_diagonal(values))
    slopes = torch.where(is_split.any(-1) & uses_vectors, math.nan, change.diagonal(0, -2, -1))
    return torch.where(is_split, math.nan, rotations), slopes


def _rotations(turn: Tensor, values: Tensor, vectors: Tensor, d_values: Tensor | None) -> Tensor:
    """The skew part of `turn` over the gaps between eigenvalues, with 0 on the diagonal."""
    arguments = (turn, values, vectors) if d_values is None else (turn, values, vectors, d_values)
    if not all(is_cheap_to_read(argument) for argument in arguments):
        return _careful_rotations(*arguments)
    is_close = are_close(values)
    count = int(is_close.sum())
    if count and (torch.is_grad_enabled() or 2 * count > is_close.numel()):
        return _careful_rotations(*arguments)
    gaps = _differences(values)
    gaps.diagonal(0, -2, -1).fill_(1)
    rotations = (turn - turn.mT).mul_(0.5) / gaps
    if count:
        rotations[is_close] = _careful_rotations(*(part[is_close] for part in arguments))
    return rotations


def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    """For `gradient`, of a function that returns ascending values and vectors in columns."""
    ctx.save_for_backward(*output)
    ctx.set_materialize_grads(False)


def gradient(
    values: Tensor, vectors: Tensor, d_values: Tensor | None, d_vectors: Tensor | None
) -> Tensor | None:
    """The gradient with respect to the matrix."""
    if d_values is None and d_vectors is None:
        return None
    with full_precision(values):
        if d_vectors is None:
            result = vectors * d_values[..., None, :] @ vectors.mT  # type: ignore[index]
        else:
            inner = _rotations(vectors.mT @ d_vectors, values, vectors, d_values)
            inner = inner if d_values is None else inner + torch.diag_embed(d_values)
            result = vectors @ inner @ vectors.mT
    if torch.is_grad_enabled():
        return without_second_derivative_at_ties(result, values, rounding_errors(values, vectors))
    return result


def differentiable(plain: Any, with_jvp: Any) -> Any:
    """Choose between two autograd functions: torch.compile cannot trace one that has `jvp`."""
    if torch.compiler.is_compiling():
        return plain
    if "Jvp" in derivative_transforms()[1:]:  # torch would give 0
        raise NotImplementedError(
            "a forward-mode derivative of this op cannot be differentiated: use jacfwd(jacrev(f))"
        )
    return with_jvp


def with_stored_signature[Function: Callable[..., Any]](forward: Function) -> Function:
    """`autograd.Function.apply` asks for the signature in every call, which is slow to derive."""
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    return forward


class _Eigenpairs(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    @with_stored_signature
    def forward(
        matrix: Tensor, values: Tensor, vectors: Tensor, uses_vectors: bool
    ) -> tuple[Tensor, Tensor]:
        return values.clone(), roughened(values, vectors) if uses_vectors else vectors.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        setup_context(ctx, inputs, output)
        ctx.uses_vectors = inputs[3]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d_values, d_vectors = gradients
        if torch.compiler.is_compiling() and not ctx.uses_vectors:  # it passes zeros for None
            d_vectors = None
        values, vectors = ctx.saved_tensors
        return gradient(values, vectors, d_values, d_vectors), None, None, None


class _EigenpairsWithJvp(_Eigenpairs):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        _Eigenpairs.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = ctx.saved_tensors
        with full_precision(values):
            change, errors = vectors.mT @ tangents[0] @ vectors, rounding_errors(values, vectors)
            terms = vectors.mT.abs() @ tangents[0].abs() @ vectors.abs()
            rotations, slopes = turns_and_slopes(change, terms, values, errors, ctx.uses_vectors)
            return slopes, vectors @ rotations


def with_derivatives(
    matrix: Tensor, values: Tensor, vectors: Tensor, uses_vectors: bool = True
) -> tuple[Tensor, Tensor]:
    """Let autograd follow all eigenpairs of `matrix`, however they were found."""
    function = differentiable(_Eigenpairs, _EigenpairsWithJvp)
    return function.apply(matrix, values, vectors, uses_vectors)
