"""Derivatives at repeated eigenvalues and singular values are right or NaN, however regular the
matrix and the loss are."""

import itertools

import pytest
import torch

import mlfast
from mlfast import ops
from tests.accuracy import assert_near
from tests.backends import on_backend

# Each has the eigenvalue 1 twice or more, where the logarithm is exactly 0.
REGULAR = {
    "identity": torch.eye(4),
    "diagonal": torch.tensor([1.0, 1, 2, 5]).diag(),
    "blocks": torch.block_diag(*[torch.tensor([[2.0, 1], [1, 2]])] * 2),
    "all alike": torch.eye(4) + 1,
}


def sparse_weights(m, n):
    """Every matrix with one entry of 1, or with a 1 and a -1."""
    single = torch.eye(m * n).view(-1, m, n)
    return torch.stack([*single, *(a - b for a, b in itertools.combinations(single, 2))])


def gradients(function, matrix, weights):
    matrices = matrix.expand(len(weights), *matrix.shape).clone().requires_grad_()
    return torch.autograd.grad(function(matrices), matrices, weights.to(matrix))[0]


def assert_right_or_nan(found, right, atol=1e-4):
    assert (found.isnan() | found.isclose(right.to(found), 1e-3, atol)).all()


def logarithm_by_hand(a):
    values, vectors = ops.eigh(a)
    return vectors * values.log().unsqueeze(-2) @ vectors.mT


@pytest.mark.parametrize("name", REGULAR)
def test_function_that_is_zero_at_the_repeated_value(name, dtype, backend):
    matrix, weights = REGULAR[name].to(dtype), sparse_weights(4, 4)
    right = gradients(ops.logm, matrix, weights)
    assert_right_or_nan(gradients(logarithm_by_hand, matrix, weights), right)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_in_half_precision(half):
    matrix, weights = REGULAR["diagonal"], sparse_weights(4, 4)[:16]
    right = gradients(ops.logm, matrix, weights)
    assert_right_or_nan(gradients(logarithm_by_hand, matrix.to(half), weights), right, atol=0.02)


def test_compiled_eigh_gets_zeros_for_what_is_unused(backend):
    solve = torch.compile(ops.eigh, fullgraph=True, backend="aot_eager")
    matrix = REGULAR["diagonal"].clone().requires_grad_()
    values, vectors = solve(matrix)
    assert torch.autograd.grad(vectors[0, 3], matrix)[0].isfinite().all()
    values, vectors = solve(matrix)
    assert torch.autograd.grad((vectors * values.log() @ vectors.T)[0, 1], matrix)[0].isnan().any()


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (3, 4)], ids=str)
@pytest.mark.parametrize("values", [[2, 0, 0], [2, 1, 0], [2, 1, 1], [0, 0, 0]], ids=str)
def test_matrix_put_together_from_its_svd(values, shape, dtype, backend):
    def rebuilt(a):
        u, s, vh = ops.svd(a, full_matrices=False)
        return u * (s**3 - s).unsqueeze(-2) @ vh  # which is 0 at 0 and at 1

    matrix, weights = torch.eye(*shape, dtype=dtype), sparse_weights(*shape)
    matrix.diagonal().copy_(torch.tensor(values))
    right = gradients(lambda a: a @ a.mT @ a - a, matrix, weights)
    assert_right_or_nan(gradients(rebuilt, matrix, weights), right)


@pytest.mark.parametrize("columns", [3, 30])
def test_function_of_principal_components(columns, dtype, backend):
    def logarithm(x):
        components, variances, _ = ops.pca(x, 3)
        return (components.mT * variances.log().unsqueeze(-2) @ components)[:, :3, :3]

    axes = torch.tensor([2.0, 2, 6]).diag()
    x = torch.zeros(9, columns, dtype=dtype)  # with variances 1, 1 and 9
    x[:6, :3] = torch.cat((axes, -axes))
    weights = sparse_weights(3, 3)
    right = gradients(lambda x: ops.logm(ops.covariance(x[..., :3])), x, weights)
    assert_right_or_nan(gradients(logarithm, x, weights), right)


def test_only_tied_vectors_that_autograd_follows_are_roughened(dtype, backend):
    matrices = torch.stack([REGULAR["diagonal"], torch.arange(4.0).diag()]).to(dtype)
    plain = ops.eigh(matrices).eigenvectors
    assert plain.abs().sum(-1).eq(1).all()
    followed = ops.eigh(matrices.requires_grad_()).eigenvectors
    assert (followed != plain).any(-2).tolist() == [[True, True, False, False], [False] * 4]
    assert (followed - plain).abs().max() <= 5 * torch.finfo(dtype).eps


def test_one_large_matrix_whose_values_all_but_repeat():
    values = torch.arange(1.0, 31)
    values[1] = values[0].nextafter(values[1])
    matrix, weights = values.diag(), torch.zeros(1, 30, 30)
    weights[0, 0, 1] = 1
    with on_backend("numba") as names:
        found = gradients(logarithm_by_hand, matrix, weights)
    assert "roughen_rows" in names
    assert_right_or_nan(found, gradients(ops.logm, matrix.double(), weights))


def forward_modes(function, matrix, direction):
    with mlfast.use_backend("reference"):
        yield torch.func.jvp(function, (matrix,), (direction,))[1]
    yield torch.autograd.functional.jvp(function, matrix, direction)[1]


@pytest.mark.parametrize(
    "vectors",
    [
        lambda a: ops.eigh(a).eigenvectors,
        lambda a: ops.svd(a).U.flip(1),
        lambda a: ops.svd(a).Vh.T.flip(1),
    ],
    ids=["eigh", "left", "right"],
)
def test_forward_mode_has_no_derivative_of_a_vector_that_jumps(vectors):
    direction = torch.randn(4, 4)
    for change in forward_modes(vectors, REGULAR["diagonal"], direction + direction.T):
        assert change.isnan().any(0).tolist() == [True, True, False, False]


def test_forward_mode_follows_a_null_space_that_stays_one(dtype):
    def projector(x):
        null = ops.eigh(x.T @ x).eigenvectors[:, :3]
        return null @ null.T

    x, direction = torch.randn(2, 2, 5, dtype=dtype)
    right = torch.func.jvp(lambda x: -x.T @ (x @ x.T).inverse() @ x, (x,), (direction,))[1]
    assert_near(torch.func.jvp(projector, (x,), (direction,))[1], right, 100)
