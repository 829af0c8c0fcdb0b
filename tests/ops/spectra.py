"""Matrices on which eigensolvers fail, and how to tell."""

import math

import torch

from tests.ops.samples import randn, with_spectrum

COUNT = 20
# Each size that a GPU thread solves alone, and both ends of each capacity of a team.
KERNEL_SIZES = [*range(1, 10), 16, 17, 24, 25, 32]


def _rotated(values):
    return with_spectrum(values.double().expand(COUNT, -1))


def _tridiagonal(diagonal, coupling):
    matrix = diagonal.diag() + coupling.diag(1) + coupling.diag(-1)
    return matrix.double().expand(COUNT, -1, -1)


def _graded(n, start, end):
    scales, noise = torch.logspace(start, end, n, dtype=torch.float64), randn(COUNT, n, n)
    return scales[:, None] * (noise + noise.mT) * scales


def _rank_one(n):
    v = randn(COUNT, n, 1)
    return v * v.mT


def _two_blocks(n):
    is_first = torch.arange(n) < n // 2
    return _graded(n, 0, 0) * (is_first[:, None] == is_first)


HARD_SPECTRA = {
    "zero": lambda n: torch.zeros(COUNT, n, n).double(),
    "identity": lambda n: torch.eye(n).double().expand(COUNT, -1, -1),
    "diagonal": lambda n: torch.diag_embed(randn(COUNT, n)),
    "ones": lambda n: torch.ones(COUNT, n, n).double(),
    "rank one": _rank_one,
    "repeated": lambda n: _rotated(torch.arange(n) // 3),
    "clustered": lambda n: _rotated(1 + 1e-7 * torch.arange(n).double()),
    "geometric": lambda n: _rotated(torch.logspace(0, -12, n)),
    "indefinite": lambda n: _rotated((-1.0) ** torch.arange(n)),
    "graded down": lambda n: _graded(n, 0, -9),
    "graded up": lambda n: _graded(n, -9, 0),
    "two blocks": _two_blocks,
    "Wilkinson": lambda n: _tridiagonal((torch.arange(n) - (n - 1) / 2).abs(), torch.ones(n - 1)),
    "zero diagonal": lambda n: _tridiagonal(torch.zeros(n), torch.ones(n - 1)),
    "barely coupled": lambda n: _tridiagonal(torch.zeros(n), 1e-12 ** (torch.arange(n - 1) % 2)),
}


def errors(matrices, values, vectors):
    """The worst relative residual, and the worst loss of orthogonality."""
    a, values, vectors = matrices.double(), values.double(), vectors.double()
    size = a.norm(dim=(-2, -1)).clamp(min=1e-300)
    residual = (a @ vectors - vectors * values[..., None, :]).norm(dim=(-2, -1)) / size
    skew = (vectors.mT @ vectors - torch.eye(a.shape[-1])).norm(dim=(-2, -1))
    return torch.stack((residual.max(), skew.max() / math.sqrt(a.shape[-1])))


def assert_as_good_as_lapack(matrices, values, vectors):
    """Require ascending values, and `errors` within four times LAPACK's."""
    eps = torch.finfo(matrices.dtype).eps
    lapack = errors(matrices, *torch.linalg.eigh(matrices)).clamp(min=eps)
    assert (errors(matrices, values, vectors) <= 4 * lapack).all()
    assert (values.diff() >= 0).all()
