import math
from unittest import mock

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.kernels.cpu.eigh import solver
from mlfast.kernels.cpu.eigh.leading import leading_pairs
from tests.accuracy import TOLERANCE, assert_identical, assert_near
from tests.backends import on_backend
from tests.ops.samples import with_spectrum
from tests.ops.spectra import HARD_SPECTRA, assert_as_good_as_lapack, errors


@pytest.mark.kernel
@pytest.mark.parametrize("n", [2, 3, 8, 21, 64])
@pytest.mark.parametrize("spectrum", HARD_SPECTRA)
def test_hard_spectra_within_four_times_lapack(spectrum, n, dtype):
    matrices = HARD_SPECTRA[spectrum](n).to(dtype)
    values, rows = solver.eigh(matrices)  # the kernel itself, with no second chance
    assert_as_good_as_lapack(matrices, values, rows.mT)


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


def test_matrix_that_does_not_converge_still_gets_an_answer():
    matrices = torch.randn(6, 4, 4)
    values, rows = solver.eigh(matrices)
    expected = values.clone(), rows.mT.clone()
    values[2] = rows[2] = math.nan
    with (
        mock.patch.object(solver, "eigh", return_value=(values, rows)),
        mlfast.use_backend("numba"),
    ):
        assert_near(ops.eigh(matrices), expected)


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
    values, rows = leading_pairs(matrices, 7)
    a, bound = matrices.double(), TOLERANCE[dtype] * matrices.double().norm()
    assert (values - torch.linalg.eigvalsh(a).flip(1)[:, :7]).norm() <= bound
    assert (rows.double() @ a - values[..., None] * rows).norm() <= bound
    assert_near(rows @ rows.mT, torch.eye(7).expand(2, 7, 7))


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
