import math
from unittest import mock

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.kernels.cpu.eigh import leading, solver
from mlfast.kernels.cpu.recording import Recording
from mlfast.ops.pca import leading_pairs
from tests.accuracy import TOLERANCE, assert_identical, assert_near
from tests.backends import launches, on_backend
from tests.ops.samples import with_spectrum
from tests.ops.spectra import HARD_SPECTRA, assert_as_good_as_lapack, errors


@pytest.mark.kernel
@pytest.mark.parametrize("n", [2, 3, 8, 21, 64])
@pytest.mark.parametrize("spectrum", HARD_SPECTRA)
def test_hard_spectra_within_four_times_lapack(spectrum, n, dtype):
    matrices = HARD_SPECTRA[spectrum](n).to(dtype)
    # The kernel itself, with no second chance.
    assert_as_good_as_lapack(matrices, *solver.eigh(matrices))


@pytest.mark.parametrize("scale", [1e-37, 1e-20, 1e30, 1e37])
def test_any_scale(scale, backend):
    matrices = with_spectrum(torch.arange(1.0, 7).double().expand(9, -1))
    values, vectors = ops.eigh((matrices * scale).float())
    expected = ops.eigh(matrices)
    assert_near((values / scale, vectors), expected)


@pytest.mark.parametrize("n", [100, 1000])
def test_outer_product_of_a_long_vector(n):
    v = torch.randn(n)
    values, vectors = ops.eigh(v.outer(v))
    assert_near(values, torch.cat((torch.zeros(n - 1), v.dot(v)[None])))
    assert errors(v.outer(v), values, vectors).max() < 5e-6


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_matrix_gives_nan_for_itself_alone(value, backend):
    matrices = torch.randn(40, 5, 5)
    clean = ops.eigh(matrices)
    matrices[7, 3, 1] = value
    matrices[8, 1, 3] = value  # in the triangle that is not read
    for out, expected in zip(ops.eigh(matrices), clean, strict=True):
        expected[7] = math.nan
        assert_identical(out, expected)


@pytest.mark.parametrize("op", [ops.eigh, ops.eigvalsh, ops.expm])
def test_matrix_that_does_not_converge_still_gets_an_answer(op):
    matrices, run = torch.randn(6, 4, 4), Recording.__call__

    def fail_on_one(*arguments):
        results = run(*arguments)
        for result in results:
            result[2:3] = math.nan
        return results

    with on_backend("numba"):
        expected = op(matrices)
        with mock.patch.object(Recording, "__call__", fail_on_one):
            assert_near(op(matrices), expected)


def test_upper_triangle(backend):
    matrices = torch.randn(9, 4, 4)
    assert_near(ops.eigh(matrices, "U").eigenvalues, torch.linalg.eigvalsh(matrices.double(), "U"))


def test_tied_entries_do_not_leave_the_sign_to_rounding(backend):
    coupling = torch.rand(500, 1, 1) + 0.1
    _, vectors = ops.eigh(torch.eye(2) + coupling * torch.eye(2).flip(0))
    assert (vectors[:, 0] > 0).all()


@pytest.mark.kernel
def test_result_does_not_depend_on_the_rest_of_the_batch():
    matrices = torch.randn(210_000, 3, 3)
    with on_backend("numba"):
        chunks = zip(*map(ops.eigh, matrices.split(9_999)), strict=True)
        assert_identical(tuple(ops.eigh(matrices)), tuple(map(torch.cat, chunks)))


def test_gradient_beside_a_repeated_eigenvalue(backend):
    matrix = torch.tensor([1.0, 1, 1, 5]).diag().requires_grad_()
    ops.eigh(matrix).eigenvectors[0, -1].backward()
    expected = torch.zeros(4, 4)
    expected[0, 3] = expected[3, 0] = 0.5 / (5 - 1)
    assert_near(matrix.grad, expected)


def test_bfloat16_is_computed_in_float32(backend):
    values, _ = ops.eigh(torch.tensor([1.0, 2]).diag().bfloat16())
    assert_identical(values, torch.tensor([1.0, 2]).bfloat16())


def test_complex_input_goes_to_torch():
    matrix = torch.randn(3, 3, dtype=torch.complex64)
    assert_identical(ops.eigh(matrix).eigenvalues, torch.linalg.eigh(matrix).eigenvalues)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"A must be square.*\(2, 3\)"):
        ops.eigh(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="UPLO must be"):
        ops.eigh(torch.eye(2), "lower")
    with pytest.raises(TypeError, match="A must have a floating"):
        ops.eigh(torch.eye(2).long())


def test_status_and_values_alone(backend):
    matrices = torch.randn(3, 9, 9)
    matrices[1, 4, 2] = math.inf
    values, _, status = ops.eigh_ex(matrices)
    assert_identical(status, torch.tensor([0, 1, 0], dtype=torch.int32))
    assert_near(ops.eigvalsh(matrices), values)


@pytest.mark.kernel
@pytest.mark.parametrize("spectrum", HARD_SPECTRA)
def test_leading_pairs_of_hard_spectra(spectrum, dtype):
    matrices = HARD_SPECTRA[spectrum](45)[:2].to(dtype)
    with on_backend("numba") as names:
        values, rows = leading_pairs(matrices, 7)
    assert "_solve_reduced" in names
    a, bound = matrices.double(), TOLERANCE[dtype] * matrices.double().norm()
    assert (values - torch.linalg.eigvalsh(a).flip(1)[:, :7]).norm() <= bound
    assert (rows.double() @ a - values[..., None] * rows).norm() <= bound
    assert_near(rows @ rows.mT, torch.eye(7).expand(2, 7, 7))


@pytest.mark.kernel
@pytest.mark.parametrize("gap", [1, 1e-6, 1e-12])
@pytest.mark.parametrize(("n", "k"), [(2, 1), (37, 37), (100, 40)])
def test_leading_pairs_of_close_values_need_no_second_chance(n, k, gap):
    spectrum = 1 + gap * torch.arange(n).double()
    matrix = with_spectrum(spectrum)
    values, (rows,) = leading.leading_pairs(matrix[None], k)
    assert_near(values[0], spectrum.flip(0)[:k])
    assert_near((rows @ matrix, rows @ rows.T), (values.T * rows, torch.eye(k)))


def test_gradient_of_a_null_space(dtype, backend):
    matrix = with_spectrum(torch.tensor([0.0, 0, 0, 1, 2, 3]).double()).to(dtype).requires_grad_()
    null, rest = ops.eigh(matrix).eigenvectors.split(3, 1)
    losses = (null @ null.T, -rest @ rest.T)
    weights = torch.randn(6, 6, dtype=dtype)
    assert_near(*(torch.autograd.grad(x, matrix, weights, retain_graph=True) for x in losses), 30)


@pytest.mark.parametrize("op", [ops.eigvalsh, ops.expm])
def test_second_derivatives_are_right_or_loud(op):
    tied, apart = with_spectrum(torch.tensor([[1.0, 1, 2], [1, 1.5, 2]]).double())
    direction, zero = with_spectrum(torch.randn(3).double()), torch.zeros((), dtype=torch.float64)

    def along(matrix):
        return lambda step: op(matrix + step * direction).square().sum()

    assert torch.autograd.functional.hessian(along(tied), zero).isnan()
    assert_near(
        torch.func.hessian(along(apart))(zero),
        torch.autograd.functional.hessian(along(apart), zero),
        30,
    )
    with pytest.raises(NotImplementedError, match="jacrev"):
        torch.func.jacfwd(torch.func.jacfwd(along(apart)))(zero)


def derivatives(function, matrix, direction):
    """Along `direction`: in reverse mode, in forward mode, and by differentiating twice."""
    (gradient,) = torch.autograd.grad(function(matrix.requires_grad_()), matrix)
    twice = torch.autograd.functional.jvp(function, matrix.detach(), direction)[1]
    with mlfast.use_backend("reference"):
        forward = torch.func.jvp(function, (matrix.detach(),), (direction,))[1]
    return torch.stack(((gradient * direction).sum(), forward, twice))


def symmetric(n, dtype):
    matrix = torch.randn(n, n, dtype=dtype)
    return matrix + matrix.T


TIES = {
    "identity": lambda: torch.eye(4).double(),
    "diagonal": lambda: torch.tensor([3.0, 3, 2, 5]).double().diag(),
    "rotated": lambda: with_spectrum(torch.tensor([1.0, 1, 1, 5]).double()),
    "beside a large one": lambda: torch.tensor([2.0, 2, 3, 40]).double().diag(),
    "nearly": lambda: with_spectrum(torch.tensor([1.0, 1 + 1e-15, 2, 5], dtype=torch.float64)),
}


@pytest.mark.parametrize("weighting", ["random", "ones", "one entry"])
@pytest.mark.parametrize("name", TIES)
@pytest.mark.parametrize(("scalar", "op"), [(torch.rsqrt, ops.invsqrtm), (torch.log, ops.logm)])
def test_function_written_by_hand_is_right_or_nan(scalar, op, name, weighting, dtype, backend):
    matrix, direction = TIES[name]().to(dtype), symmetric(4, dtype)
    weights = symmetric(4, dtype) if weighting == "random" else torch.ones_like(matrix)
    if weighting == "one entry":
        weights = torch.eye(4, dtype=dtype)[0].outer(torch.eye(4, dtype=dtype)[1])

    def by_hand(a):
        values, vectors = ops.eigh(a)
        return (vectors * scalar(values) @ vectors.T * weights).sum()

    right = derivatives(lambda a: (op(a) * weights).sum(), matrix, direction)[0]
    found = derivatives(by_hand, matrix, direction)
    assert (found.isnan() | found.isclose(right, rtol=1e-3, atol=1e-4)).all(), (found, right)


@pytest.mark.parametrize("turned", [False, True])
def test_projector_and_top_pair_stay_finite(turned, dtype, backend):
    spectrum = torch.tensor([1.0, 1, 1, 5]).double()
    matrix = (with_spectrum(spectrum) if turned else spectrum.diag()).to(dtype)
    direction, weights = symmetric(4, dtype), symmetric(4, dtype)

    def projector(a, columns):
        vectors = ops.eigh(a).eigenvectors[:, columns]
        return (vectors @ vectors.T * weights).sum()

    def top_pair(a):
        values, vectors = ops.eigh(a)
        return values[3] + vectors[:, 3] @ weights @ vectors[:, 3]

    top = torch.linalg.eigh(matrix).eigenvectors[:, 3]
    turn = (direction @ top - top * (top @ direction @ top)) / (5 - 1)
    right = (2 * top @ weights @ turn).expand(3)
    assert_near(derivatives(lambda a: projector(a, slice(3, 4)), matrix, direction), right, 300)
    found = derivatives(lambda a: -projector(a, slice(3)), matrix, direction)
    assert_near(found[0], right[0], 300)
    assert found[1:].isnan().all()  # in forward mode, from the vectors that the direction splits
    assert_near(derivatives(top_pair, matrix, direction), right + top @ direction @ top, 300)


def test_one_vector_of_a_repeated_eigenvalue_has_no_gradient(backend):
    matrices = with_spectrum(torch.tensor([[1.0, 1, 5], [1, 2, 5], [1, 3, 5]]).double())
    vectors = ops.eigh(matrices.requires_grad_()).eigenvectors
    (vectors[..., 0] * torch.randn(3)).sum().backward()
    assert matrices.grad.isnan().any((1, 2)).tolist() == [True, False, False]


def test_small_eigenvalues_are_not_tied_by_a_large_one(backend):
    matrix, direction = torch.tensor([1.0, 2, 1e9]).diag(), symmetric(3, torch.float32)
    ours, stock = (
        derivatives(lambda a, eigh=eigh: eigh(a)[1][0, 1] * eigh(a)[1][1, 1], matrix, direction)
        for eigh in (ops.eigh, torch.linalg.eigh)
    )
    assert_near(ours, stock)


def test_sum_of_repeated_eigenvalues_has_its_derivative():
    def trace(a):
        return ops.eigvalsh(a).sum()

    matrix, direction = torch.eye(3), symmetric(3, torch.float32)
    with mlfast.use_backend("reference"):
        for function in (trace, torch.compile(trace, fullgraph=True, backend="aot_eager")):
            (gradient,) = torch.autograd.grad(function(matrix.requires_grad_()), matrix)
            assert_near(gradient, torch.eye(3))
    assert_near(torch.func.jvp(trace, (matrix,), (direction,))[1], direction.trace())


@pytest.mark.parametrize(
    ("op", "shape", "kernels"),
    [
        (lambda a: ops.eigh(a)[1], (99, 5, 5), ["_solve_group", "_eigh_gradient"]),
        (ops.expm, (99, 5, 5), ["_apply_to_group", "_function_gradient"]),
        (ops.covariance, (99, 9, 5), ["_small_group", "_small_gradient"]),
        (ops.covariance, (2, 99, 40), ["_scatter_part", "_moments_gradient"]),
        (lambda x: ops.pca(x, 2)[0], (99, 9, 5), ["_components_of_group", "_components_gradient"]),
        (lambda a: ops.svd(a)[0], (99, 5, 5), ["_svd_of_group", "_svd_gradient"]),
        (lambda a: ops.polar(a)[0], (99, 5, 5), ["_polar_of_group", "_polar_gradient"]),
    ],
)
def test_each_pass_is_one_kernel(op, shape, kernels):
    with launches() as names:
        op(torch.randn(shape, requires_grad=True)).sum().backward()
    assert names == kernels
