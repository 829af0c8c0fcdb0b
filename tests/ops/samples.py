"""One table of sample inputs per op. `test_contract.py` runs all of them through every promise."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from mlfast import ops
from tests.accuracy import EIGENVECTOR_SLACK


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@dataclass
class Sample:
    """Tensors in float64, by argument name. The first has the batch axis."""

    tensors: dict
    options: dict = field(default_factory=dict)


@dataclass
class Op:
    name: str
    samples: dict[str, Callable[[], Sample]]  # "tiny" is small enough for finite differences
    oracle: Callable | None = None  # the same function, written without mlfast
    slack: float = 1
    is_random: bool = False
    is_symmetric: bool = False  # the first tensor is, so derivatives are taken among such
    ambiguous: Callable | None = None  # outputs so near a kink that either gradient is right
    problem_axis: int = 0  # of the first tensor and the outputs: its problems do not mix
    gpu: str | None = None  # the back end of its GPU kernel

    def __call__(self, tensors, options, namespace=ops):
        if self.is_symmetric:
            name, matrix = next(iter(tensors.items()))
            tensors = tensors | {name: (matrix + matrix.mT) / 2}
        out = getattr(namespace, self.name)(**tensors, **options)
        outputs = (out,) if isinstance(out, torch.Tensor) else out
        return tuple(part for part in outputs if part.is_floating_point())  # without indices


# Convolution


def conv(images, channels, filters, size, kernel=(3, 3), bias=True, residual=False, **options):
    depth = channels // options.get("groups", 1)
    tensors = {
        "input": randn(images, channels, *size),
        "weight": randn(filters, depth, *kernel) / math.sqrt(depth * math.prod(kernel)),
    }
    if bias:
        tensors["bias"] = randn(filters)
    if residual:
        tensors["residual"] = torch.randn_like(_conv_sums(**tensors, **options))
    return Sample(tensors, options)


def _conv_sums(input, weight, bias=None, residual=0, pool=None, pool_size=2, **options):
    convolve = F.conv2d if weight.ndim == 4 else F.conv1d
    return convolve(input, weight, bias, **options) + residual


def stock_conv2d_relu(pool=None, pool_size=2, **arguments):
    activation = _conv_sums(**arguments).relu()
    pools = {"max": F.max_pool2d, "avg": F.avg_pool2d}
    return pools[pool](activation, pool_size) if pool else activation


def conv_kinks(pool=None, pool_size=2, margin=1e-4, **arguments):
    sums = _conv_sums(**arguments)
    near_kink = sums.abs() < margin
    if pool is None:
        return near_kink
    window = (pool_size, pool_size) if isinstance(pool_size, int) else pool_size
    top = (
        F.max_pool2d(sums, pool_size)
        .repeat_interleave(window[0], -2)
        .repeat_interleave(window[1], -1)
    )
    contenders = sums[..., : top.shape[-2], : top.shape[-1]] > top - margin
    is_tied = F.avg_pool2d(contenders.double(), pool_size, divisor_override=1) > 1
    return is_tied | (F.max_pool2d(near_kink.double(), pool_size) > 0)


_CONV = {
    "tiny": lambda: conv(2, 8, 2, (4, 5), padding=1, pool="max", residual=True),
    "winograd": lambda: conv(3, 16, 32, (12, 16), padding=1),
    "odd sizes": lambda: conv(2, 19, 21, (13, 38), padding=(0, 1), bias=False),
    "one pixel": lambda: conv(5, 8, 8, (1, 1), padding=1),
    "wide padding": lambda: conv(2, 9, 7, (5, 6), padding=3),
    "channel groups": lambda: conv(1, 70, 133, (6, 7), padding=1, pool="avg"),
    "many strips": lambda: conv(40, 8, 16, (15, 15), padding=1, pool="max"),
    "residual": lambda: conv(2, 8, 24, (9, 9), padding=1, residual=True),
    "large pool": lambda: conv(2, 8, 8, (11, 11), pool="max", pool_size=(3, 2)),
    "5 x 5": lambda: conv(3, 28, 20, (9, 37), (5, 5), padding=2, pool="max"),
    "5 x 5, narrow": lambda: conv(2, 24, 8, (7, 6), (5, 5)),
    "5 x 5, few channels": lambda: conv(3, 6, 16, (14, 14), (5, 5), padding=2, pool="max"),
    "first layer": lambda: conv(20, 1, 32, (28, 28), padding=1, pool="max"),
    "strided": lambda: conv(2, 3, 20, (30, 75), (7, 5), stride=(2, 3), padding=(3, 1), pool="avg"),
    "same, even kernel": lambda: conv(2, 2, 5, (6, 7), (2, 4), padding="same"),
}


_PLAIN_CONV = {
    "tiny": lambda: conv(2, 8, 3, (4, 5), padding=1),
    "winograd": lambda: conv(3, 20, 40, (12, 9), padding=1, bias=False),
    "few tiles": lambda: conv(1, 33, 100, (7, 7), padding=1),
    "first layer": lambda: conv(2, 3, 20, (9, 70), (5, 5), padding=2),
    "1 x 1": lambda: conv(2, 70, 20, (5, 5), (1, 1)),
    "strided": lambda: conv(2, 40, 72, (9, 12), stride=2, padding=1),
}


def transposed(images, channels, filters, size, kernel, bias=True, **options):
    weight = randn(channels, filters // options.get("groups", 1), *kernel) / math.sqrt(channels)
    tensors = {"input": randn(images, channels, *size), "weight": weight}
    return Sample(tensors | ({"bias": randn(filters)} if bias else {}), options)


_TRANSPOSED = {
    "tiny": lambda: transposed(2, 3, 2, (3, 4), (3, 3), stride=2, padding=1, output_padding=1),
    "doubling": lambda: transposed(2, 40, 20, (6, 7), (2, 2), stride=2),
    "stride 1": lambda: transposed(2, 20, 36, (9, 8), (3, 3), bias=False),
    "gaps": lambda: transposed(2, 6, 4, (4, 5), (1, 2), stride=(2, 3), groups=2, dilation=2),
}


def _signal(*sizes, length, kernel, **options):
    tensors = conv(*sizes, (1, length), (1, kernel)).tensors
    return Sample({key: t.squeeze(2) if t.ndim == 4 else t for key, t in tensors.items()}, options)


def _stock_conv1d_relu(pool=None, pool_size=2, **arguments):
    activation = F.conv1d(**arguments).relu()
    return (
        {"max": F.max_pool1d, "avg": F.avg_pool1d}[pool](activation, pool_size)
        if pool
        else activation
    )


_CONV_1D = {
    "tiny": lambda: _signal(2, 3, 4, length=9, kernel=3, pool="max"),
    "same": lambda: _signal(2, 9, 5, length=40, kernel=4, padding="same"),
    "strided": lambda: _signal(3, 2, 7, length=50, kernel=5, stride=3, pool="avg", pool_size=3),
}


_PLAIN_CONV_1D = {
    "tiny": lambda: _signal(2, 3, 4, length=9, kernel=3),
    "long kernel": lambda: _signal(2, 40, 24, length=150, kernel=15, padding=7),
    "strided": lambda: _signal(3, 12, 64, length=90, kernel=7, stride=2, padding=3),
}


def dense(*shape, bias=True):
    *batch, inputs, outputs = shape
    tensors = {"input": randn(*batch, inputs), "weight": randn(outputs, inputs) / math.sqrt(inputs)}
    return Sample(tensors | ({"bias": randn(outputs)} if bias else {}))


def _linear_kinks(**tensors):
    return F.linear(**tensors).abs() < 1e-4


_LINEAR = {
    "tiny": lambda: dense(3, 5, 4),
    "batch axes": lambda: dense(5, 7, 33, 47, bias=False),
    "many blocks": lambda: dense(301, 140, 270),
    "deep and narrow": lambda: dense(50, 1100, 3),
}


# BatchNorm


def normalised(*shape, training=True, affine=True, **options):
    channels = shape[1]
    tensors = {"input": (randn(*shape).movedim(1, -1) * 2 + randn(channels)).movedim(-1, 1)}
    if affine:
        tensors |= {"weight": randn(channels), "bias": randn(channels)}
    if training:
        options |= {"running_mean": None, "running_var": None, "training": True}
    else:
        tensors |= {"running_mean": randn(channels), "running_var": randn(channels).exp()}
    return Sample(tensors, options)


_BATCH_NORM = {
    "tiny": lambda: normalised(2, 3, 2, 4),
    "frozen": lambda: normalised(3, 37, 5, 6, training=False, eps=0.01),
    "many shares": lambda: normalised(3, 70, 19, 11),
    "signals": lambda: normalised(4, 16, 50, affine=False),
    "rows": lambda: normalised(150, 33),
}


# Covariance, eigensolver, PCA


def observations(*shape, weighted=False, spikes=1, **options):
    tensors = {"x": randn(*shape) * 0.7 ** torch.arange(shape[-1]).clamp(max=8) + 3}
    tensors["x"][..., :3] *= spikes
    if weighted:
        tensors["weights"] = torch.rand(shape[:-1], dtype=torch.float64) + 0.1
    return Sample(tensors, options)


def _stock_covariance(x, weights=None, correction=1):
    problems = x.reshape(-1, *x.shape[-2:])
    rows = [None] * len(problems) if weights is None else weights.reshape(len(problems), -1)
    results = [
        torch.cov(p.T, correction=correction, aweights=w)
        for p, w in zip(problems, rows, strict=True)
    ]
    return torch.stack(results).reshape(*x.shape[:-2], x.shape[-1], x.shape[-1])


def _signed(rows):
    return rows * rows.gather(-1, rows.abs().argmax(-1, keepdim=True)).sign()


def _stock_eigh(A, UPLO="L"):
    values, vectors = torch.linalg.eigh((A + A.mT) / 2, UPLO)
    return values, _signed(vectors.mT).mT


def _stock_pca(x, k, weights=None):
    values, vectors = _stock_eigh(_stock_covariance(x, weights))
    shares = torch.ones_like(x[..., 0]) if weights is None else weights
    mean = (x * shares[..., None]).sum(-2) / shares.sum(-1, keepdim=True)
    return vectors.mT.flip(-2)[..., :k, :], values.flip(-1)[..., :k], mean


def with_spectrum(values):
    """Symmetric matrices with these eigenvalues, (..., n), and random eigenvectors."""
    basis = torch.linalg.qr(randn(*values.shape, values.shape[-1])).Q
    product = basis * values[..., None, :] @ basis.mT
    return (product + product.mT) / 2


def matrices(*shape, **options):
    values = torch.arange(shape[-1]) - 1.5 + 0.3 * torch.rand(shape, dtype=torch.float64)
    return Sample({"A": with_spectrum(values)}, options)


_COVARIANCE = {
    "tiny": lambda: observations(2, 5, 3),
    "many small": lambda: observations(75, 32, 3),
    "small, weighted": lambda: observations(40, 9, 8, weighted=True),
    "whole panels": lambda: observations(2, 200, 32),
    "one column": lambda: observations(3, 9, 1),
    "batch axes": lambda: observations(3, 2, 40, 22, correction=0),
    "chunks": lambda: observations(2, 300, 37),
    "segments": lambda: observations(1, 9000, 5),
    "narrow": lambda: observations(3, 5000, 2),
    "narrow, weighted": lambda: observations(2, 1600, 1, weighted=True),
    "many panels": lambda: observations(1, 140, 150),
    "weighted": lambda: observations(2, 4200, 18, weighted=True),
}
_EIGH = {
    "tiny": lambda: matrices(2, 3),
    "1 x 1": lambda: matrices(5, 1),
    "2 x 2": lambda: matrices(70, 2),
    "batch axes": lambda: matrices(3, 13, 4, UPLO="U"),
    "17 x 17": lambda: matrices(35, 17),
    "40 x 40": lambda: matrices(3, 40),
}


def positive(*shape, **options):
    values = (torch.arange(shape[-1]) + 1 + 0.3 * torch.rand(shape, dtype=torch.float64)) / shape[
        -1
    ]
    return Sample({"A": with_spectrum(values)}, options)


def _stock_matrix_function(function):
    def apply(A, **options):
        values, vectors = torch.linalg.eigh((A + A.mT) / 2)
        return vectors * function(values, **options)[..., None, :] @ vectors.mT

    return apply


def _positive_samples(**options):
    return {
        "tiny": lambda: positive(2, 3, **options),
        "batch axes": lambda: positive(3, 7, 5, **options),
        "22 x 22": lambda: positive(9, 22, **options),
    }


_POSITIVE, _CLAMPED = _positive_samples(), _positive_samples(min=0.5)
_PCA = {
    "tiny": lambda: observations(2, 7, 3, k=2),
    "tall": lambda: observations(4, 200, 20, k=3),
    "few of many": lambda: observations(2, 400, 131, k=3),
    "wide, many rows": lambda: observations(1, 130, 700, k=2, spikes=30),
    "wide": lambda: observations(3, 12, 30, k=2),
    "weighted": lambda: observations(3, 50, 6, weighted=True, k=6),
    "point clouds": lambda: observations(5, 9, 33, 3, k=3),
    "point clouds, weighted": lambda: observations(37, 20, 4, weighted=True, k=1),
    "wide, weighted": lambda: observations(3, 10, 14, weighted=True, k=2),
}


# Singular values


def with_singular_values(values, m, n):
    """Matrices, (..., m, n), with these singular values and random singular vectors."""
    left, right = (torch.linalg.qr(randn(*values.shape[:-1], side, min(m, n))).Q for side in (m, n))
    return left * values[..., None, :] @ right.mT


def rectangles(*shape, **options):
    *batch, m, n = shape
    values = torch.arange(min(m, n)) + 1 + 0.3 * torch.rand(*batch, min(m, n), dtype=torch.float64)
    return Sample({"A": with_singular_values(values, m, n)}, options)


def _stock_svd(A, full_matrices=True):
    (m, n), count = A.shape[-2:], min(A.shape[-2:])
    u, s, vh = torch.linalg.svd(A, full_matrices=False)
    signs = (_signed(vh) * vh).sum(-1).sign().detach()
    u, vh = u * signs[..., None, :], vh * signs[..., None]
    if full_matrices and m != n:  # the samples then lack just one vector
        rows = u.mT if m > n else vh
        last = torch.ones(1, count + 1, dtype=A.dtype) @ (torch.eye(count + 1) - rows.mT @ rows)
        rows = torch.cat((rows, _signed(F.normalize(last, dim=-1))), -2)
        u, vh = (rows.mT, vh) if m > n else (u, rows)
    return u, s, vh


def _stock_polar(A, rotation=False):
    u, s, vh = torch.linalg.svd(A, full_matrices=False)
    signs = torch.ones_like(s)
    if rotation:
        signs[..., -1] = torch.linalg.det(A.detach()).sign()
    return u * signs[..., None, :] @ vh, vh.mT * (s * signs)[..., None, :] @ vh


def _rectangle_samples(tiny, thin, square):
    return {
        "tiny": lambda: rectangles(2, *tiny, **square),
        "tall": lambda: rectangles(35, 20, 7, **thin),
        "wide": lambda: rectangles(3, 12, 2, 5, **thin),
        "one column": lambda: rectangles(5, 4, 1, **thin),
        "17 x 17": lambda: rectangles(4, 17, 17, **square),
    }


_SVD = _rectangle_samples((4, 3), {"full_matrices": False}, {}) | {
    "null vector": lambda: rectangles(3, 8, 9)
}


# Neighbours


def clouds(*shape, k, queries=None, **options):
    tensors = {"x": randn(*shape)}
    if queries is not None:
        tensors["queries"] = randn(*shape[:-2], queries, shape[-1])
    return Sample(tensors, {"k": k, **options})


def _stock_distances(x, k, queries=None, metric="euclidean"):
    left, right = (x if queries is None else queries).unsqueeze(-2), x.unsqueeze(-3)
    is_cosine = metric == "cosine"
    pairs = 1 - F.cosine_similarity(left, right, -1) if is_cosine else (left - right).norm(dim=-1)
    return pairs.sort().values[..., int(queries is None) :][..., :k]


_NEIGHBOURS = {
    "tiny": lambda: clouds(2, 6, 3, k=2),
    "queries": lambda: clouds(3, 70, 19, k=9, queries=50),
    "cosine": lambda: clouds(2, 40, 33, k=39, metric="cosine"),
    "several runs": lambda: clouds(1100, 5, k=3, queries=7, metric="cosine"),
}


# Restricted Boltzmann machines


def rbm(*shape, grey=False, **options):
    *batch, n_visible, n_hidden = shape
    visible = torch.rand(*batch, n_visible, dtype=torch.float64)
    tensors = {
        "visible": visible if grey else (visible < 0.3).double(),
        "weight": randn(n_visible, n_hidden) / math.sqrt(n_visible) * 3,
        "visible_bias": randn(n_visible),
        "hidden_bias": randn(n_hidden),
    }
    return Sample(tensors, options)


def _stock_free_energy(visible, weight, visible_bias, hidden_bias, units="bernoulli"):
    own = (
        (visible - visible_bias).square().sum(-1) / 2
        if units == "gaussian"
        else -visible @ visible_bias
    )
    return own - (visible @ weight + hidden_bias).exp().log1p().sum(-1)


def _rbm_samples(**options):
    make = functools.partial(rbm, **options)
    return {
        "tiny": lambda: make(3, 5, 4, grey=True),
        "one unit": lambda: make(9, 1, 1),
        "whole groups": lambda: make(70, 128, 64),
        "ragged groups": lambda: make(5, 3, 130, 67),
        "grey": lambda: make(33, 100, 20, grey=True),
    }


def _potts_chains():
    sample = rbm(40, 147, 9, steps=3, units="potts", n_states=7)
    sample.tensors["visible"] = F.one_hot(torch.randint(7, (40, 21)), 7).flatten(1).double()
    return sample


_OTHER_CHAINS = {
    "past a refresh": lambda: rbm(4, 70, 66, grey=True, steps=19, beta=torch.rand(4)),
    "clamped": lambda: rbm(70, 90, 9, grey=True, steps=3, clamp=torch.rand(70, 90) < 0.5),
    "gaussian": lambda: rbm(40, 90, 9, steps=3, units="gaussian", beta=0.5),
    "potts": _potts_chains,
}

_EIGENPROBLEM = {"slack": EIGENVECTOR_SLACK, "gpu": "cuda"}

OPS = [
    Op("conv2d_relu", _CONV, stock_conv2d_relu, ambiguous=conv_kinks, gpu="triton"),
    Op("conv2d", _PLAIN_CONV, F.conv2d, gpu="triton"),
    Op("conv1d_relu", _CONV_1D, _stock_conv1d_relu, gpu="triton"),
    Op("conv1d", _PLAIN_CONV_1D, F.conv1d, gpu="triton"),
    Op("conv_transpose2d", _TRANSPOSED, F.conv_transpose2d),
    Op("linear_relu", _LINEAR, lambda **t: F.linear(**t).relu(), ambiguous=_linear_kinks),
    Op("batch_norm", _BATCH_NORM, F.batch_norm, problem_axis=1),
    Op("covariance", _COVARIANCE, _stock_covariance, gpu="triton"),
    Op("eigh", _EIGH, _stock_eigh, is_symmetric=True, **_EIGENPROBLEM),
    Op(
        "eigvalsh",
        _EIGH,
        lambda **arguments: _stock_eigh(**arguments)[0],
        is_symmetric=True,
        **_EIGENPROBLEM,
    ),
    Op("sqrtm", _POSITIVE, _stock_matrix_function(torch.sqrt), **_EIGENPROBLEM),
    Op("invsqrtm", _POSITIVE, _stock_matrix_function(torch.rsqrt), **_EIGENPROBLEM),
    Op("logm", _POSITIVE, _stock_matrix_function(torch.log), **_EIGENPROBLEM),
    Op("expm", _POSITIVE, lambda A: torch.matrix_exp((A + A.mT) / 2), **_EIGENPROBLEM),
    Op("clamp_eigenvalues", _CLAMPED, _stock_matrix_function(torch.clamp), **_EIGENPROBLEM),
    Op("pca", _PCA, _stock_pca, **_EIGENPROBLEM),
    Op("svd", _SVD, _stock_svd, EIGENVECTOR_SLACK),
    Op("svdvals", _rectangle_samples((3, 3), {}, {}), torch.linalg.svdvals, EIGENVECTOR_SLACK),
    Op(
        "polar", _rectangle_samples((3, 3), {}, {"rotation": True}), _stock_polar, EIGENVECTOR_SLACK
    ),
    Op("nearest_neighbors", _NEIGHBOURS, _stock_distances),
    Op("gibbs", _rbm_samples(steps=2) | _OTHER_CHAINS, is_random=True, gpu="triton"),
    Op(
        "free_energy",
        _rbm_samples() | {"gaussian": lambda: rbm(9, 70, 5, units="gaussian")},
        _stock_free_energy,
    ),
]
