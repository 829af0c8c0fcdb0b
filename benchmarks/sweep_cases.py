"""The sweep's random inputs. A case takes a generator and a scale from 0 to 1.

It returns a label, our call, and the same work in stock PyTorch or scikit-learn.
"""

import copy
import functools
import itertools
import math

import torch
import torch.nn.functional as F
from sklearn import decomposition, impute, neural_network, preprocessing
from torch import nn

import mlfast
from benchmarks.training.test_trainer import stock_layers, tuned_loops, with_trainer
from mlfast import ops
from mlfast.cli import stock


def _size(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def _budget(scale, most):
    """Operations, from a hundred to `most`."""
    return 100 * (most / 100) ** math.sqrt(scale)


def _dtype(rng):
    return rng.choice([torch.float32] * 4 + [torch.float64])


def _passes(rng, label, tensors, *functions):
    """Forward alone, or with the gradients of all `tensors`."""
    label += f", {str(tensors[0].dtype).removeprefix('torch.')}"
    if rng.random() < 0.5:
        return label, *(functools.partial(function, *tensors) for function in functions)
    tensors = [tensor.requires_grad_() for tensor in tensors]
    cotangent = torch.randn_like(functions[0](*tensors))

    def both(function):
        return lambda: torch.autograd.grad(function(*tensors), tensors, cotangent)

    return f"{label}, with backward", *map(both, functions)


def _convolution(axes, is_fused, rng, scale):
    work = _budget(scale, 1e10 / 10 ** (2 - axes))
    kernel, stride = rng.choice([1, 3, 3, 3, 5, 7]), rng.choice([1, 1, 1, 2])
    channels, filters = (_size(rng, low, min(512, work**0.3)) for low in (1, 2))
    pixels = min(work / (channels * filters * kernel**axes), 2e7 / max(channels, filters))
    size = [
        _size(rng, 4, min(pixels, 224**2) ** (1 / axes)) + rng.randrange(3) for _ in range(axes)
    ]
    x = torch.randn(max(1, int(pixels / math.prod(size))), channels, *size, dtype=_dtype(rng))
    weight, bias = x.new_empty(filters, channels, *[kernel] * axes).normal_(), x.new_ones(filters)
    pool, is_last = is_fused and rng.choice([None, "max", "avg"]), axes == 2 and rng.random() < 0.5
    if is_last:
        x, weight = (tensor.to(memory_format=torch.channels_last) for tensor in (x, weight))
    convolve, pooling = getattr(F, f"conv{axes}d"), pool and getattr(F, f"{pool}_pool{axes}d")
    op = functools.partial(getattr(ops, f"conv{axes}d_relu"), pool=pool) if is_fused else ops.conv2d

    def theirs(*tensors):
        out = convolve(*tensors, stride, kernel // 2)
        out = out.relu_() if is_fused else out
        return pooling(out, 2) if pool else out

    label = f"{tuple(x.shape)} to {filters}, kernel {kernel}, stride {stride}, pool {pool}"
    label += ", channels last" * is_last
    return _passes(rng, label, (x, weight, bias), lambda *t: op(*t, stride, kernel // 2), theirs)


def _linear_relu(rng, scale):
    work = _budget(scale, 3e9)
    inputs, outputs = (_size(rng, 2, work**0.4) for _ in range(2))
    x = torch.randn(_size(rng, 1, work / (inputs * outputs + 100)), inputs, dtype=_dtype(rng))
    tensors, label = (x, x.new_ones(outputs, inputs), x.new_ones(outputs)), f"{x.shape} {outputs}"
    return _passes(rng, label, tensors, ops.linear_relu, lambda *t: F.linear(*t).relu_())


def _observations(rng, scale, most, widest):
    work = _budget(scale, most)
    d = _size(rng, 2, min(widest, work**0.33))
    rows = max(4, min(work / (d * d + 50), 3e7 / d))
    n = _size(rng, min(rows, d + 2), rows)
    batch, dtype, by_columns = max(1, int(rows / (n + 10 * d))), _dtype(rng), rng.random() < 0.3
    x = (
        torch.randn(batch, d, n, dtype=dtype).mT
        if by_columns
        else torch.randn(batch, n, d, dtype=dtype)
    )
    return f"{tuple(x.shape)}{', by columns' * by_columns}", x


def _stock_covariance(x):
    centred = x - x.mean(-2, keepdim=True)
    return centred.mT @ centred / (x.shape[-2] - 1)


def _covariance(rng, scale):
    label, x = _observations(rng, scale, 1e10, 1500)
    return _passes(rng, label, (x,), ops.covariance, _stock_covariance)


def _pca(rng, scale):
    label, x = _observations(rng, scale, 2e9, 600)
    k = _size(rng, 1, min(x.shape[1:]))

    def theirs(x):
        return torch.linalg.eigh(_stock_covariance(x))[1][..., -k:].mT

    return _passes(rng, f"{label}, k={k}", (x,), lambda x: ops.pca(x, k)[0], theirs)


def _symmetric(ours, theirs, rng, scale):
    work = _budget(scale, 5e7)
    n = _size(rng, 2, work**0.35)
    a = torch.randn(max(1, int(work / (n + 8) ** 3)), n, 2 * n, dtype=_dtype(rng))
    return _passes(rng, f"{len(a)} of {n}×{n}", (a @ a.mT / n,), ours, theirs)


def _stock_function(function, matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * function(values)[..., None, :] @ vectors.mT


def _machine(rng, scale, most):
    work = _budget(scale, most)
    visible, hidden = (_size(rng, 3, min(3000, work**0.37)) for _ in range(2))
    density, dtype = rng.choice([0.05, 0.2, 0.5]), _dtype(rng)
    weight = torch.randn(visible, hidden, dtype=dtype) / math.sqrt(visible)
    biases = [weight.new_full((units,), density).logit() for units in weight.shape]
    count = max(1, int(work / ((visible + 30) * (hidden + 30))))
    return f"{visible}×{hidden}, {density:.0%} on", count, density, (weight, *biases)


def _states(rows, density, weight):
    return (torch.rand(rows, len(weight)) < density).to(weight)


def _gibbs(rng, scale):
    label, count, density, parameters = _machine(rng, scale, 3e9)
    steps = _size(rng, 1, min(count, 100))
    arguments = _states(count // steps, density, parameters[0]), *parameters, steps
    label += f", {count // steps} chains × {steps}, {parameters[0].dtype}"
    return label, lambda: ops.gibbs(*arguments), lambda: stock.gibbs(*arguments)


def _free_energy(rng, scale):
    label, rows, density, parameters = _machine(rng, scale, 3e9)
    v = _states(rows, density, parameters[0])

    def theirs(w, b, c):
        return -(v @ b) - F.softplus(torch.addmm(c, v, w)).sum(1)

    return _passes(
        rng, f"{label}, {rows} rows", parameters, functools.partial(ops.free_energy, v), theirs
    )


def _rbm_fit(rng, scale):
    label, rows, density, (weight, *_) = _machine(rng, 0.5 + scale / 2, 1e9)
    batch = _size(rng, 8, 512)
    data, rbm = _states(min(rows, 100 * batch), density, weight), mlfast.models.RBM(*weight.shape)
    settings = {"epochs": 2, "batch_size": batch, "lr": 0.01, "steps": rng.choice([1, 1, 5])}
    parameters = [parameter.detach().clone() for parameter in rbm.to(weight).parameters()]
    return (
        f"{label}, {len(data)} rows, {settings}, {weight.dtype}",
        lambda: rbm.fit(data, **settings, progress=False),
        lambda: stock.train_rbm(data, *parameters, **settings),
    )


def _stock_network(rng, scale):
    widths = [rng.choice([1, 3]), *(_size(rng, 4, 8 + 150 * scale) for _ in range(3))]
    model, side = nn.Sequential(), 8 + _size(rng, 1, 1 + 100 * scale)
    for pair in itertools.pairwise(widths):
        model.append(nn.Conv2d(*pair, rng.choice([1, 3, 3, 5]), padding="same"))
        model.extend([nn.BatchNorm2d(pair[1])] * rng.randrange(2) + [nn.ReLU()])
        model.extend([nn.MaxPool2d(2)] * rng.randrange(2))
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = torch.randn(_size(rng, 2, 2 + 3e4 * scale / side**2), widths[0], side, side)
    label = f"{tuple(x.shape)} through {widths[1:]}, {layout}"
    return label, model.to(memory_format=layout), x.to(memory_format=layout)


def _fuse(rng, scale):
    label, model, x = _stock_network(rng, scale)

    def step(model):
        return lambda: torch.autograd.grad(model(x).sum(), list(model.parameters()))

    return label, step(mlfast.fuse(model)), step(model)


def _freeze(rng, scale):
    label, model, x = _stock_network(rng, scale)
    models = mlfast.freeze(model), model.eval()
    return label, *(torch.no_grad()(functools.partial(model, x)) for model in models)


def _trainer(kind, rng, scale):
    batch, classes = _size(rng, 8, 16 + 1000 * scale), _size(rng, 2, 100)
    if kind == "CNN":
        shape, batch = (
            (rng.choice([1, 3]), *[8 + _size(rng, 1, 1 + 24 * scale)] * 2),
            min(batch, 64),
        )
        settings = shape, tuple(_size(rng, 4, 8 + 60 * scale) for _ in range(2)), 64, classes
        ours, theirs = mlfast.models.CNN(*settings), stock.cnn(*settings)
    else:
        settings = [_size(rng, 4, 8 + 1500 * scale) for _ in range(rng.randint(1, 3))]
        shape, ours = settings[:1], mlfast.models.MLP(settings[0], settings[1:], classes)
        ours = ours.to(_dtype(rng))
        theirs = stock_layers(ours)
        ours = ours if kind == "MLP" else copy.deepcopy(theirs)
    rows = batch * (10 if kind == "CNN" else 50)
    x, y = (
        torch.randn(rows, *shape).to(next(ours.parameters()).dtype),
        torch.randint(classes, (rows,)),
    )
    return (
        f"{settings}, {classes} classes, batch {batch}, {x.dtype}",
        lambda: with_trainer(ours, (x, y), 2, batch),
        tuned_loops(theirs, x, y, 2, batch)["torch"],
    )


def _estimator(ours, theirs, most, tallest, rng, scale, has_components=True):
    work = _budget(scale, most)
    d = _size(rng, 3, min(2000, work**0.45))
    n = max(12, int(min(tallest, 2e7 / d, work / d ** (2 if has_components else 1))))
    table = torch.rand(n, d, dtype=_dtype(rng)).numpy().copy(rng.choice("CCF"))
    arguments = [_size(rng, 1, min(n, d) - 1)] if has_components else []
    label = f"{table.shape} {table.dtype}{', by columns' * table.flags.fortran} {arguments}"
    return label, *(
        functools.partial(kind(*arguments).fit_transform, table) for kind in (ours, theirs)
    )


def _columnwise(name, theirs):
    ours = getattr(mlfast.preprocessing, name)
    return functools.partial(_estimator, ours, theirs, 2e7, 1e7, has_components=False)


def _with(kind, **settings):
    return functools.partial(kind, **settings)


_ON_TORCH = {
    "conv2d_relu": functools.partial(_convolution, 2, True),
    "conv2d": functools.partial(_convolution, 2, False),
    "conv1d_relu": functools.partial(_convolution, 1, True),
    "linear_relu": _linear_relu,
    "covariance": _covariance,
    "eigh": functools.partial(
        _symmetric, lambda a: ops.eigh(a)[1], lambda a: torch.linalg.eigh(a)[1]
    ),
    "eigvalsh": functools.partial(_symmetric, ops.eigvalsh, torch.linalg.eigvalsh),
    **{
        name: functools.partial(_symmetric, op, functools.partial(_stock_function, function))
        for name, op, function in (
            ("sqrtm", ops.sqrtm, torch.sqrt),
            ("invsqrtm", ops.invsqrtm, torch.rsqrt),
            ("logm", ops.logm, torch.log),
            ("expm", ops.expm, torch.exp),
            ("clamp_eigenvalues", _with(ops.clamp_eigenvalues, min=1), _with(torch.clamp, min=1)),
        )
    },
    "pca": _pca,
    "gibbs": _gibbs,
    "free_energy": _free_energy,
    "fuse": _fuse,
    "freeze": _freeze,
    "RBM.fit": _rbm_fit,
    **{f"Trainer/{kind}": functools.partial(_trainer, kind) for kind in ("MLP", "CNN", "other")},
}
ESTIMATORS = {
    "PCA": functools.partial(_estimator, mlfast.PCA, decomposition.PCA, 5e9, 1e6),
    "KernelPCA": functools.partial(
        _estimator,
        *(_with(kind.KernelPCA, kernel="rbf") for kind in (mlfast, decomposition)),
        1e7,
        1200,
    ),
    "BernoulliRBM": functools.partial(
        _estimator,
        *(_with(kind.BernoulliRBM, n_iter=1) for kind in (mlfast, neural_network)),
        1e8,
        2000,
    ),
    "StandardScaler": _columnwise("StandardScaler", preprocessing.StandardScaler),
    "MinMaxScaler": _columnwise("MinMaxScaler", preprocessing.MinMaxScaler),
    "Imputer": _columnwise("Imputer", impute.SimpleImputer),
}
CASES = _ON_TORCH | ESTIMATORS
