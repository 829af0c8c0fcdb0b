"""Block Lanczos on a stored symmetric matrix, without restarts. Vectors are rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.sizes import round_up
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.plans import Plan, Plans

_PADDING = 32  # a whole panel at any vector width, and more rows than a tile reads ahead


class _State(NamedTuple):
    factor: Tensor  # (1,): on the matrix, so that no square overflows
    basis: Tensor
    projected: Tensor  # the lower triangle of basis @ matrix @ basis.T
    remainder: Tensor  # what the last images had outside the basis
    filled: Tensor  # (1,): the rows of the basis


def without(block: Tensor, basis: Tensor) -> Tensor:
    """The part of `block` outside the span of an orthonormal basis."""
    return block.addmm(block @ basis.T, basis, alpha=-1)


def orthonormal(block: Tensor, basis: Tensor) -> Tensor:
    """An orthonormal block that spans that part."""
    for _ in range(2):  # once is not enough if the block lies nearly within the basis
        block = torch.linalg.qr(without(block, basis).T).Q.T
    return block


def _step_in_torch(matrix: Tensor, *state: Tensor) -> None:
    """Add the next block to the basis, and the last one's row to the projection."""
    (factor, basis, projected, remainder, filled), (width, n) = state, state[3].shape
    size = int(filled)
    known = basis[:size, :n]
    images = (known[-width:] @ matrix).mul_(factor)
    projected[size - width : size, :size] = images @ known.T
    remainder.copy_(without(without(images, known), known))
    basis[size : size + width, :n] = orthonormal(remainder, known)
    filled += width


def _plan_step(matrix: Tensor, *state: Tensor) -> Plan:
    if on_gpu(matrix) or not choose_kernel("Lanczos step", matrix):
        return _step_in_torch
    from mlfast.kernels.cpu.eigh.lanczos import step
    from mlfast.kernels.cpu.recording import Recording

    return Recording(step, matrix, *state)


_steps = Plans(_plan_step)


class Lanczos:
    """A Krylov space of up to `most` dimensions, which grows by `width` at a time, at least 2.

    `unit` is of the size of the matrix's largest entry. The matrix counts as divided by it.
    """

    def __init__(self, matrix: Tensor, unit: float, width: int, most: int) -> None:
        n, rows = len(matrix), most + width + _PADDING
        self._matrix, self.width, self.size = matrix.contiguous(), width, 0
        self._state = _State(
            matrix.new_full((1,), 1 / unit),
            matrix.new_empty(rows, round_up(n, _PADDING)),
            matrix.new_empty(rows, rows),
            matrix.new_empty(width, n),
            torch.full((1,), width, device="cpu"),
        )
        start = torch.randn(width, n, generator=torch.Generator().manual_seed(0), device="cpu")
        self._state.basis[: width + _PADDING].zero_()
        self._state.basis[:width, :n] = torch.linalg.qr(start.to(matrix).T).Q.T
        self._step = _steps.find(self._matrix, *self._state)

    def grow(self, blocks: int) -> None:
        """Multiply by the matrix this many times."""
        for _ in range(blocks):
            self._step(self._matrix, *self._state)
        self.size += blocks * self.width

    def projection(self) -> Tensor:
        """The lower triangle of the matrix within the space, in float64."""
        return self._state.projected[: self.size, : self.size].tril().double()

    def vectors(self, mixtures: Tensor) -> Tensor:
        """Those that have these coordinates in the space."""
        return mixtures.to(self._matrix) @ self._state.basis[: self.size, : len(self._matrix)]

    def residuals(self, mixtures: Tensor) -> Tensor:
        """‖A v - λ v‖, for eigenvectors of the `projection`."""
        outside = mixtures[:, -self.width :].to(self._matrix) @ self._state.remainder
        return torch.linalg.vector_norm(outside, dim=1)
