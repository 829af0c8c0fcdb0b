import math
from unittest import mock

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.kernels.cpu.recording import Recording
from mlfast.kernels.cpu.svd import solver
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend
from tests.ops.samples import randn, with_singular_values

COUNT = 40


def with_values(make):
    return lambda m, n: with_singular_values(make(min(m, n)).double().expand(COUNT, -1), m, n)


def bidiagonal(m, n):
    """With zeros on the diagonal, at every place."""
    band = torch.ones(m, n).triu().tril(1) * randn(COUNT, m, n)
    return band * (1 - torch.eye(m, n) * (torch.rand(COUNT, 1, n) < 0.3))


HARD = {
    "random": lambda m, n: randn(COUNT, m, n),
    "zero": lambda m, n: torch.zeros(COUNT, m, n).double(),
    "identity": lambda m, n: torch.eye(m, n).double().expand(COUNT, -1, -1),
    "ones": lambda m, n: torch.ones(COUNT, m, n).double(),
    "rank one": lambda m, n: randn(COUNT, m, 1) * randn(COUNT, 1, n),
    "sparse": lambda m, n: (torch.rand(COUNT, m, n) < 0.2).double(),
    "orthogonal": with_values(torch.ones),
    "repeated": with_values(lambda k: torch.arange(k) // 3),
    "clustered": with_values(lambda k: 1 + 1e-7 * torch.arange(k).double()),
    "geometric": with_values(lambda k: torch.logspace(0, -12, k)),
    "graded down": lambda m, n: randn(COUNT, m, n) * torch.logspace(0, -30, n),
    "graded up": lambda m, n: randn(COUNT, m, n) * torch.logspace(-30, 0, n),
    "bidiagonal": bidiagonal,
}


def errors(matrices, u, s, vh):
    """The worst relative residual, and the worst loss of orthogonality on each side."""
    a, u, s, vh = (part.double() for part in (matrices, u, s, vh))
    count, size = s.shape[-1], a.norm(dim=(1, 2)).clamp(min=1e-300)
    residual = (u[..., :count] * s[:, None] @ vh[:, :count] - a).norm(dim=(1, 2)) / size
    skews = [
        (x @ x.mT - torch.eye(x.shape[1])).norm(dim=(1, 2)) / x.shape[1] ** 0.5 for x in (u.mT, vh)
    ]
    return torch.stack((residual, *skews)).amax(1)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (9, 4), (7, 16), (32, 32), (120, 5)], ids=str)
@pytest.mark.parametrize("kind", HARD)
def test_hard_matrices_within_four_times_lapack(kind, shape, dtype):
    matrices = HARD[kind](*shape).to(dtype)
    found = solver.svd(matrices, True, True)  # the kernel itself, with no second chance
    lapack = errors(matrices, *torch.linalg.svd(matrices)).clamp(min=torch.finfo(dtype).eps)
    assert (errors(matrices, *found) <= 4 * lapack).all()
    assert (found[1].diff() <= 0).all()
    assert (found[1] >= 0).all()
    assert_identical(solver.svd(matrices, False, False)[1], found[1])


@pytest.mark.parametrize("shape", [(3, 3), (12, 8), (100, 4), (16, 16)], ids=str)
@pytest.mark.parametrize("kind", ["graded columns", "graded rows", "ill-conditioned", "bidiagonal"])
def test_small_values_within_four_times_lapack(kind, shape):
    (m, n), matrices = shape, randn(500, *shape)
    if kind == "graded columns":
        matrices *= torch.logspace(0, -20, n)
    elif kind == "graded rows":
        matrices *= torch.logspace(0, -10, m)[:, None]
    elif kind == "bidiagonal":
        matrices = (3 * matrices).exp() ** (3 / n) * torch.ones(shape).triu().tril(1)
    else:
        matrices = with_singular_values(torch.logspace(0, -5, n).double().expand(500, -1), m, n)
    matrices = matrices.float()
    exact = torch.linalg.svdvals(matrices.double())
    with on_backend("numba"):
        found = ops.svdvals(matrices)
    ours, lapack = ((s / exact - 1).abs().mean(0) for s in (found, torch.linalg.svd(matrices).S))
    assert (ours <= 4 * lapack.clamp(min=2**-23)).all()


@pytest.mark.parametrize("scale", [1e-37, 1e-20, 1e30, 1e37])
def test_any_scale(scale, backend):
    matrices = with_singular_values(torch.arange(1.0, 5).double().expand(9, -1), 4, 4)
    (u, s, vh), (q, p) = (op((matrices * scale).float()) for op in (ops.svd, ops.polar))
    assert_near((u, s / scale, vh, q, p / scale), (*ops.svd(matrices), *ops.polar(matrices)), 3)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("op", [ops.svd, ops.polar, lambda a: (ops.svdvals(a),)])
def test_non_finite_matrix_gives_nan_for_itself_alone(op, value, backend):
    matrices = torch.randn(40, 5, 3)
    clean = op(matrices)
    matrices[7, 1, 2] = value
    for out, expected in zip(op(matrices), clean, strict=True):
        expected[7] = math.nan
        assert_identical(out, expected)


@pytest.mark.parametrize("op", [ops.svd, ops.svdvals, ops.polar])
def test_matrix_that_does_not_converge_still_gets_an_answer(op):
    matrices, run = torch.randn(6, 3, 3), Recording.__call__

    def fail_on_one(*arguments):
        return tuple(x.index_fill_(0, torch.arange(len(x))[2:3], math.nan) for x in run(*arguments))

    with on_backend("numba"):
        expected = op(matrices)
        with mock.patch.object(Recording, "__call__", fail_on_one):
            assert_near(op(matrices), expected)


def test_large_and_complex_matrices_go_to_torch():
    large, complex_ = torch.randn(2, 300, 70), torch.randn(3, 4, dtype=torch.complex64)
    with launches() as names:
        u, s, vh = ops.svd(large, full_matrices=False)
        assert_identical(ops.svdvals(complex_), torch.linalg.svdvals(complex_))
    assert not names
    assert_near(u * s[:, None] @ vh, large)
    assert (vh.amax(-1) > -vh.amin(-1)).all()


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
@pytest.mark.parametrize("values", [[5, 3, 2, 1], [5, 1, 1, 1], [5, 2, 0, 0]], ids=str)
def test_gradient_of_a_matrix_that_lapack_solves(values, scale):
    def top_direction(a):
        u, _, vh = ops.svd(a, full_matrices=False)
        return u[:, 0].outer(vh[0]) + vh[0]

    matrix, weights = with_singular_values(torch.tensor(values).double(), 140, 4), randn(140, 4)
    scaled = (scale * matrix).float().requires_grad_()
    with launches() as names:
        (found,) = torch.autograd.grad(top_direction(scaled), scaled, weights.float())
    assert names == ["_review"]
    right = torch.func.vjp(top_direction, matrix)[1](weights)[0]
    assert_near(found * scale, right, 30)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"A must be square matrices for rotation=True.*\(2, 3\)"):
        ops.polar(torch.zeros(2, 3), rotation=True)
    with pytest.raises(TypeError, match="A must have a floating"):
        ops.svd(torch.eye(2).long())
    with pytest.raises(TypeError, match="full_matrices must be a bool"):
        ops.svd(torch.eye(2), "reduced")


def rotations(count, dtype):
    return torch.matrix_exp((x := randn(count, 3, 3)) - x.mT).to(dtype)


@pytest.mark.parametrize("rank", [1, 2, 3], ids=["collinear", "planar", "solid"])
def test_alignment_and_its_gradient(rank, dtype, backend):
    points = (randn(300, 20, rank) @ rotations(300, torch.float64)[:, :rank]).to(dtype)
    targets = points @ rotations(300, dtype).mT
    rotation, _ = ops.polar(targets.mT @ points, rotation=True)
    assert_near(torch.linalg.det(rotation), torch.ones(300))
    assert_near(points @ rotation.mT, targets)

    # At the best rotation, its own change does not move the distance.
    noisy = (targets + 0.1 * torch.randn_like(targets)).requires_grad_()
    rotation, _ = ops.polar(noisy.mT @ points, rotation=True)
    distances = ((points @ r.mT - noisy).square().sum() for r in (rotation, rotation.detach()))
    assert_near(*(torch.autograd.grad(distance, noisy) for distance in distances), 30)


@pytest.mark.parametrize(
    "values", [[1, 1, 1], [2, 2, 1], [3, 1, 0], [1, 1, 0], [3, 2, -1]], ids=str
)
@pytest.mark.parametrize("turned", [False, True])
def test_gradient_of_a_rotation_at_repeated_and_zero_values(values, turned, backend):
    matrix = torch.tensor(values).double().diag()
    matrix = rotations(1, matrix.dtype) @ matrix @ rotations(1, matrix.dtype) if turned else matrix
    assert torch.autograd.gradcheck(lambda a: ops.polar(a, rotation=True), matrix.requires_grad_())
    with mlfast.use_backend("reference"):
        assert torch.autograd.gradcheck(
            lambda a: ops.polar(a, rotation=True), matrix, check_forward_ad=True, fast_mode=True
        )


def test_rotation_about_a_line_has_no_gradient(backend):
    matrices = torch.tensor([[1.0, 0, 0], [1, 1, 0]]).diag_embed().requires_grad_()
    (ops.polar(matrices, rotation=True)[0] * torch.randn(3, 3)).sum().backward()
    assert matrices.grad.isnan().any((1, 2)).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(4, 4), (6, 4), (4, 6)], ids=str)
@pytest.mark.parametrize("values", [[5, 1, 1, 1], [5, 2, 0, 0], [5, 2, 1, 0]], ids=str)
def test_gradients_at_repeated_values_are_right_or_nan(values, shape, backend):
    matrix = with_singular_values(torch.tensor(values).double(), *shape).requires_grad_()
    weights = randn(*shape)

    def top_triple(a):
        u, s, vh = ops.svd(a)
        return s[0] * u[:, 0].outer(vh[0])

    assert torch.autograd.gradcheck(top_triple, matrix)
    u, s, vh = ops.svd(matrix, full_matrices=False)
    (gradient,) = torch.autograd.grad(u * s @ vh, matrix, weights)
    assert (gradient.isnan() | gradient.isclose(weights)).all()


def test_gradient_of_the_rest_of_a_full_basis(backend):
    matrix = randn(6, 3).requires_grad_()
    assert torch.autograd.gradcheck(lambda a: (u := ops.svd(a).U[:, 3:]) @ u.T, matrix)
    (gradient,) = torch.autograd.grad(ops.svd(matrix).U[:, 4], matrix, randn(6))
    assert gradient.isnan().all()  # any basis of those three would do
