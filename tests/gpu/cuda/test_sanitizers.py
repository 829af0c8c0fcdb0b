"""The CUDA sources on the host, under the address and thread sanitizers."""

import math
import subprocess

import pytest
import torch

import mlfast
from mlfast.kernels.eigh_sign import TIE_IN_EPS
from mlfast.kernels.gpu.eigh import MOST_FEATURES
from mlfast.ops.covariance import observations
from tests.accuracy import EIGENVECTOR_SLACK, assert_identical, assert_near
from tests.gpu.cuda import host
from tests.ops.samples import randn
from tests.ops.spectra import HARD_SPECTRA, KERNEL_SIZES, assert_as_good_as_lapack

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    return lambda sanitizer: host.build_driver(host.shared_folder(tmp_path_factory), sanitizer)


@pytest.fixture(params=host.SANITIZERS)
def run_kernel(request, drivers):
    def run(kernel, sizes, inputs, output_shapes):
        dtype = inputs[0].dtype
        words = kernel, str(dtype).removeprefix("torch."), TIE_IN_EPS, *sizes
        data = b"".join(tensor.numpy().tobytes() for tensor in inputs)
        command = [drivers(request.param), *map(str, words)]
        result = subprocess.run(command, input=data, capture_output=True, check=False)
        assert result.returncode == 0, result.stderr.decode()[:4000]
        outputs = torch.frombuffer(bytearray(result.stdout), dtype=dtype)
        pieces = outputs.split([math.prod(shape) for shape in output_shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, output_shapes, strict=True)]

    return run


@pytest.mark.parametrize(
    ("sanitizer", "fault", "message"),
    [
        ("address", "overflow", "heap-buffer-overflow"),
        ("address", "divergence", "wait in different calls"),
        ("thread", "race", "data race"),
    ],
)
def test_planted_fault_is_found(drivers, sanitizer, fault, message):
    result = subprocess.run(
        [drivers(sanitizer), fault], capture_output=True, text=True, check=False
    )
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize("n", KERNEL_SIZES)
def test_eigh_of_hard_spectra(run_kernel, n, dtype):
    # Unlike neighbours, so that a warp's teams finish at different times. The last warp is ragged.
    finite = torch.stack([make(n)[:2] for make in HARD_SPECTRA.values()], 1).flatten(0, 1).to(dtype)
    broken = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)[:, None, None]
    matrices = torch.cat((broken.expand(-1, n, n), finite))
    shape = matrices.shape

    values, rows = run_kernel("eigh", shape[:2], [matrices], [shape[:2], shape])
    assert_as_good_as_lapack(finite, values[3:], rows[3:].mT)
    assert values[:3].isnan().all()
    assert rows[:3].isnan().all()
    assert_identical(run_kernel("eigvalsh", (5, n), [matrices[:5]], [(5, n)])[0], values[:5])


@pytest.mark.parametrize("d", range(1, MOST_FEATURES + 1))
def test_pca(run_kernel, d, dtype):
    batch, n, k = 35, 27, max(1, d - 1)
    x, weights = (randn(batch, n, d) * 3.0 ** torch.arange(d)).to(dtype), torch.rand(batch, n)
    data = observations(x, weights, 1)
    inputs = x, data.shares, data.origin(), data.divisors()
    results = run_kernel("pca", (batch, n, d, k), inputs, [(batch, k, d), (batch, k), (batch, d)])
    with mlfast.use_backend("reference"):
        assert_near(results, mlfast.ops.pca(x.double(), k, weights=weights), EIGENVECTOR_SLACK)
