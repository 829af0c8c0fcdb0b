"""Prints the microseconds that a tiny call takes through its cached plan, beside stock torch's.

The targets are at most 25 more than torch's forward, and 60 more with the backward pass.

Usage: python -m benchmarks.overhead [word in the names to measure]
"""

import functools
import statistics
import sys
import timeit

import torch
import torch.nn.functional as F

from benchmarks.race import same_values
from mlfast import ops
from mlfast.ops.columns.mapping import affine
from mlfast.ops.columns.summary import extremes
from mlfast.ops.resize import resize

_ROUNDS, _CALLS = 15, 40


def _spectral(function):
    def apply(a):
        values, vectors = torch.linalg.eigh(a)
        return vectors * function(values) @ vectors.mT

    return apply


def _squared_vectors(eigh):
    return lambda a: eigh(a)[1].square()  # which have no sign to disagree on


def _stock_pca(x):
    values, vectors = torch.linalg.eigh(torch.cov(x.T))
    return vectors.T.flip(0)[:2], values.flip(0)[:2], x.mean(0)


def _stock_gibbs(visible, weight, visible_bias, hidden_bias):
    hidden = torch.addmm(hidden_bias, visible, weight).sigmoid_().bernoulli()
    return torch.addmm(visible_bias, hidden, weight.T).sigmoid_().bernoulli(), hidden


def _stock_free_energy(visible, weight, visible_bias, hidden_bias):
    return -(visible @ visible_bias) - F.softplus(torch.addmm(hidden_bias, visible, weight)).sum(1)


def _cases():
    """For each name: our function, torch's, and their arguments."""
    layer = torch.randn(1, 4, 6, 6), torch.randn(4, 4, 3, 3), torch.randn(4)
    signal = torch.randn(1, 4, 9), torch.randn(4, 4, 3), torch.randn(4)
    x = torch.randn(16, 4) * torch.arange(1, 5)
    matrix = (torch.cov(x.T) / 4,)
    rbm = torch.rand(4, 8).round(), torch.randn(8, 6), torch.randn(8), torch.randn(6)
    pinned = *rbm[:2], 1e4 * rbm[2], 1e4 * rbm[3]  # so that any random numbers give one sample
    centre, factor = x.double().mean(0), x.double().std(0)
    return {
        "conv2d": (ops.conv2d, F.conv2d, layer),
        "conv2d_relu": (
            functools.partial(ops.conv2d_relu, pool="max"),
            lambda *layer: F.max_pool2d(F.conv2d(*layer).relu_(), 2),
            layer,
        ),
        "conv1d": (ops.conv1d, F.conv1d, signal),
        "conv_transpose2d": (ops.conv_transpose2d, F.conv_transpose2d, layer),
        "linear_relu": (ops.linear_relu, lambda *t: F.linear(*t).relu_(), (x, *matrix, layer[2])),
        "covariance": (ops.covariance, lambda x: torch.cov(x.T), (x,)),
        "eigh": (_squared_vectors(ops.eigh), _squared_vectors(torch.linalg.eigh), matrix),
        "eigvalsh": (ops.eigvalsh, torch.linalg.eigvalsh, matrix),
        "sqrtm": (ops.sqrtm, _spectral(torch.sqrt), matrix),
        "logm": (ops.logm, _spectral(torch.log), matrix),
        "pca": (lambda x: ops.pca(x, 2)[1], lambda x: _stock_pca(x)[1], (x,)),
        "free_energy": (ops.free_energy, _stock_free_energy, rbm),
        "gibbs": (ops.gibbs, _stock_gibbs, pinned),
        "resize": (
            lambda images: resize(images, (4, 4)),
            lambda images: F.interpolate(images, (4, 4), mode="bilinear", antialias=True),
            (torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8),),
        ),
        "column scaling": (
            functools.partial(affine, centre=centre.numpy(), factor=factor.numpy()),
            lambda x: ((x - centre) * factor).float(),
            (x,),
        ),
        "column extremes": (extremes, lambda x: tuple(x.aminmax(dim=0)), (x,)),
    }


_WITHOUT_BACKWARD = "gibbs", "resize", "column scaling", "column extremes"


def _with_backward(function):
    return lambda *leaves: torch.autograd.grad(function(*leaves).square().sum(), leaves)


def _microseconds(functions, arguments):
    """Each function's median, over rounds in which they take turns."""
    runs = [functools.partial(function, *arguments) for function in functions]
    same_values(1e-2)(*(run() for run in runs))
    rounds = [[timeit.timeit(run, number=_CALLS) for run in runs] for _ in range(_ROUNDS)]
    return [1e6 * statistics.median(times) / _CALLS for times in zip(*rounds, strict=True)]


def _cell(ours, theirs):
    return f"{ours:.0f} − {theirs:.0f} = {ours - theirs:.0f}"


def main(word=""):
    torch.manual_seed(0)
    print("| Op | Forward | With backward |")
    print("| --- | ---: | ---: |")
    for name, (*functions, arguments) in _cases().items():
        if word not in name:
            continue
        cells = [_cell(*_microseconds(functions, arguments)), ""]
        if name not in _WITHOUT_BACKWARD:
            leaves = [tensor.detach().requires_grad_() for tensor in arguments]
            times = _microseconds(map(_with_backward, functions), leaves)
            cells[1] = _cell(*times)
        print(f"| {name} | {cells[0]} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
