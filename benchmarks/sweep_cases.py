"""The sweep's random inputs. A case takes a generator and a scale from 0 to 1.

It returns a label, our call, the same work in stock PyTorch or scikit-learn, and an `agree` for
the results of their first calls.
"""

import copy
import functools
import itertools
import math

import torch
import torch.nn.functional as F
from sklearn import decomposition, impute, manifold, neural_network, preprocessing
from torch import nn

import mlfast
from benchmarks import checks
from benchmarks.ops.test_gibbs import stock_free_energy
from benchmarks.race import same_values
from benchmarks.training.test_trainer import same_training, stock_layers, tuned_loops, with_trainer
from mlfast import ops
from mlfast.cli import stock
from mlfast.preprocessing import Imputer, MinMaxScaler, StandardScaler

_FEWEST_CHAINS = 64  # that a comparison of samples needs
_NEAR = 1e-2  # for gradients, which rounding moves at a kink or between close eigenvalues


def _size(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def _budget(scale, most):
    """Operations, from a hundred to `most`."""
    return 100 * (most / 100) ** math.sqrt(scale)


def _dtype(rng):
    return rng.choice([torch.float32] * 4 + [torch.float64])


def _passes(rng, label, tensors, ours, theirs, align=None, tolerance=1e-4, exact=None):
    """Forward alone, or with the gradients of all `tensors`.

    `align(our result, their result)` gives a linear map of theirs to our order and signs. `exact`
    stands in for `theirs` in the comparison, where that is too rough for one.
    """
    label += f", {str(tensors[0].dtype).removeprefix('torch.')}"
    results = ours(*tensors), (exact or theirs)(*tensors)
    aligned, back = torch.func.vjp(align(*results) if align else torch.clone, results[1])
    if rng.random() < 0.5:
        runs = (functools.partial(function, *tensors) for function in (ours, theirs))
        return label, *runs, lambda result, _: same_values(tolerance)(result, aligned)
    tensors = [tensor.requires_grad_() for tensor in tensors]
    cotangent = torch.randn_like(results[0])

    def both(function, cotangent):
        return lambda: torch.autograd.grad(function(*tensors), tensors, cotangent)

    runs = both(ours, cotangent), both(theirs, back(cotangent)[0] if align else cotangent)
    expected = exact and both(exact, cotangent)()
    return f"{label}, with backward", *runs, lambda a, b: same_values(_NEAR)(a, expected or b)


def _same_signs(ours, theirs, axis=-2):
    signs = (ours * theirs).sum(axis, keepdim=True).sign()
    return lambda vectors: vectors * signs


def _largest_first(ours, theirs):
    signed = _same_signs(ours, theirs.flip(-2), axis=-1)
    return lambda rows: signed(rows.flip(-2))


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
    # The peer's float32 sums lose digits over a million rows.
    return _passes(rng, label, (x,), ops.covariance, _stock_covariance, tolerance=1e-3)


def _pca(rng, scale):
    label, x = _observations(rng, scale, 2e9, 600)
    k = _size(rng, 1, min(x.shape[1:]))

    def theirs(x):
        return torch.linalg.eigh(_stock_covariance(x))[1][..., -k:].mT

    label += f", k={k}"
    return _passes(rng, label, (x,), lambda x: ops.pca(x, k)[0], theirs, _largest_first, _NEAR)


def _symmetric(ours, theirs, rng, scale, **comparison):
    work = _budget(scale, 5e7)
    n = _size(rng, 2, work**0.35)
    a = torch.randn(max(1, int(work / (n + 8) ** 3)), n, 2 * n, dtype=_dtype(rng))
    return _passes(rng, f"{len(a)} of {n}×{n}", (a @ a.mT / n,), ours, theirs, **comparison)


def _rectangles(ours, theirs, rng, scale):
    work = _budget(scale, 5e7)
    m, n = (_size(rng, 2, work**0.3) for _ in range(2))
    a = torch.randn(
        max(1, int(work / ((m + 8) * (n + 8) * (min(m, n) + 8)))), m, n, dtype=_dtype(rng)
    )
    return _passes(rng, f"{len(a)} of {m}×{n}", (a,), ours, theirs, tolerance=_NEAR)


def _orthogonal_factor(svd, matrices):
    u, _, vh = svd(matrices, full_matrices=False)
    return u @ vh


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
    runs = lambda: ops.gibbs(*arguments)[0], lambda: stock.gibbs(*arguments)

    def agree(*firsts):
        more = range(_FEWEST_CHAINS // len(arguments[0]))
        pooled = (
            torch.cat([v, *(run() for _ in more)]) for v, run in zip(firsts, runs, strict=True)
        )
        checks.same_chains(arguments[0].repeat(1 + len(more), 1), *parameters)(*pooled)

    return label, *runs, agree


def _free_energy(rng, scale):
    label, rows, density, parameters = _machine(rng, scale, 3e9)
    v = _states(rows, density, parameters[0])
    functions = (functools.partial(f, v) for f in (ops.free_energy, stock_free_energy))
    return _passes(rng, f"{label}, {rows} rows", parameters, *functions)


def _reconstruction_error(data, parameters):
    w, b, c = (torch.as_tensor(part).to(data) for part in parameters)
    return (((data @ w + c).sigmoid() @ w.T + b).sigmoid() - data).square().mean()


def _rbm_fit(rng, scale):
    label, rows, density, (weight, *_) = _machine(rng, 0.5 + scale / 2, 1e9)
    batch = _size(rng, 8, 512)
    # Units differ in how often they are on, so that there is something to learn.
    data = _states(min(rows, 100 * batch), density * 2 * torch.rand(len(weight)), weight)
    rbm = mlfast.models.RBM(*weight.shape).to(weight)
    settings = {"epochs": 2, "batch_size": batch, "lr": 0.01, "steps": rng.choice([1, 1, 5])}
    start = [parameter.detach().clone() for parameter in rbm.parameters()]
    parameters = copy.deepcopy(start)
    agree = checks.same_progress(functools.partial(_reconstruction_error, data), start, 0.5)
    return (
        f"{label}, {len(data)} rows, {settings}, {weight.dtype}",
        lambda: rbm.fit(data, **settings, progress=False),
        lambda: stock.train_rbm(data, *parameters, **settings),
        lambda *_: agree(rbm.parameters(), parameters),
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

    def agree(*gradients):  # as one vector, since a bias before a norm has only rounding for one
        same_values(_NEAR)(*(torch.cat([*map(torch.flatten, parts)]) for parts in gradients))

    return label, step(mlfast.fuse(model)), step(model), agree


def _freeze(rng, scale):
    label, model, x = _stock_network(rng, scale)
    models = mlfast.freeze(model), model.eval()
    return label, *(torch.no_grad()(functools.partial(model, x)) for model in models), same_values()


def _trainer(kind, rng, scale):
    batch, classes = _size(rng, 8, 16 + 1000 * scale), _size(rng, 2, 100)
    if kind == "CNN":
        shape, batch = (
            (rng.choice([1, 3]), *[8 + _size(rng, 1, 1 + 24 * scale)] * 2),
            min(batch, 64),
        )
        settings = shape, tuple(_size(rng, 4, 8 + 60 * scale) for _ in range(2)), 64, classes
        theirs = stock_layers(ours := mlfast.models.CNN(*settings))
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
        same_training(theirs, x, y, 0.5),
    )


def _table(rng, scale, most, tallest, has_components=True, multiple=1):
    """A label, uniform values, and the estimator's arguments."""
    work = _budget(scale, most)
    d = _size(rng, 3, min(2000, work**0.45))
    n = max(12, int(min(tallest, 2e7 / d, work / d ** (2 if has_components else 1))))
    table = torch.rand(n - n % multiple, d, dtype=_dtype(rng)).numpy().copy(rng.choice("CCF"))
    arguments = [_size(rng, 1, min(table.shape) - 1)] if has_components else []
    label = f"{table.shape} {table.dtype}{', by columns' * table.flags.fortran} {arguments}"
    return label, table, arguments


def _fits(table, *estimators):
    return (functools.partial(estimator.fit_transform, table) for estimator in estimators)


def _projection(name, settings, exact_solver, most, tallest, rng, scale):
    label, table, (k,) = _table(rng, scale, most, tallest)
    ours, theirs = (
        functools.partial(getattr(kind, name), k, **settings) for kind in (mlfast, decomposition)
    )

    def agree(scores, _):
        """With the peer's exact solver, as its default may not be, and up to a rotation."""
        exact = theirs(**exact_solver).fit_transform(table.astype(float))
        probes = torch.randn(len(table), 8).numpy()
        same_values(_NEAR)(*(s @ (s.T @ probes) for s in (scores, exact)))

    return label, *_fits(table, ours(), theirs()), agree


def _bernoulli_rbm(rng, scale):
    # Whole batches, as scikit-learn weighs a shorter one differently.
    label, table, (k,) = _table(rng, scale, 1e8, 2000, multiple=10)
    table **= 3  # a mean far from the ½ of an untrained machine
    estimators = [kind.BernoulliRBM(k, n_iter=1) for kind in (mlfast, neural_network)]
    error = functools.partial(_reconstruction_error, torch.from_numpy(table))
    untrained = [torch.zeros(size) for size in ((table.shape[1], k), table.shape[1], k)]

    def agree(*_):
        fitted = ((e.components_.T, e.intercept_visible_, e.intercept_hidden_) for e in estimators)
        checks.same_progress(error, untrained, 0.5)(*fitted)

    return label, *_fits(table, *estimators), agree


def _columnwise(ours, theirs, rng, scale, missing=0.0):
    label, table, _ = _table(rng, scale, 2e7, 1e7, has_components=False)
    table[(torch.rand(table.shape) < missing).numpy()] = math.nan
    # scikit-learn sums millions of float32 values in float32.
    return label, *_fits(table, ours(), theirs()), same_values(1e-3)


def _clusters(rng, n, d):
    """From one cloud to many that lie apart."""
    centres = rng.choice([0, 1, 4]) * torch.randn(_size(rng, 1, 50), d)
    return (torch.randn(n, d) + centres[torch.randint(len(centres), (n,))]).to(_dtype(rng))


def _nearest_neighbors(rng, scale):
    work = _budget(scale, 1e10)
    d = _size(rng, 2, min(1000, work**0.4))
    batch = rng.choice([1, 1, _size(rng, 1, (work / d) ** 0.4)])
    pairs = min(work / d, 5e7) / batch
    n = max(4, _size(rng, pairs**0.5, min(pairs, 2e7 / d / batch)))
    m, k = max(1, min(n, int(pairs / n))), _size(rng, 1, min(n, 100))
    x, queries = _clusters(rng, batch * (n + m), d).view(batch, -1, d).split((n, m), 1)

    def theirs(x, queries):
        return torch.cdist(queries, x).topk(k, largest=False).values

    return _passes(
        rng,
        f"{batch} × {m} queries, {k} of {n} × {d}",
        [x.contiguous(), queries.contiguous()],
        lambda x, queries: ops.nearest_neighbors(x, k, queries=queries)[0],
        theirs,
        # In float32, torch's product loses the digits that rank close distances.
        exact=lambda *tensors: theirs(*(part.double() for part in tensors)).to(x.dtype),
    )


def _map(ours, theirs, rng, scale):
    n, d = round(100 * 30**scale), _size(rng, 3, 500)
    table = _clusters(rng, n, d).numpy()
    estimators = ours(), theirs()
    return f"{table.shape} {table.dtype}", *_fits(table, *estimators), checks.same_map(table, 0.9)


def _umap_learn():
    import umap  # which compiles for seconds

    return umap.UMAP()


_ON_TORCH = {
    "conv2d_relu": functools.partial(_convolution, 2, True),
    "conv2d": functools.partial(_convolution, 2, False),
    "conv1d_relu": functools.partial(_convolution, 1, True),
    "linear_relu": _linear_relu,
    "covariance": _covariance,
    "eigh": functools.partial(
        _symmetric,
        lambda a: ops.eigh(a)[1],
        lambda a: torch.linalg.eigh(a)[1],
        align=_same_signs,
        tolerance=_NEAR,
    ),
    "eigvalsh": functools.partial(_symmetric, ops.eigvalsh, torch.linalg.eigvalsh),
    **{
        name: functools.partial(_symmetric, op, functools.partial(_stock_function, function))
        for name, op, function in (
            ("sqrtm", ops.sqrtm, torch.sqrt),
            ("invsqrtm", ops.invsqrtm, torch.rsqrt),
            ("logm", ops.logm, torch.log),
            ("expm", ops.expm, torch.exp),
            (
                "clamp_eigenvalues",
                functools.partial(ops.clamp_eigenvalues, min=1),
                functools.partial(torch.clamp, min=1),
            ),
        )
    },
    "pca": _pca,
    "svd": functools.partial(
        _rectangles,
        *(functools.partial(_orthogonal_factor, f) for f in (ops.svd, torch.linalg.svd)),
    ),
    "svdvals": functools.partial(_rectangles, ops.svdvals, torch.linalg.svdvals),
    "polar": functools.partial(
        _rectangles,
        lambda a: ops.polar(a)[0],
        functools.partial(_orthogonal_factor, torch.linalg.svd),
    ),
    "nearest_neighbors": _nearest_neighbors,
    "gibbs": _gibbs,
    "free_energy": _free_energy,
    "fuse": _fuse,
    "freeze": _freeze,
    "RBM.fit": _rbm_fit,
    **{f"Trainer/{kind}": functools.partial(_trainer, kind) for kind in ("MLP", "CNN", "other")},
}
ESTIMATORS = {
    "PCA": functools.partial(_projection, "PCA", {}, {"svd_solver": "full"}, 5e9, 1e6),
    "KernelPCA": functools.partial(
        _projection, "KernelPCA", {"kernel": "rbf"}, {"eigen_solver": "dense"}, 1e7, 1200
    ),
    "TSNE": functools.partial(_map, mlfast.TSNE, manifold.TSNE),
    "UMAP": functools.partial(_map, mlfast.UMAP, _umap_learn),
    "BernoulliRBM": _bernoulli_rbm,
    "StandardScaler": functools.partial(_columnwise, StandardScaler, preprocessing.StandardScaler),
    "MinMaxScaler": functools.partial(_columnwise, MinMaxScaler, preprocessing.MinMaxScaler),
    "Imputer": functools.partial(_columnwise, Imputer, impute.SimpleImputer, missing=0.05),
}
CASES = _ON_TORCH | ESTIMATORS
