import functools

import numpy as np
import pytest
import torch

from benchmarks.checks import same_chains
from benchmarks.race import OURS, race, same_values
from mlfast import ops
from mlfast.cli import stock
from mlfast.models import RBM


@pytest.fixture(scope="module")
def trained(binary_mnist):
    @functools.cache
    def parameters(n_hidden):
        torch.manual_seed(0)
        rbm = RBM(784, n_hidden)
        rbm.fit(binary_mnist, epochs=5, progress=False)
        return [parameter.detach() for parameter in rbm.parameters()]

    return parameters


def compiled_gibbs():
    @torch.compile
    def step(v, w, b, c):
        means = (v @ w + c).sigmoid()
        means = ((torch.rand_like(means) < means).float() @ w.T + b).sigmoid()
        return (torch.rand_like(means) < means).float()

    def run(v, w, b, c, steps):
        for _ in range(steps):
            v = step(v, w, b, c)
        return v

    return run


def numpy_gibbs(v, w, b, c, steps):
    generator = np.random.Generator(np.random.SFC64())

    def sample(states, weight, bias):
        # u < sigmoid(x) as u (1 + exp(-x)) < 1, in place.
        x = states @ weight
        np.exp(np.subtract(-bias, x, out=x), out=x)
        x += 1
        x *= generator.random(x.shape, dtype=np.float32)
        return np.less(x, 1, out=x)

    v, w, b, c = (tensor.numpy() for tensor in (v, w, b, c))
    for _ in range(steps):
        v = sample(sample(v, w, c), w.T, b)
    return v


@pytest.mark.parametrize(
    ("n_hidden", "chains", "steps", "target"),
    [(256, 1024, 50, 4), (256, 64, 50, 4), (500, 2000, 100, 4), (256, 64, 1, None)],
)
def test_gibbs(benchmark, binary_mnist, trained, n_hidden, chains, steps, target):
    work = f"gibbs, 784×{n_hidden}, {chains:,} chains × {steps}"
    race_chains(benchmark, work, (binary_mnist[:chains], *trained(n_hidden), steps), target)


def test_gibbs_dense(benchmark):
    start, weight = (torch.rand(1024, 784) < 0.5).float(), 0.01 * torch.randn(784, 256)
    arguments = start, weight, torch.zeros(784), torch.zeros(256), 50
    race_chains(benchmark, "gibbs, 784×256, 1,024 × 50, half of the units on", arguments, 1.5)


def race_chains(benchmark, work, arguments, target):
    compiled, (start, weight, *biases, steps) = compiled_gibbs(), arguments
    contenders = {
        OURS: lambda: ops.gibbs(*arguments)[0],
        "torch": lambda: stock.gibbs(*arguments),
        "compiled": lambda: compiled(*arguments),
        "NumPy": lambda: numpy_gibbs(*arguments),
    }
    agree = same_chains(start, weight, *biases)
    flops = 4 * weight.numel() * len(start) * steps
    race(benchmark, "gibbs", work, contenders, agree, target=target, flops=flops, rounds=3)


def stock_free_energy(v, w, b, c):
    return -(v @ b) - torch.nn.functional.softplus(torch.addmm(c, v, w)).sum(1)


@pytest.mark.parametrize("rows", [256, 10_000])
def test_gibbs_free_energy(benchmark, binary_mnist, trained, rows):
    arguments, compiled = (binary_mnist[:rows], *trained(256)), torch.compile(stock_free_energy)
    contenders = {
        OURS: lambda: ops.free_energy(*arguments),
        "torch": lambda: stock_free_energy(*arguments),
        "compiled": lambda: compiled(*arguments),
    }
    work = f"free energy, 784×256, {rows:,} rows"
    race(benchmark, "gibbs", work, contenders, same_values(), flops=2 * 784 * 256 * rows)
