"""Very large inputs, very many calls, and requests that cannot fit."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import mlfast
from benchmarks.race import resident_bytes
from mlfast import ops
from mlfast.models import MLP, RBM
from tests.accuracy import assert_near
from tests.backends import on_backend
from tests.ops.calls import make, run, values_and_gradients
from tests.ops.samples import OPS
from tests.training.helpers import blobs, quiet


def test_more_than_two_to_the_31_elements():
    block = torch.randint(256, (4096, 64), dtype=torch.uint8)
    pixels = block.repeat(2**31 // block.numel() + 1, 1)
    pixels[-len(block) :] = 0  # the rows past 2³¹ count
    share = 1 - len(block) / len(pixels)
    mean = share * block.double().mean(0)
    expected = share * block.double().T @ block.double() / len(block) - mean.outer(mean)
    with on_backend("numba"):
        assert_near(ops.covariance(pixels, correction=0), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_calls():
    cases = [(op, *make(op, dtype=torch.float32, grad=True)) for op in OPS]

    def footprint_after(calls):
        with mlfast.use_backend("numba"):
            for call in range(calls):
                (run if call % 5 else values_and_gradients)(*cases[call % len(cases)])
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return resident_bytes("VmRSS"), len(gc.get_objects())

    before, after = footprint_after(500), footprint_after(10_000)
    assert after[0] - before[0] < 2 << 20
    assert after[1] - before[1] < 100


def decompose(rows):
    with on_backend("numba"):
        return ops.eigh(ops.covariance(torch.stack(rows)))


def test_spawned_loader_workers():
    clouds = torch.randn(8, 30, 3)
    settings = {"num_workers": 2, "multiprocessing_context": "spawn", "timeout": 120}
    loader = DataLoader(clouds, 4, collate_fn=decompose, **settings)
    assert_near(list(loader), [decompose(list(half)) for half in clouds.split(4)])


def test_eight_threads_train_at_once():
    data, models = blobs(), [MLP(4, 60, 3) for _ in range(9)]

    def train(model):
        model.load_state_dict(start)
        quiet(model, batch_size=None).fit(data)
        return list(model.parameters())

    start = {key: value.clone() for key, value in models[0].state_dict().items()}
    with ThreadPoolExecutor(8) as pool:
        assert_near(list(pool.map(train, models[1:])), [train(models[0])] * 8)


def endless(*shape):
    return torch.rand(()).expand(shape)


TOO_LARGE = {
    "covariance": lambda: ops.covariance(endless(3, 10**7)),
    "pca": lambda: ops.pca(endless(10**7, 10**7), 2),
    "eigh": lambda: ops.eigh(endless(10**11, 8, 8)),
    "sqrtm": lambda: ops.sqrtm(endless(10**7, 10**7)),
    "conv2d_relu": lambda: ops.conv2d_relu(endless(10**5, 1, 1000, 1000), endless(999, 1, 3, 3)),
    "nearest_neighbors": lambda: ops.nearest_neighbors(endless(10**7, 2), 10**6),
    "RBM.sample": lambda: RBM(1000, 10).sample(10**11),
    "PCA": lambda: mlfast.PCA(2, svd_solver="full").fit(endless(10**7, 10**7)),
    "TSNE": lambda: mlfast.TSNE(method="exact").fit(endless(10**7, 2)),
    "UMAP": lambda: mlfast.UMAP(10**6).fit(endless(10**7, 2)),
    "KernelPCA": lambda: mlfast.KernelPCA(2).fit(torch.rand(10**7, 1)),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_cannot_fit_is_refused(name):
    with pytest.raises(MemoryError, match=r"needs at least .* GiB, and this machine has"):
        TOO_LARGE[name]()
