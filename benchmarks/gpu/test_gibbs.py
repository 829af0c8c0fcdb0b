import pytest
import torch

from benchmarks.checks import same_chains
from benchmarks.gpu.meters import DEVICE, GRAPHED
from benchmarks.ops.test_gibbs import compiled_gibbs
from benchmarks.race import OURS, race
from mlfast import ops

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("chains", "steps", "target"), [(2_000, 100, 3), (100, 1, None)])
def test_gibbs(benchmark, chains, steps, target):
    start = (torch.rand(chains, 784, device=DEVICE) < 0.2).float()
    weight = 0.1 * torch.randn(784, 500, device=DEVICE)
    arguments = start, weight, *(torch.randn(n, device=DEVICE) - 1 for n in weight.shape), steps
    compiled = compiled_gibbs()
    contenders = {OURS: lambda: ops.gibbs(*arguments)[0], "compiled": lambda: compiled(*arguments)}
    work = f"gibbs, 784×500, {chains:,} chains × {steps}"
    agree = same_chains(*arguments[:-1])
    race(benchmark, "gibbs", work, contenders, agree, target=target, meter=GRAPHED)
