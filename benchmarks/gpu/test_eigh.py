import pytest
import torch

from benchmarks.gpu.meters import DEVICE, EAGER
from benchmarks.gpu.peers import XsyevBatched, same_matrices, torch_eigh
from benchmarks.race import OURS, race
from mlfast import ops

pytestmark = pytest.mark.gpu

TARGETS = {(200_000, 3): 8, (100_000, 8): 8, (32_768, 16): 4, (16_384, 32): 2, (128, 32): None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("batch", "n"), TARGETS)
def test_eigh(benchmark, batch, n, dtype):
    noise = torch.randn(batch, n, n, dtype=dtype, device=DEVICE)
    matrices = noise + noise.mT
    cusolver = XsyevBatched(matrices)
    contenders = {
        OURS: lambda: ops.eigh(matrices),
        "cusolverDnXsyevBatched": lambda: cusolver(matrices),
        "torch": lambda: torch_eigh(matrices),
    }
    work = f"eigh, {batch:,} × {n}²" + ", float64" * (dtype == torch.float64)
    target = TARGETS[batch, n]
    race(benchmark, "eigh", work, contenders, same_matrices, target=target, meter=EAGER)
