"""The CUDA eigensolver through the public ops, on the host's shim and on a GPU."""

import math

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.kernels.gpu.eigh import LARGEST_MATRIX, eigh
from tests.accuracy import EIGENVECTOR_SLACK, assert_identical, assert_near
from tests.backends import launches, on_backend
from tests.ops.samples import with_spectrum
from tests.ops.spectra import HARD_SPECTRA, KERNEL_SIZES, assert_as_good_as_lapack

THREAD_AND_TEAM = [5, 12]


@pytest.fixture
def solve(kernel_device):
    def on_kernel(matrices, op=ops.eigh):
        with on_backend("cuda"):
            return [result.cpu() for result in op(matrices.to(kernel_device))]

    return on_kernel


def well_separated(batch, n):
    return with_spectrum(torch.arange(1.0, n + 1).double().expand(batch, -1))


def test_sizes(solve, dtype):
    for n in range(1, LARGEST_MATRIX + 1):
        matrices = well_separated(3, n).to(dtype)
        with mlfast.use_backend("reference"):
            expected = ops.eigh(matrices.double())
        assert_near(solve(matrices), expected, EIGENVECTOR_SLACK)


@pytest.mark.parametrize("n", KERNEL_SIZES)
def test_hard_spectra_within_four_times_lapack(solve, n, dtype):
    for make in HARD_SPECTRA.values():
        matrices = make(n)[:8].to(dtype)
        assert_as_good_as_lapack(matrices, *solve(matrices))


@pytest.mark.parametrize("n", THREAD_AND_TEAM)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *((torch.float32, scale) for scale in (1e-37, 1e-20, 1e30, 2.5e37)),
        *((torch.float64, scale) for scale in (1e-306, 1e307)),
    ],
    ids=str,
)
def test_any_scale(solve, n, dtype, scale):
    matrices = well_separated(9, n)
    values, vectors = solve((matrices * scale).to(dtype))
    assert_near((values / scale, vectors), solve(matrices))


@pytest.mark.parametrize("n", THREAD_AND_TEAM)
def test_extreme_diagonals_are_exact(solve, n, dtype):
    number = torch.finfo(dtype)
    for entry in (number.max, number.tiny * number.eps):
        values, vectors = solve(entry * torch.eye(n, dtype=dtype))
        assert_identical(values, torch.full_like(values, entry))
        assert_identical(vectors, torch.eye(n, dtype=dtype))


@pytest.mark.parametrize("n", THREAD_AND_TEAM)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_matrix_gets_nan_and_a_status_for_itself_alone(solve, n, value):
    matrices = torch.randn(40, n, n)
    expected = solve(matrices, ops.eigh_ex)
    matrices[7, 3, 1] = value
    matrices[8, 1, 3] = value  # in the triangle that is not read
    expected[0][7], expected[1][7], expected[2][7] = math.nan, math.nan, 1
    assert_identical(solve(matrices, ops.eigh_ex), expected)


def test_tied_entries_do_not_leave_the_sign_to_rounding(solve):
    coupling = torch.rand(500, 1, 1) + 0.1
    _, vectors = solve(torch.eye(2) + coupling * torch.eye(2).flip(0))
    assert (vectors[:, 0] > 0).all()


@pytest.mark.parametrize(("batch", "n"), [(210_000, 3), (70, 12), (11, 30)])
def test_result_does_not_depend_on_the_rest_of_the_batch(solve, batch, n):
    matrices = torch.randn(batch, n, n)
    chunks = zip(*map(solve, matrices.chunk(11)), strict=True)
    assert_identical(solve(matrices), list(map(torch.cat, chunks)))


def test_size_without_a_kernel_is_refused(kernel_device):
    matrices = torch.zeros(1, LARGEST_MATRIX + 1, LARGEST_MATRIX + 1, device=kernel_device)
    with pytest.raises(RuntimeError, match="too large"), mlfast.use_backend("cuda"):
        ops.eigh(matrices)
    with pytest.raises(ValueError, match="no kernel for size 33"):
        eigh(matrices)


@pytest.mark.gpu
def test_allocates_only_its_results():
    matrices = torch.randn(210_000, 3, 3, device="cuda")
    ops.eigh(matrices[:1])  # the kernel's trial
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with launches("cuda") as names:
        results = ops.eigh(matrices)
    assert names == ["eigh"]
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == len(results)
