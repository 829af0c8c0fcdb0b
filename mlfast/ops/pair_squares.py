"""The squared distances from each query to the rows that it names, with derivatives."""

from typing import Any

import torch
from torch import Tensor

from mlfast.ops.dispatch.registry import KernelOp, unplanned
from mlfast.ops.eigh_derivatives import is_last_derivative


def _picks(x: Tensor, indices: Tensor) -> Tensor:
    return indices.flatten(-2)[..., None].expand(*indices.shape[:-2], -1, x.shape[-1])


def named_rows(x: Tensor, indices: Tensor) -> Tensor:
    """(..., n, d) and (..., m, k) give (..., m * k, d)."""
    return x.gather(-2, _picks(x, indices))


def _differences(x: Tensor, queries: Tensor, indices: Tensor) -> Tensor:
    return queries.unsqueeze(-2) - named_rows(x, indices).unflatten(-2, indices.shape[-2:])


def _squares_cpu(x: Tensor, queries: Tensor, indices: Tensor) -> Tensor:
    from mlfast.kernels.cpu.neighbors import pairs

    return pairs.pair_squares(x, queries, indices)


def _gradients_cpu(*arguments: Tensor) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.neighbors import pairs

    return pairs.pair_gradients(*arguments)


def _backward(ctx: Any, d_squares: Tensor) -> tuple[Tensor, Tensor]:
    x, queries, indices = ctx.saved_tensors
    if is_last_derivative(ctx):
        return _gradients(x, queries, indices, d_squares, "numba")
    pulls = 2 * d_squares[..., None] * _differences(x, queries, indices)
    d_x = torch.zeros_like(x).scatter_add(-2, _picks(x, indices), -pulls.flatten(-3, -2))
    return d_x, pulls.sum(-2)


_gradients = KernelOp(
    "_pair_gradients",
    "(Tensor x, Tensor queries, Tensor indices, Tensor d_squares) -> (Tensor, Tensor)",
    cpu=unplanned(_gradients_cpu),
    fake=lambda x, queries, *_: (x.new_empty(x.shape), x.new_empty(queries.shape)),
)
_squares = KernelOp(
    "_pair_squares",
    "(Tensor x, Tensor queries, Tensor indices) -> Tensor",
    cpu=unplanned(_squares_cpu),
    fake=lambda x, _, indices: x.new_empty(indices.shape),
    setup_context=lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    backward=_backward,
)


def pair_squares(x: Tensor, queries: Tensor, indices: Tensor, backend: str | None) -> Tensor:
    """For float64 tables. The reference holds a row for each pair."""
    if backend is None:
        return _differences(x, queries, indices).square().sum(-1)
    stacks = (part.reshape(-1, *part.shape[-2:]) for part in (x, queries, indices))
    return _squares(*stacks, backend).view(indices.shape)
