import copy
import functools

import numpy as np
import pytest
import torch
from learnergy.models import bernoulli
from sklearn import neural_network

import mlfast
from benchmarks.checks import same_progress
from benchmarks.ops.test_gibbs import compiled_gibbs, numpy_gibbs
from benchmarks.race import OURS, race, same_values
from mlfast.cli import stock
from mlfast.models import RBM

BATCH, LR = 64, 0.05


def reconstruction_error(data, rbm):
    return (rbm.reconstruct(data) - data).square().mean()


def numpy_update(v, fantasy, w, b, c, lr):
    rows, w, b, c = np.concatenate((v, fantasy)), w.numpy(), b.numpy(), c.numpy()
    rates = np.repeat(np.float32([lr, -lr]) / len(v), len(v))
    hidden = rates[:, None] / (1 + np.exp(-c - rows @ w))
    w += rows.T @ hidden
    b += rates @ rows
    c += hidden.sum(0)


def loop(gibbs, update, data, method, steps):
    """An epoch, in whole batches."""

    def train(rbm):
        parameters, chains = [p.detach() for p in rbm.parameters()], data[:BATCH]
        for rows in torch.randperm(len(data))[len(data) % BATCH :].split(BATCH):
            v = data.index_select(0, rows)
            chains = torch.as_tensor(gibbs(chains if method == "pcd" else v, *parameters, steps))
            update(v, chains, *parameters, LR)

    return train


def learnergys(data, steps):
    def train(rbm):
        theirs = bernoulli.RBM(784, 256, steps, LR)
        theirs.W, theirs.a, theirs.b = rbm.parameters()
        theirs.optimizer = torch.optim.SGD(rbm.parameters(), LR)
        theirs.fit(torch.utils.data.TensorDataset(data, data[:, 0]), BATCH, epochs=1)

    return train


@pytest.mark.parametrize(
    ("work", "is_grey", "method", "steps", "target"),
    [
        ("CD-1 epoch", False, "cd", 1, 4),
        ("CD-1 epoch on grey values", True, "cd", 1, 3),
        ("PCD-25 epoch", False, "pcd", 25, 4),
    ],
)
def test_rbm_fit(benchmark, mnist, binary_mnist, work, is_grey, method, steps, target):
    data, start = mnist[0].flatten(1) / 255 if is_grey else binary_mnist, RBM(784, 256)
    settings = {"epochs": 1, "batch_size": BATCH, "lr": LR, "method": method, "steps": steps}
    start.fit(data, **settings, progress=False)

    def trained(train):
        train(rbm := copy.deepcopy(start))
        return rbm

    def agree(ours, theirs):
        error = functools.partial(reconstruction_error, data[:5000])
        same_values(0.1)(error(ours), error(theirs))
        same_progress(error, start, 0.5)(ours, theirs)

    trainers = {
        OURS: lambda rbm: rbm.fit(data, **settings, progress=False),
        "torch": loop(stock.gibbs, stock.update_rbm, data, method, steps),
        "compiled": loop(compiled_gibbs(), torch.compile(stock.update_rbm), data, method, steps),
        "NumPy": loop(numpy_gibbs, numpy_update, data, method, steps),
    }
    if method == "cd":  # it has no other
        trainers["learnergy"] = learnergys(data, steps)
    race(
        benchmark,
        "rbm",
        f"RBM.fit, 784×256, {work}",
        {name: functools.partial(trained, train) for name, train in trainers.items()},
        agree,
        target=target,
        rounds=3 if steps == 1 else 1,
    )


def test_rbm_estimator(benchmark, binary_mnist):
    X = binary_mnist[:10_000].numpy()

    def fitted(kind):
        return lambda: float(kind(n_iter=1, random_state=0).fit(X).components_.std())

    contenders = {
        OURS: fitted(mlfast.BernoulliRBM),
        "scikit-learn": fitted(neural_network.BernoulliRBM),
    }
    race(
        benchmark,
        "rbm",
        "BernoulliRBM.fit, 10,000 rows",
        contenders,
        same_values(0.2),
        target=8,
        rounds=3,
    )
