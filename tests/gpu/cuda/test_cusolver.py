"""The path of the matrices that are too large for our kernel. Its logic also runs on LAPACK."""

import math
import sys
from unittest import mock

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.ops import cusolver
from tests.accuracy import EIGENVECTOR_SLACK, assert_near
from tests.ops.samples import with_spectrum


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def through_cusolver(request):
    as_on_a_gpu = {"_linalg": lambda a: cusolver, "is_readily_finite": lambda a: False}

    def call(op, matrices):
        with (
            mock.patch.dict(vars(sys.modules["mlfast.ops.eigh"]), as_on_a_gpu),
            mlfast.use_backend("reference"),
        ):
            return op(matrices.to(request.param))

    return call


def matrices_and_solution(*shape):
    matrices = with_spectrum(torch.arange(1.0, shape[-1] + 1).double().expand(shape))
    with mlfast.use_backend("reference"):
        return matrices, ops.eigh(matrices)


def test_long_batch_is_solved_in_chunks(through_cusolver):
    matrices, expected = matrices_and_solution(4, 10_001, 3)
    matrices[3, 9000, 1, 0] = expected[0][3, 9000] = expected[1][3, 9000] = math.nan
    with mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as solver:
        values, vectors = through_cusolver(ops.eigh, matrices)
    assert max(len(call.args[0]) for call in solver.call_args_list) == 8192
    assert vectors.mT.is_contiguous()
    assert_near((values, vectors), expected)
    assert_near(through_cusolver(ops.eigvalsh, matrices), expected[0])


@pytest.mark.parametrize("scale", [1e-20, 1, 1e30])
def test_any_scale(through_cusolver, scale):
    matrices, expected = matrices_and_solution(3, 40)
    values, vectors = through_cusolver(ops.eigh, (matrices * scale).float())
    assert_near((values / scale, vectors), expected, EIGENVECTOR_SLACK)


def test_zero_and_complex_matrices(through_cusolver):
    assert not through_cusolver(ops.eigvalsh, torch.zeros(40, 40)).any()
    matrices = torch.randn(2, 5, 5, dtype=torch.complex128)
    assert_near(through_cusolver(ops.eigh, matrices)[0], torch.linalg.eigvalsh(matrices))


def test_compiles_and_has_derivatives(through_cusolver):
    def function(matrices):
        return ops.eigh((matrices + matrices.mT) / 2)

    def check(matrices):
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_near(compiled(matrices), function(matrices))
        assert_near(torch.vmap(function)(matrices), function(matrices))
        return torch.autograd.gradcheck(function, matrices.requires_grad_(), check_forward_ad=True)

    assert through_cusolver(check, matrices_and_solution(2, 3)[0])


def test_complex_matrices_get_torchs_gradient(through_cusolver):
    noise = torch.randn(2, 4, 4, dtype=torch.complex128, requires_grad=True)

    def slope(values):
        return torch.autograd.grad(values.cpu().exp().sum(), noise)[0]

    found = slope(through_cusolver(ops.eigh, noise + noise.mH)[0])
    torch.testing.assert_close(found, slope(torch.linalg.eigh(noise + noise.mH)[0]))
