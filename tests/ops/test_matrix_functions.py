import functools

import pytest
import torch

from mlfast import ops
from tests.accuracy import assert_near
from tests.backends import on_backend
from tests.ops.samples import with_spectrum

FUNCTIONS = [
    ops.sqrtm,
    ops.invsqrtm,
    ops.logm,
    ops.expm,
    functools.partial(ops.clamp_eigenvalues, min=1.5),
]


def test_gradient_of_the_root_of_the_identity(backend):
    identity = torch.eye(3, requires_grad=True)
    ops.sqrtm(identity)[0, 1].backward()
    assert_near(identity.grad, torch.tensor([[0, 0.25, 0], [0.25, 0, 0], [0, 0, 0]]))


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-4])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradient_at_and_near_repeated_eigenvalues(function, gap, backend):
    matrix = with_spectrum(torch.tensor([1, 1 + gap, 2, 2, 2 + gap], dtype=torch.float64))
    assert torch.autograd.gradcheck(function, matrix.requires_grad_())
    single, weights = matrix.detach().float().requires_grad_(), torch.randn(5, 5)
    gradients = (torch.autograd.grad((function(a) * weights).sum(), a) for a in (single, matrix))
    assert_near(*gradients)


def test_root_of_a_singular_matrix(backend):
    factor = torch.randn(20, 6, 2)
    matrices = factor @ factor.mT
    root = ops.sqrtm(matrices)
    assert_near(root @ root, matrices)


@pytest.mark.parametrize("function", FUNCTIONS[:3])
def test_matrix_outside_the_domain_gives_nan_for_itself_alone(function):
    matrices = with_spectrum(torch.tensor([[1.0, 2], [-1, 2]]).double())
    assert function(matrices).isnan().all((1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("position", [0, 2, 4])
@pytest.mark.parametrize("whole", [False, True], ids=["its block", "all of it"])
def test_gradient_of_the_root_beside_a_constant_column(position, whole, dtype, backend):
    moving, weights = torch.randn(30, 4, dtype=dtype).requires_grad_(), torch.randn(5, 5)
    others = [index for index in range(5) if index != position]
    if not whole:
        weights[position] = weights[:, position] = 0
    padded = torch.cat((moving[:, :position], torch.ones(30, 1), moving[:, position:]), 1)
    losses = (
        (ops.sqrtm(ops.covariance(padded)) * weights).sum(),
        (ops.sqrtm(ops.covariance(moving)) * weights[others][:, others]).sum(),
    )
    ours, right = (torch.autograd.grad(loss, moving)[0] for loss in losses)
    torch.testing.assert_close(ours, right, rtol=1e-3, atol=1e-4)


def test_gradient_of_the_root_of_a_covariance_of_few_rows(backend):
    x = torch.randn(20, 4, 9, dtype=torch.float64, requires_grad=True)
    ours = ops.sqrtm(ops.covariance(x)).diagonal(0, 1, 2).sum()
    right = torch.linalg.svdvals(x - x.mean(1, keepdim=True))[:, :3].sum() / 3**0.5
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x) for y in (ours, right)), rtol=0, atol=1e-6
    )


def test_slope_of_the_root_at_zero_is_infinite_there_alone():
    matrix = torch.tensor([0.0, 4]).diag().requires_grad_()
    ops.sqrtm(matrix).sum().backward()
    assert matrix.grad.tolist() == [[torch.inf, 0.5], [0.5, 0.25]]


@pytest.mark.parametrize(
    "values", [[1e-42, 1e-41], [1e37, 3e38], [-200, -90], [1, 88.5], [0, 0]], ids=str
)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_kernel_at_the_ends_of_the_range(function, values):
    matrix, results = torch.tensor(values).float().diag().requires_grad_(), []
    for name in ("numba", "reference"):
        with on_backend(name):
            out = function(matrix)
            results.append((out, *torch.autograd.grad(out, matrix, torch.full((2, 2), 0.5))))
    for ours, reference in zip(*results, strict=True):
        assert ours.isfinite().all() == reference.isfinite().all()
        if reference.isfinite().all():
            torch.testing.assert_close(ours, reference, rtol=1e-5, atol=1e-40)
