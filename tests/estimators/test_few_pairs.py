from unittest import mock

import pytest
import torch

from mlfast.estimators import few_pairs as module
from mlfast.estimators.few_pairs import few_pairs
from tests.accuracy import assert_identical
from tests.backends import launches, thread_count
from tests.ops.samples import with_spectrum

N = 419  # no multiple of a vector or a tile
_RANKS = torch.arange(N, dtype=torch.float64)
SPECTRA = {
    "falling": 1 / (1 + _RANKS),
    "graded": 0.1**_RANKS,
    "flat": 2 - (_RANKS / N) ** (2 / 3),
    "all alike": torch.ones(N),
    "zero": torch.zeros(N),
    "rank two": _RANKS < 2,
    "more copies than a block": 1 / (1 + (_RANKS - 7).clamp(min=0)),
    "indefinite": (-1) ** _RANKS / (1 + _RANKS),
    "huge": 1e30 / (1 + _RANKS),
    "tiny": 1e-30 / (1 + _RANKS),
}


def assert_leading(found, matrix, spectrum):
    (values, rows), k = (part.double() for part in found), len(found[0])
    bound = (1e-5 if matrix.dtype == torch.float32 else 1e-10) * spectrum.abs().max()
    assert (values - spectrum.sort(descending=True).values[:k]).abs().max() <= bound
    assert (rows @ matrix.double() - values[:, None] * rows).norm(dim=1).max() <= 2 * bound
    assert (rows @ rows.T - torch.eye(k)).abs().max() <= 100 * torch.finfo(matrix.dtype).eps


@pytest.mark.parametrize("k", [1, 3, 10])
@pytest.mark.parametrize("name", SPECTRA)
def test_iteration_finds_the_largest_pairs(name, k, dtype, backend):
    spectrum = SPECTRA[name].double()
    matrix = with_spectrum(spectrum).to(dtype)
    with mock.patch.object(module, "leading_pairs", wraps=module.leading_pairs) as direct:
        found = few_pairs(matrix, k, 1e-5 if dtype == torch.float32 else 1e-10)
    assert_leading(found, matrix, spectrum)
    if name not in ("flat", "zero"):
        assert all(call.args[0] is not matrix for call in direct.call_args_list)


def test_a_diagonal_matrix_whose_krylov_space_ends(backend):
    spectrum = (_RANKS < 9).double() + (_RANKS < 2)
    assert_leading(few_pairs(spectrum.diag(), 12, 1e-10), spectrum.diag(), spectrum)


def test_too_flat_a_spectrum_is_solved_directly():
    spectrum = 1 - (_RANKS / N) ** 2
    matrix = with_spectrum(spectrum)
    with launches() as names:
        assert_leading(few_pairs(matrix, 4, 1e-10), matrix, spectrum)
    assert names[0] == "_multiply_part"
    assert names[-1] == "_transform_back"


def test_any_number_of_threads():
    matrix = with_spectrum(SPECTRA["falling"]).float()
    with thread_count(1):
        alone = few_pairs(matrix, 3, 1e-5)[0]
    with thread_count(4):
        assert_identical(few_pairs(matrix, 3, 1e-5)[0], alone)
